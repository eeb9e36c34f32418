"""Convolutions' higher derivatives, against torch's own in float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import diffparams as dp
from bench import memory
from diffparams._ops import convolution
from tests import oracles
from tests.rewrites import orders


@pytest.fixture(autouse=True)
def _at_any_size_and_on_any_device(request, monkeypatch):
    if "launches" not in request.node.name:
        monkeypatch.setattr(convolution, "_DEVICES_LEFT_TO_TORCH", ())
        monkeypatch.setattr(convolution, "_LEAST_GROUPS", 0)


def randn(*shapes):
    return [torch.randn(shape, dtype=torch.float64) / 2 for shape in shapes]


CASES = {
    "1d, no batch axis": (partial(F.conv1d, padding="valid"), (2, 5), (3, 2, 2), (3,)),
    "2d, groups": (partial(F.conv2d, stride=2, padding=1, groups=2), (2, 4, 4, 5), (6, 2, 3, 2)),
    "3d, same": (partial(F.conv3d, padding="same"), (1, 2, 3, 2, 3), (2, 2, 3, 1, 3), (2,)),
    "transposed": (
        partial(F.conv_transpose2d, stride=2, padding=(1, 0), groups=2, dilation=(1, 2)),
        *((2, 4, 3, 2), (4, 3, 2, 2), (6,)),
    ),
}


@pytest.mark.parametrize("way", orders.WAYS)
@pytest.mark.parametrize("case", CASES)
def test_every_derivative_is_torchs_own(case, way):
    op, *shapes = CASES[case]
    fn = orders.scalar(lambda *tensors: op(*tensors).mul_(0.5))
    way(fn, fn, randn(*shapes))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(st.data())
def test_any_options_give_torchs_own_derivatives(data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    rank, groups, inputs, outputs = (data.draw(st.integers(1, 3)) for _ in range(4))
    kernel, stride, dilation = ([data.draw(st.integers(1, 2)) for _ in range(rank)] for _ in "ksd")
    options = {"stride": stride, "dilation": dilation, "groups": groups}
    extra = [0] * rank
    if data.draw(st.booleans()):
        op, weight = getattr(F, f"conv_transpose{rank}d"), (groups * inputs, outputs, *kernel)
        extra = [data.draw(st.integers(0, step - 1)) for step in stride]
    else:
        op, weight = getattr(F, f"conv{rank}d"), (groups * outputs, inputs, *kernel)
        options |= data.draw(st.sampled_from([{"padding": 1}, {"padding": "same", "stride": 1}]))
    ours = partial(op, **options, **{"output_padding": extra} if any(extra) else {})

    def oracle(x, w):
        # torch has no third derivative with `output_padding`.
        return F.pad(op(x, w, **options), [side for n in reversed(extra) for side in (0, n)])

    tensors = randn((2, groups * inputs, *[3] * rank), weight)
    mapped = data.draw(st.sampled_from([[0], [1], [0, 1]]))
    orders.backward_outside_vmap(orders.scalar(ours), orders.scalar(oracle), tensors, mapped)


def wavy(net, x):
    return net(x).sin().mean()


def small_net():
    return nn.Sequential(nn.Conv2d(2, 4, 2), nn.Tanh(), nn.ConvTranspose2d(4, 2, 2, 2, groups=2))


@pytest.mark.parametrize("compile", [False, True])
def test_mamls_gradient_is_the_slope_of_a_plain_loop(compile):
    net, (x,) = small_net().double(), randn((3, 2, 2, 4, 4))
    losses = dp.maml(wavy, net, dp.updaters.SGD(0.5), x, x, steps=2, compile=compile).losses
    plain = partial(oracles.plain_maml_losses, wavy, net, partial(torch.optim.SGD, lr=0.5), x, x, 2)
    oracles.assert_gradient(losses.sum(), lambda: plain().sum(), net.parameters())


def test_clients_gradients_keep_their_graph():
    net, (x,) = small_net().double(), randn((3, 2, 2, 4, 4))
    norms = dp.client_grads(wavy, net, x, create_graph=True).norms()

    def plain():
        grads = oracles.plain_client_grads(wavy, net, list(x))[1].values()
        return torch.cat([g.flatten(1) for g in grads], 1).norm(dim=1).sum()

    oracles.assert_gradient(norms.sum(), plain, net.parameters())


@pytest.mark.cpu
def test_autocast_gives_the_second_derivative_up_to_its_rounding():
    net, x = small_net(), torch.randn(3, 2, 2, 4, 4)

    def meta_gradient():
        losses = dp.maml(wavy, net, dp.updaters.SGD(0.5), x, x).losses
        return oracles.flat(torch.autograd.grad(losses.sum(), list(net.parameters())))

    expected = meta_gradient()
    with torch.autocast("cpu", torch.bfloat16):
        found = meta_gradient()
    assert 0 < (found - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("shapes", [[(1, 3, 4), (2, 2, 2)], [(1, 2, 4), (2, 2, 2), (1,)]])
def test_operands_that_do_not_fit_raise_as_in_torch(shapes):
    with pytest.raises(RuntimeError, match="expected"):
        orders.rewritten(F.conv1d, 2)(*orders.leaves(randn(*shapes)))


@pytest.mark.cpu
@pytest.mark.slow
def test_conv4_launches_no_more_convolutions_for_32_tasks_than_for_one():
    one, two, many = (memory.conv4_launches(tasks, width=2) for tasks in (1, 2, 32))
    assert one >= two == many > 0
