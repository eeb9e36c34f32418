"""No step, client or chunk makes the host wait, or a tensor on the wrong device."""

import re

import optree
import pytest
import torch

import diffparams as dp
from tests.device.scenarios import NEVER_COMPILED, RANDOM, SCENARIOS

CASES = [
    pytest.param(name, compile, id=f"{name}-{'compiled' if compile else 'eager'}")
    for name in SCENARIOS
    for compile in (False, True)
    if not (compile and name in NEVER_COMPILED)
]


def built(name, device, size, compile):
    torch.manual_seed(0)
    return SCENARIOS[name](lambda value: value.to(device), size, compile)


def tensors(result):
    leaves = optree.tree_leaves(result, namespace="diffparams")
    return [leaf for leaf in leaves if torch.is_tensor(leaf)]


@pytest.mark.parametrize(("name", "compile"), CASES)
def test_results_are_the_cpus_and_waits_do_not_grow_with_the_work(
    name, compile, device, counting_waits
):
    counts = []
    for size in (1, 1, 2):
        run = built(name, device, size, compile)
        with counting_waits() as waits:
            found = tensors(run())
        counts.append(len(waits))
    assert counts[2] <= counts[1], waits
    assert {tensor.device for tensor in found} == {device}

    on_cpu = built(name, "cpu", 2, compile=False)
    # What the library makes on the default device now is in the wrong place.
    torch.set_default_device(device)
    expected = tensors(on_cpu())
    assert all(tensor.is_cpu for tensor in expected)
    if name not in RANDOM:
        torch.testing.assert_close([tensor.cpu() for tensor in found], expected)


@pytest.mark.parametrize(
    ("name", "compile"),
    [c for c in CASES if re.match("unroll|step_grads|PES|adapt-learned-rate", c.id)],
)
def test_a_scalar_may_stay_on_the_cpu(name, compile, device):
    def run(device):
        def moved(value):
            is_scalar = isinstance(value, dp.Updater) or getattr(value, "ndim", None) == 0
            return value if is_scalar else value.to(device)

        torch.manual_seed(0)
        return tensors(SCENARIOS[name](moved, 1, compile)())

    found, expected = run(device), run("cpu")
    if name in RANDOM:
        assert [tensor.device for tensor in found] == [device, torch.device("cpu")]
    else:
        torch.testing.assert_close(found, expected, check_device=False)


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x[0]),
        lambda x: x.nonzero(),
        lambda x: x[[0, 2]],
        lambda x: x[x > 0],
        lambda x: x.tolist(),
        lambda x: torch.tensor([1.0, 2.0], device=x.device),
    ],
)
def test_each_kind_of_wait_is_counted(wait, device, counting_waits):
    x = torch.ones(3, device=device)
    with counting_waits() as waits:
        x * torch.tensor(2.0)
    assert not waits
    with counting_waits() as waits:
        wait(x)
    assert waits


def test_a_tensor_on_the_wrong_device_is_noticed(device):
    with pytest.raises(RuntimeError, match="device"):
        torch.ones(3, device=device) + torch.ones(3)
