import pytest

import diffparams as dp
from tests.distributed.cases import CLIENTS, SPLITS, Net, cut, data, loss, same, share, taken_grads


@pytest.mark.parametrize("split", SPLITS)
def test_each_rank_trains_its_own_members(group, split):
    net, batches = Net(), data()
    updaters = dp.stack([dp.updaters.SGD(0.05 * (1 + i)) for i in range(CLIENTS)])

    def results(own, **options):
        mine = updaters[own]
        adapted = dp.adapt(loss, net, mine, dp.shared(cut(batches, 0)), steps=2, **options)
        tasks = dp.maml(loss, net, mine, cut(batches, own), cut(batches, own), **options)
        (adapted.losses.sum() + tasks.losses.sum()).backward()
        return adapted, tasks, taken_grads(net.first.weight)

    own = share(group, split)
    adapted, tasks, grads = results(own, group=group)
    all_adapted, all_tasks, all_grads = results(slice(None))
    same(adapted.losses, all_adapted.losses)
    same(tasks.losses, all_tasks.losses)
    same(grads, all_grads)
    same(adapted.model.flat(), all_adapted.model.flat()[own])
