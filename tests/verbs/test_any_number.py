"""The program for one task gives every part of `maml`'s result, for any number of tasks."""

import optree
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from tests import oracles
from tests.observe import new_traces, noting_traces

pytestmark = [pytest.mark.cpu, pytest.mark.inductor, pytest.mark.accelerator]


def loss(net, x):
    return (out := noting_traces(net(x))).sin().mean(), (out.sum(), x)


def test_frozen_weights_buffers_states_and_aux_keep_their_axes(capsys):
    net = nn.Sequential(nn.Linear(3, 1), nn.BatchNorm1d(1)).double()
    net[0].bias.requires_grad_(False)  # Its shape, [1], is also that of one task's scalar.
    sgd = dp.updaters.SGD(0.1, momentum=0.9)
    for count in (3, 5):
        x = torch.randn(count, 3, 4, 3, dtype=torch.float64)
        job = loss, net, sgd, dp.per_step(x[:, :2]), x[:, 2]
        with torch.no_grad():
            found, plain = (dp.maml(*job, has_aux=True, compile=flag) for flag in (True, False))
        assert bool(new_traces(capsys)) == (count == 3)
        assert_close(*(optree.tree_leaves(own, namespace="diffparams") for own in (found, plain)))
        # As a pytree, a stack shows a shared tensor with the tasks' axis too.
        assert_close(found.adapted.model.state_dict(), plain.adapted.model.state_dict())
        last, _ = oracles.plain_training(
            lambda net, x: loss(net, x)[0],
            net,
            lambda params: torch.optim.SGD(params, 0.1, 0.9),
            x[-1, :2],
        )
        assert_close(dp.unstack(found.adapted.model)[-1].state_dict(), last.state_dict())
