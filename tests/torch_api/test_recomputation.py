"""The private torch APIs behind tiled attention and recomputed blocks do what `_torch/` assumes."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from diffparams._ops import Rewrites, checkpoints
from diffparams._torch import engine, kernels, mode_stack, overrides, private, references

pytestmark = pytest.mark.cpu


def randn(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("causal", [False, True])
def test_the_attention_kernels_give_the_output_its_sums_and_its_gradients(causal):
    q, k, v, grad, bias = randn(*[(1, 2, 4, 3)] * 4, (1, 1, 4, 4))
    bias = torch.full_like(bias, -torch.inf).triu(1) if causal else bias.detach()
    scores = 0.3 * q @ k.mT + bias
    expected = scores.softmax(-1) @ v
    options = {"bias": None if causal else bias, "causal": causal, "scale": 0.3}
    with torch.no_grad():
        out, sums = kernels.attention(q, k, v, **options)
        grads = kernels.attention_backward(grad, q, k, v, out, sums, **options)
    assert_close((out, sums), (expected, scores.logsumexp(-1)))
    assert_close(grads, torch.autograd.grad(expected, (q, k, v), grad))


def test_the_backward_kernels_are_autograds():
    x, w, grad = randn((2, 2, 5), (2, 2, 3), (2, 2, 5))
    found = kernels.softmax_backward(grad, x.softmax(-1))
    assert_close(found, torch.autograd.grad(x.softmax(-1), x, grad)[0])
    found = kernels.convolution_backward(
        grad, x, w, ((1,), (1,), (1,), False, (0,), 1), by_input=True, by_weight=True
    )
    assert_close(found, torch.autograd.grad(F.conv1d(x, w, padding=1), (x, w), grad))


def test_a_mode_can_enter_beneath_the_others():
    seen = []

    class Named(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(type(self).__name__)
            return func(*args, **kwargs or {})

    class Low(Named):
        pass

    x = torch.ones(())
    with torch.device("cpu"), Named():
        with mode_stack.beneath(Low()):
            x.neg()
            with mode_stack.unseen():
                x.neg()
        x.neg()
    assert seen == ["Named", "Low", "Named"]


def test_a_holder_in_python_is_told_from_a_graph():
    (x,) = randn((2,))
    tensors = {0: x * 2}
    saving = tensors[0].sin()
    assert saving.grad_fn
    assert not references.any_held_elsewhere(tensors)
    holder = tensors[0]
    assert references.any_held_elsewhere(tensors)
    assert holder is not None


def test_a_graph_is_known_to_reach_older_nodes_and_held_leaves():
    x, y = randn((), ())
    old, start = x.exp(), engine.next_node_number()
    assert not references.reach_outside([x * randn(())[0]], [x], start)
    assert references.reach_outside([x * y], [x], start)
    assert references.reach_outside([x * old], [x], start)


def test_checkpoint_is_handled_inside_a_call_alone(monkeypatch):
    monkeypatch.setattr(overrides, "_handlers", [lambda original, *args, **kwargs: "handled"])
    (x,) = randn(())
    with overrides.overriding:
        assert checkpoint(torch.sin, x, use_reentrant=False) == "handled"
    assert checkpoint(torch.sin, x, use_reentrant=False) == x.sin()


@pytest.mark.parametrize("reachable", [True, False])
def test_every_option_of_checkpoint_is_kept_from_the_block(reachable, monkeypatch):
    if not reachable:
        find = private.find
        monkeypatch.setattr(private, "find", lambda p: None if "checkpoint" in p else find(p))
    parameters = inspect.signature(checkpoint).parameters.values()
    options = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
    assert options.pop("context_fn")
    assert options.keys() <= checkpoints._OPTIONS
    (x,) = randn(())
    with Rewrites(2).applied():
        out = checkpoint(
            lambda x, own: (own * x).sin(), x, own=2, **options | {"use_reentrant": False}
        )
    (slope,) = torch.autograd.grad(out, x, create_graph=True)
    assert_close(torch.autograd.grad(slope, x)[0], -4 * (2 * x).sin())
