"""Ranks may plan different weights as factors, and still add up to what one process gives."""

from unittest import mock

import pytest
import torch
from torch import nn

import diffparams as dp
from diffparams._map import thresholds
from tests.distributed.cases import CLIENTS, SPLITS, cut, loss, same, share, taken_grads


@pytest.mark.accelerator
@pytest.mark.parametrize("split", SPLITS)
def test_factored_steps_over_ranks_match_dense_ones_in_one_process(group, split):
    net = nn.Sequential(nn.Linear(20, 30), nn.Tanh(), nn.Linear(30, 2))
    batches = torch.randn(CLIENTS, 2, 20), torch.randn(CLIENTS, 2, 2)
    sgd = dp.updaters.SGD(0.1, momentum=0.5, weight_decay=0.1)

    def results(own, **options):
        mine = cut(batches, own)
        tasks = dp.maml(loss, net, sgd, mine, mine, steps=2, **options)
        mean = dp.federated_round(loss, net, sgd, mine, steps=2, create_graph=True, **options)
        (tasks.losses.sum() + mean.model.flat().sin().sum()).backward()
        return tasks, (tasks.losses, mean.norms, mean.model.flat(), taken_grads(net[0].weight))

    own = share(group, split)
    # A rank with one client keeps it dense.
    with mock.patch.object(thresholds, "FACTORED_NUMBERS", 2 * 20 * 30):
        assert dp.explain(dp.maml, loss, net, sgd, batches, batches, steps=2).factored
        tasks, found = results(own, group=group)
    all_tasks, expected = results(slice(None), vmap=False)
    same(found, expected)
    if own.stop > own.start:
        same(tasks.adapted.model.flat(), all_tasks.adapted.model.flat()[own])
        momenta = (t.adapted.state["0.weight"]["momentum_buffer"] for t in (tasks, all_tasks))
        same(next(momenta), next(momenta)[own])
