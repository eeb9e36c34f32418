import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from tests import oracles
from tests.clients.cases import batch, loss, mlp

U = dp.updaters


def test_smoothness_is_its_formula():
    seen, x = [], torch.randn(50, requires_grad=True)

    def train(own):
        seen.append(own)
        return {"w": (20 * own).sin()}

    found = dp.smoothness(train, x, h=0.2)
    assert_close(seen[0], x.detach())
    assert_close(seen[2] - seen[1], seen[1] - seen[0])
    assert 0.15 < (seen[1] - seen[0]).std() < 0.25
    a, b, c = ((20 * own).sin() for own in seen)
    assert_close(
        found, ((c - a).abs() * (b - a).sign() * (c - b).sign()).sum() / (c - a).abs().sum()
    )
    assert found < 0.5


def test_the_runs_share_their_random_numbers_and_may_share_a_module():
    def train(x):
        with torch.no_grad():
            net.weight.copy_(torch.randn(3, 3) + x["scale"])
        return net

    net = nn.Linear(3, 3)
    assert dp.smoothness(train, {"scale": torch.ones(3, 3), "ids": torch.arange(3)}) == 1


@pytest.mark.parametrize(
    ("train", "x", "error", "message"),
    [
        (torch.ones_like, torch.ones(2), ValueError, "do not depend on x"),
        (lambda x: None, torch.ones(2), TypeError, "must return the trained weights"),
        (torch.sin, 1.0, TypeError, "floating-point tensor"),
    ],
)
def test_a_mistake_is_named(train, x, error, message):
    with pytest.raises(error, match=message):
        dp.smoothness(train, x)


def stepped(updater, grads):
    params = {"w": torch.zeros_like(grads[0])}
    state = updater.init(params)
    for grad in grads:
        params, state = updater.update({"w": grad}, state, params)
    return params["w"]


@pytest.mark.parametrize(
    "rule", [U.Adam, U.AdamW, U.NAdam, U.RAdam, U.RMSprop, U.Adagrad, U.Adafactor]
)
def test_eps_root_is_added_to_the_unbiased_mean_square(rule):
    # With gradients of one size, that mean is the same at every step, as is its ratio to eps_root.
    grads = torch.full((8, 3), 2.0, dtype=torch.float64)
    options = {} if rule is U.Adafactor else {"eps": 0}
    options |= {U.RMSprop: {"alpha": 0}, U.AdamW: {"weight_decay": 0}}.get(rule, {})
    count = 1 if rule in (U.Adagrad, U.Adafactor) else 8

    def last_step(eps_root):
        updater = rule(eps_root=eps_root, **options)
        return stepped(updater, grads[:count]) - (
            stepped(updater, grads[: count - 1]) if count > 1 else 0
        )

    assert_close(last_step(12.0), last_step(0) / 2, rtol=1e-6, atol=0)
    eps_root = torch.tensor(12.0, dtype=torch.float64, requires_grad=True)
    oracles.assert_gradient(
        last_step(eps_root).sum(),
        lambda: last_step(eps_root).sum(),
        [eps_root],
        atol=1e-12,
        rtol=1e-3,
    )


def test_the_bridges_keep_eps_root():
    net, data, adam = mlp(), batch(4), U.Adam(0.1, eps_root=1e-2)
    expected = dp.adapt(loss, net, adam, data).model.params
    optimizer = U.to_torch(adam, net)
    optimizer.step(lambda: loss(net, data).backward())
    assert_close(dict(net.named_parameters()), expected)
    assert U.from_torch(torch.optim.Adam(net.parameters()), net, eps_root=0.5)[0].eps_root == 0.5


@pytest.mark.cpu
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("method", [dp.methods.Reverse(), dp.methods.Checkpoint()], ids=str)
def test_a_meta_gradient_through_bfloat16_warns_once(method, autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    net, (x, y) = mlp().to(dtype), batch(4)

    def train(**options):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            found = dp.adapt(
                loss, net, U.SGD(0.1), (x.to(dtype), y), steps=3, method=method, **options
            )
        return found.model.flat().sum()

    with warnings.catch_warnings(record=True, action="always") as said:
        train().backward()
        train(first_order=True).backward()
        with torch.no_grad():
            train()
    assert ["bfloat16" in str(warning.message) for warning in said] == [True]


@pytest.mark.slow
def test_all_runs_get_the_same_noise_on_a_device_that_x_is_not_on():
    """Without an accelerator, the simulated one takes a process, as it cannot be removed."""
    program = """
import torch
import diffparams as dp
from tests.device import simulated

if torch.accelerator.is_available():
    device = torch.accelerator.current_accelerator()
else:
    kernels = simulated.install()
    device = "sim"
slopes = dp.smoothness(lambda x: torch.randn(50, device=device) + x.item(), torch.zeros(()))
assert slopes.item() == 1, slopes
"""
    subprocess.run([sys.executable, "-c", program], check=True)
