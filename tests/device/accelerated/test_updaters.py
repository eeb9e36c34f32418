"""On an accelerator, small parameters take their step as one vector. On the CPU they do not."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffparams as dp

RULES = [
    "Adam",
    "AdamW",
    "Adamax",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Adagrad",
    "Adadelta",
    "Rprop",
    "ASGD",
]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 4), nn.Linear(4, 2)
        self.gain = nn.Parameter(torch.tensor(0.5))

    def forward(self, x, skips):
        hidden = self.first(x).tanh()
        return hidden if skips else self.gain * self.second(hidden)


def loss(net, x, skips=False):
    return net(x, skips).square().mean()


def meta_gradients(rule, device):
    torch.manual_seed(0)
    net, x = Net().double().to(device), torch.randn(2, 5, 6, 3).double().to(device)
    lr = torch.tensor(0.1, dtype=torch.float64, device=device, requires_grad=True)
    updater = getattr(dp.updaters, rule)(lr)
    # The parameters' counts of steps then differ.
    first = dp.adapt(loss, net, updater, x[0, 0], args=(True,), steps=2)
    tasks = dp.maml(loss, first.model, updater, x[0], x[1], steps=2, state=first.state)
    grads = torch.autograd.grad(tasks.losses.sum(), [lr, *net.parameters()])
    return grads, tasks.adapted.model.params, tasks.adapted.state


@pytest.mark.parametrize("rule", RULES)
def test_steps_and_their_gradients_are_the_cpus(rule, device):
    assert_close(meta_gradients(rule, device), meta_gradients(rule, "cpu"), check_device=False)
