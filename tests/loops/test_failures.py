"""A loop that diverges, or is interrupted."""

import copy

import pytest
import torch
from torch import nn
from torch.func import vmap
from torch.testing import assert_close

import diffparams as dp
from diffparams.methods import Checkpoint, Forward, Implicit, Reverse, Truncate

METHODS = [Reverse(), Checkpoint(), Checkpoint(2), Forward(), Truncate(3)]


def grow(carry, _, rate):
    return {"best": carry["best"], "size": carry["size"] * rate}, carry["size"]


def grown(rate, **options):
    start = {"best": torch.tensor(torch.inf), "size": torch.ones(2)}
    return dp.unroll(grow, start, args=(rate,), length=12, **options)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_a_diverging_loop_names_its_first_bad_step(method, compile):
    rate = torch.tensor(1e6, requires_grad=True)  # 1e42, after step 6, overflows.
    _, ys = grown(rate, method=method, compile=compile)
    ys.sum().backward()
    assert ys.isfinite().all(1).tolist() == [True] * 7 + [False] * 5
    with (
        torch.autograd.set_detect_anomaly(True),
        pytest.warns(UserWarning, match=r"step 6 of 12.*carry\['size'\]"),
    ):
        assert_close(grown(rate, method=method, compile=compile)[1], ys)


def test_the_earliest_divergence_of_many_runs_is_named():
    with torch.autograd.set_detect_anomaly(True), pytest.warns(UserWarning, match="step 3 of"):
        vmap(lambda rate: grown(rate)[1])(torch.tensor([1.0, 1e6, 1e10]))


@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_watching_a_sound_loop_changes_nothing(method):
    rate = torch.tensor(0.5, requires_grad=True)
    expected = torch.autograd.grad(grown(rate, method=method)[1].sum(), rate)
    with torch.autograd.set_detect_anomaly(True):
        assert_close(torch.autograd.grad(grown(rate, method=method)[1].sum(), rate), expected)


@pytest.mark.slow
@pytest.mark.parametrize("method", [*METHODS, Implicit(fixed_point_tol=1e9)], ids=repr)
def test_ctrl_c_in_either_sweep_leaves_the_model_and_the_generator_usable(method):
    noise = 0.0 if isinstance(method, Implicit) else 0.3
    net = nn.Sequential(nn.Linear(2, 2), nn.Dropout(noise))
    lr, x = torch.tensor(0.1, requires_grad=True), torch.randn(4, 2)
    before, calls = copy.deepcopy(net.state_dict()), []

    def run(interrupted_at, states):
        def loss(net, x):
            calls.append(None)
            if len(calls) == interrupted_at:
                raise KeyboardInterrupt
            return (net(x) - 1).square().mean()

        calls.clear()
        torch.manual_seed(0)
        model = dp.detach(net) if method == Forward() else net
        options = {"steps": 9, "method": method, "proximal": 3.0}
        value = dp.adapt(loss, model, dp.updaters.SGD(lr), x, **options).model.params["0.bias"]
        states.append(torch.get_rng_state())
        return torch.autograd.grad(value.sum(), lr)

    run(None, [])  # with the check on first use, which is one more call
    expected = run(None, [])
    for at in (3, len(calls)):
        with pytest.raises(KeyboardInterrupt):
            run(at, states := [])
        assert all(torch.equal(state, torch.get_rng_state()) for state in states)
        assert torch.is_grad_enabled()
        assert_close(net.state_dict(), before)
        assert all(param.is_leaf and param.grad is None for param in net.parameters())
        assert_close(run(None, []), expected)


class Recording(nn.Linear):
    """A layer whose buffer gets its shape in the first forward pass."""

    def __init__(self):
        super().__init__(2, 3)
        self.register_buffer("last", torch.zeros(0))

    def forward(self, x):
        y = super().forward(x)
        self.last = y.detach().mean(0)
        return y


def test_watching_allows_a_buffer_to_change_its_shape():
    def loss(net, x):
        return net(x).square().mean()

    net, x = Recording(), torch.randn(4, 2)
    with torch.autograd.set_detect_anomaly(True):
        adapted = dp.adapt(loss, net, dp.updaters.SGD(0.1), x, steps=2)
    optimiser = torch.optim.SGD(net.parameters(), 0.1)
    for _ in range(2):
        optimiser.zero_grad()
        loss(net, x).backward()
        optimiser.step()
    assert_close(adapted.model.buffers["last"], net.last)
