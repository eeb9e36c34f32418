"""`check` has an oracle of its own, and so fails when one of our guards is switched off."""

import copy
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from diffparams._model import binding
from diffparams._model.inspection import trial
from diffparams._ops import backward, probing
from tests.closed.test_backward import AGAIN, BROKEN, cube
from tests.closed.test_copy import marked
from tests.closed.test_first_use import LATE, MISSED, Held, Late, seeded, through_the_view
from tests.closed.verbs import data, fresh, mlp, squares


def small():
    return mlp(3, 4, 2)


def decayed(net, x):
    return squares(net, x) + sum(
        getattr(p, "decay", 1) * p.square().sum() for p in net.parameters()
    )


UNCHECKED = trial._inspections, "get", lambda key: trial.Inspection(has_values=False)
SWITCHED_OFF = {
    "attributes": (decayed, marked, (binding, "_pose_as", lambda *_, **__: None)),
    "filled .grad": (
        AGAIN["between"],
        small,
        (backward, "_redirected", lambda *_, **__: NotImplemented),
    ),
    "intermediate": (cube(BROKEN["intermediate"]), small, (probing, "fault", lambda *_: None)),
    "view": (squares, lambda: Held(*MISSED["namespace"]), UNCHECKED),
    "numpy": (lambda net, x: squares(net, x) * np.random.rand(), small, UNCHECKED),
    "seed": (lambda net, x: squares(net, x) * seeded(), small, UNCHECKED),
    "late buffer": (squares, lambda: Late(LATE["counter"]), UNCHECKED),
    "layout": (
        lambda net, x: through_the_view(net(x)).sin().sum(),
        lambda: nn.BatchNorm1d(3),
        UNCHECKED,
    ),
}


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.parametrize("kind", SWITCHED_OFF)
def test_check_fails_without_the_guard(kind, monkeypatch):
    loss, make, patch = SWITCHED_OFF[kind]
    monkeypatch.setattr(*patch)
    report = dp.check(loss, fresh(make), data()[0])
    assert not report.ok
    assert report.problems


class Noting(nn.Linear):
    def __init__(self, reads):
        super().__init__(3, 2)
        self.reads, self.calls, self.log = reads, 0, []
        self.options = types.SimpleNamespace(gain=2.0)

    def forward(self, x):
        self.calls += 1
        self.log.append(1)
        return super().forward(x) * (self.calls if self.reads else self.options.gain)


@pytest.mark.parametrize("reads", [False, True])
def test_check_lists_the_state_that_calls_drop_and_puts_it_back(reads):
    net = Noting(reads)
    net.weight.grad = torch.ones(2, 3)
    before = copy.deepcopy(net.state_dict())
    report = dp.check(squares, net, torch.randn(5, 3))
    assert report.dropped_state == ("calls", "log")
    assert ["'calls', 'log'" in problem for problem in report.problems] == [True] * reads
    assert (net.calls, net.log, net.weight.grad.unique().tolist()) == (0, [], [1])
    assert_close(net.state_dict(), before, rtol=0, atol=0)
