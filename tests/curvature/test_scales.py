"""`KFAC`'s defaults on losses and targets of any scale."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import diffparams as dp

RATES = (0.03, 0.1, 0.3, 1)


class TwoMatrices(nn.Module):
    def __init__(self):
        super().__init__()
        self.A = nn.Parameter(torch.randn(21, 11))
        self.B = nn.Parameter(torch.randn(11, 31))

    def forward(self, x):
        return torch.mm(torch.mm(x, self.A), self.B)


def train(net, optimizer, x, y, steps, loss=F.mse_loss):
    """Return the loss before each step."""
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        value = loss(net(x), y)
        value.backward()
        optimizer.step()
        losses.append(value.detach())
    return torch.stack(losses)


def badly_scaled_regression(seed, make_optimizer, lr, steps=100, **options):
    torch.manual_seed(seed)
    net = TwoMatrices()
    x = torch.randn(100, 21) * torch.logspace(-1, 1.1, 21)
    y = TwoMatrices()(x).detach()
    return train(net, make_optimizer(net, lr, **options), x, y, steps)


def adam(net, lr):
    return torch.optim.Adam(net.parameters(), lr)


def classifier():
    net = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3)).double()
    return net, torch.randn(40, 5).double(), torch.randint(3, (40,))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_the_defaults_beat_tuned_adam_on_a_badly_scaled_regression(seed):
    best_adam = min(badly_scaled_regression(seed, adam, lr).min() for lr in RATES)
    assert any(badly_scaled_regression(seed, dp.KFAC, lr)[-1] < best_adam for lr in RATES)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_the_gauss_newton_step_beats_tuned_adam_by_far(seed):
    best_adam = min(badly_scaled_regression(seed, adam, lr, 200).min() for lr in (0.1, 0.3, 1))
    options = {"fisher": "sampled", "likelihood": "gaussian", "max_kl": None, "momentum": 0}
    losses = badly_scaled_regression(seed, dp.KFAC, 0.3, 200, decay=0.5, update_every=1, **options)
    assert losses[-1] < best_adam / 10


@pytest.mark.parametrize("size", [1e-4, 1, 1e5])
def test_the_defaults_reach_the_least_squares_fit_of_targets_of_any_size(size):
    net = nn.Linear(6, 2)
    x = torch.randn(50, 6)
    y = size * (x @ torch.randn(6, 2) + 5 + torch.randn(50, 2))
    design = F.pad(x, (0, 1), value=1)
    least = F.mse_loss(design @ torch.linalg.lstsq(design, y).solution, y)
    assert train(net, dp.KFAC(net, 0.1), x, y, 200)[-1] < 1.01 * least


@pytest.mark.parametrize("factor", [1e-6, 1e6])
def test_a_multiple_of_the_loss_takes_the_same_steps(factor):
    net, x, y = classifier()
    scaled = copy.deepcopy(net)
    train(net, dp.KFAC(net, 0.05), x, y, 25, F.cross_entropy)
    train(scaled, dp.KFAC(scaled, 0.05), x, y, 25, lambda *args: factor * F.cross_entropy(*args))
    assert_close(scaled.state_dict(), net.state_dict())


@pytest.mark.cpu
@pytest.mark.parametrize("unscales_first", [False, True])
@pytest.mark.parametrize("max_kl", [1e-3, None])
def test_a_grad_scaler_changes_no_step(unscales_first, max_kl):
    net, x, y = classifier()
    scaled = copy.deepcopy(net)
    train(net, dp.KFAC(net, 0.05, max_kl=max_kl), x, y, 12, F.cross_entropy)

    optimizer = dp.KFAC(scaled, 0.05, max_kl=max_kl)
    scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    for _ in range(12):
        scaled.zero_grad()
        for rows in (slice(20), slice(20, None)):
            scaler.scale(F.cross_entropy(scaled(x[rows]), y[rows]) / 2).backward()
        if unscales_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert_close(scaled.state_dict(), net.state_dict())


def test_the_steps_do_not_grow_to_undo_a_small_rate():
    losses = badly_scaled_regression(0, dp.KFAC, 1e-6)
    assert losses[-1] > 0.99 * losses[0]


def test_an_exact_fit_stays_exact():
    net, x = nn.Linear(3, 2), torch.randn(8, 3)
    assert not train(net, dp.KFAC(net, 0.1), x, net(x).detach(), 12).any()
