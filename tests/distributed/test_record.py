import pytest
import torch

import diffparams as dp
from tests.distributed.cases import SPLITS, Net, cut, data, loss, same, share


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("split", SPLITS)
def test_each_rank_records_its_own_tasks(group, split, backward):
    net, batches, sgd = Net(), data(), dp.updaters.SGD(0.1)

    def recorded(own, **options):
        mine = cut(batches, own)
        tasks = dp.maml(loss, net, sgd, mine, mine, steps=2, record=True, **options)
        if not options.get("backward"):
            tasks.losses.mean().backward()
        return tasks.adapted.record

    own = share(group, split)
    record = recorded(own, group=group, backward=backward)
    expected = recorded(slice(None))
    same(record.update_norm, cut(expected.update_norm, own))
    if len(torch.cat(list(record.update_norm.values()))):
        same(record.sensitivity, cut(expected.sensitivity, own))
