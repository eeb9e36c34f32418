"""Modules that hold a helper, such as a trainer, which in turn holds the module."""

import copy

import pytest
import torch
from torch import nn

import diffparams as dp
from tests.closed.verbs import assert_right, data, fresh, ours, squares


class Metric(nn.Module):
    """It keeps its default as torchmetrics does, and a method of the trainer as Lightning does."""

    def __init__(self, reduce):
        super().__init__()
        self.reduce = reduce
        self.default = copy.deepcopy(torch.zeros(()))

    def update(self, value):
        self.last = self.reduce(value.detach())


class Trainer:
    def __init__(self, module):
        self.module = module
        self.metrics = {}

    def reduce(self, value):
        return value

    def log(self, name, value):
        metric = self.metrics.setdefault(name, Metric(self.reduce))
        assert metric.reduce == self.reduce, "It was logged twice with different arguments."
        metric.update(value)


class Logging(nn.Linear):
    def __init__(self, earlier=()):
        super().__init__(3, 2)
        self.trainer = Trainer(self)
        for name in earlier:
            self.trainer.log(name, torch.ones(()))

    def training_step(self, x):
        value = squares(self, x)
        self.trainer.log("loss", value)
        return value


@pytest.mark.parametrize("options", [{}, {"vmap": False}, {"compile": True}], ids=str)
@pytest.mark.parametrize("earlier", [(), ("loss", "accuracy", "rate")], ids=len)
def test_a_loss_logs_through_its_trainer(earlier, options):
    assert_right(Logging.training_step, lambda: Logging(earlier), **options)


def test_the_users_trainer_gets_nothing_of_a_copy():
    net = fresh(Logging)
    ours("grads", Logging.training_step, net, data())
    assert net.trainer.metrics == {}


class Schedule:
    def __init__(self, module):
        self.module = module
        self.count = 0
        self.history = []

    def by_count(self):
        self.count += 1
        return self.count

    def by_history(self):
        self.history.append(None)
        return len(self.history)


@pytest.mark.parametrize("advance", [Schedule.by_count, Schedule.by_history])
def test_state_that_steps_would_lose_with_a_copied_helper_is_refused(advance):
    net = nn.Linear(3, 2)
    net.schedule = Schedule(net)

    def loss(net, x):
        return advance(net.schedule) * squares(net, x)

    with pytest.raises(ValueError, match="sets 'schedule' on the model"):
        dp.adapt(loss, net, dp.updaters.SGD(0.1), torch.randn(5, 3), steps=2)
    assert (net.schedule.count, net.schedule.history) == (0, [])
