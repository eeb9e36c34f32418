"""A torch that has lost or renamed a private name gives the right result, or raises."""

import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

import diffparams as dp
from diffparams._torch import faking, graphs

pytestmark = pytest.mark.cpu

ROOT = Path(__file__).parent.parent.parent
OPTIONAL = """
import copy, types, torch, torch._dynamo, torch._inductor.compile_fx
import torch.nn.utils.parametrizations as layers

del torch._C._dynamo.guards._empty_strided_cpu, torch._C._dynamo.guards.TensorGuards
del torch._foreach_copy_, torch._is_all_true, torch._nested_tensor_from_mask_left_aligned
del torch._C._is_any_autocast_enabled, torch._C._current_autograd_node
del torch._dynamo.eval_frame.DynamoStance
# torch's own code goes on working, as it would after a change of name.
kernel = torch._weight_norm
del torch._weight_norm
layers._WeightNorm.forward = lambda self, g, v: kernel(v, g, self.dim)
torch._functorch.vmap = types.ModuleType("vmap")
del torch._C._functorch._wrap_for_grad

import diffparams as dp
from diffparams._torch import internals
from tests import oracles

assert internals.WEIGHT_NORM is kernel
net, x = torch.nn.Linear(3, 2).double(), torch.randn(4, 5, 3).double()
loss = lambda net, x: net(x).tanh().square().mean()
assert not dp.explain(dp.client_grads, loss, net, x).factored
expected = oracles.plain_client_grads(loss, net, list(x))[1]
sgd = lambda params: torch.optim.SGD(params, 0.1)
tasks = lambda: oracles.plain_maml_losses(loss, net, sgd, x, -x, 2).mean()
hidden = torch.compile(torch.tanh, backend=lambda *_: 1 / 0)
for compile in (False, True):
    found = dp.client_grads(loss, net, x, compile=compile)
    torch.testing.assert_close(dict(found.grads), expected)
    found = dp.maml(loss, net, dp.updaters.SGD(0.1), x, -x, steps=2, compile=compile)
    oracles.assert_gradient(found.losses.mean(), tasks, net.parameters())
found = dp.client_grads(lambda net, x: hidden(net(x)).square().mean(), net, x)
torch.testing.assert_close(dict(found.grads), expected)
assert torch._dynamo.eval_frame._stance.stance == "default"
"""


@pytest.mark.slow
def test_the_verbs_do_without_every_optional_name():
    command = [sys.executable, "-W", "error::UserWarning", "-c", OPTIONAL]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_function_that_cannot_be_named_gives_no_second_derivative(monkeypatch):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**2

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, grad):
            return 2 * grad * ctx.saved_tensors[0]

    node = Square._backward_cls
    monkeypatch.delattr(node, "_forward_cls")
    monkeypatch.setattr(node, "apply", lambda ctx, grad: Square.backward(ctx, grad), raising=False)
    monkeypatch.setattr(node, "apply_boxed", lambda ctx, g: node.apply(ctx, *g), raising=False)
    with pytest.raises(AttributeError, match="_forward_cls") as caught:
        dp.gradient(lambda net, x: Square.apply(net(x)).sum(), torch.nn.Linear(1, 1), torch.ones(1))
    assert caught.traceback[-1].name == "custom_function_of"


def test_a_leaf_that_cannot_be_read_is_not_overlooked():
    class Leaf:
        next_functions = ()
        _sequence_nr = staticmethod(lambda: 0)

    tensor = types.SimpleNamespace(requires_grad=True, is_leaf=False, grad_fn=Leaf())
    with pytest.raises(AttributeError, match="variable"):
        list(graphs.leaves([tensor]))


def test_an_op_whose_tags_cannot_be_read_is_not_taken_for_one_without(monkeypatch):
    op = torch.ops.aten.rand.default
    assert faking.has_tag(op, torch.Tag.nondeterministic_seeded)
    monkeypatch.delattr(type(op), "tags")
    with pytest.raises(AttributeError, match="tags"):
        faking.has_tag(op, torch.Tag.nondeterministic_seeded)
