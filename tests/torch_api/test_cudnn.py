"""cuDNN's attention gives no gradient where it gets none.

The autograd node is torch's. Its kernels are replaced by CPU code that shares their fault.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import diffparams as dp

pytestmark = pytest.mark.cpu


def plain_attention(q, k, v):
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


def forward_kernel(q, k, v, *_, **__):
    log_sums = q.new_zeros(*q.shape[:-1], 1)
    seed, offset = torch.zeros(2).unbind()
    return plain_attention(q, k, v), log_sums, None, None, 1, 1, seed, offset, None


def backward_kernel(grad, q, k, v, *_, **__):
    assert grad is None, "the tests are of the path that has no gradient"
    return tuple(torch.full_like(operand, torch.nan) for operand in (q, k, v))


class PreferCudnn(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is not F.scaled_dot_product_attention:
            return func(*args, **kwargs or {})
        output, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(*args, None, True)
        return output


@pytest.fixture(autouse=True)
def _cudnn_on_the_cpu():
    library = torch.library.Library("aten", "IMPL")
    library.impl("_scaled_dot_product_cudnn_attention", forward_kernel, "CPU")
    library.impl("_scaled_dot_product_cudnn_attention_backward", backward_kernel, "CPU")
    with PreferCudnn():
        yield
    library._destroy()


def encode(net, x, attend=F.scaled_dot_product_attention):
    return attend(*net(x).chunk(3, -1)).sin().sum()


def test_a_gradient_with_a_graph_is_that_of_plain_attention():
    net, x = nn.Linear(2, 6), torch.randn(1, 1, 3, 2)
    value, _ = dp.functional(net).run(encode, x)
    grad = torch.autograd.grad(value, net.weight, create_graph=True)
    assert_close(grad, torch.autograd.grad(encode(net, x, plain_attention), net.weight))


def shrink(state, _, rate):
    return rate * state + 1, None


USES = {
    "truncated": lambda start, rate: dp.unroll(
        shrink, start, args=(rate,), length=4, method=dp.methods.Truncate(1)
    )[0],
    "compiled": lambda start, rate: dp.compile(lambda a, b: (a.exp(), b.exp()))(start, rate)[1],
}


@pytest.mark.parametrize("use", USES)
def test_an_encoder_that_the_result_does_not_reach_gets_no_gradient(use):
    net, rate = nn.Linear(2, 6), torch.tensor(0.5, requires_grad=True)
    USES[use](encode(net, torch.randn(1, 1, 3, 2)), rate).backward()
    assert rate.grad is not None
    assert net.weight.grad is None
