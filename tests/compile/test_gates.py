"""Whichever outputs get a gradient, hooks and custom backward passes act as autograd has them."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import diffparams as dp

CAPTURED = torch.tensor([3.0, -4.0], dtype=torch.float64)


def custom(backward, materialize=True):
    """An identity on any number of tensors."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *tensors):
            ctx.set_materialize_grads(materialize)
            return tuple(tensor.clone() for tensor in tensors)

    Custom.backward = staticmethod(lambda ctx, *grads: backward(*grads))
    return Custom.apply


def hooked(hook):
    def link(a, b):
        a = a.sin()
        a.register_hook(hook)
        return a, b

    return link


def node_hook(a, b):
    a = a.cos()
    a.grad_fn.register_hook(lambda given, _: (torch.ones(2, dtype=torch.float64),))
    return a, b


def scaled_in_place(grad):
    grad = grad.clone()
    grad[...] *= 3
    return grad


LINKS = {
    "mixed": lambda a, b: (a * b, b.exp()),
    "swapped": lambda a, b: (b + 1, a * 2),
    "flat": lambda a, b: (a.sign(), b),
    "auxiliary loss": custom(lambda g, h: (g, torch.ones_like(h))),
    "affine in the other": custom(lambda g, h: (g + (h + 1), h)),
    "crossed": custom(lambda g, h: (h.exp(), g.cos())),
    "captured": custom(lambda g, h: (CAPTURED, h)),
    "clamped": custom(lambda g, h: (g.clamp(-1, 1), h.clamp(min=0.5))),
    "one affine": lambda a, b: (*custom(lambda g: g + 1)(a), b),
    "one constant": lambda a, b: (*custom(torch.ones_like)(a), b),
    "hook of ones": hooked(torch.ones_like),
    "hook of a captured tensor": hooked(lambda grad: CAPTURED),
    "affine hook": hooked(lambda grad: grad + 1),
    "in-place hook": hooked(scaled_in_place),
    "node hook": node_hook,
}


def assert_as_autograd(fn, compiled):
    inputs = [torch.rand(2, dtype=torch.float64).requires_grad_() for _ in "ab"]
    outputs = fn(*inputs), compiled(*inputs)
    seeds = torch.randn(len(outputs[0]), 2, dtype=torch.float64)
    for present in itertools.product([True, False], repeat=len(seeds)):
        if any(present):
            totals = [sum(itertools.compress(map(torch.dot, o, seeds), present)) for o in outputs]
            options = {"retain_graph": True, "materialize_grads": True}
            assert_close(*(torch.autograd.grad(total, inputs, **options) for total in totals))


def chained(links):
    def fn(a, b):
        first = a, b = a * 2, b * a
        for link in links:
            a, b = link(a, b)
        return a * 3, b.sin(), first[0] + first[1]

    return fn


@pytest.mark.slow
@pytest.mark.parametrize("name", LINKS)
def test_every_choice_of_outputs(name):
    fn = chained([LINKS[name]])
    assert_as_autograd(fn, dp.compile(fn))


def test_a_backward_pass_that_skips_an_absent_gradient_meets_no_infinity():
    link = custom(lambda g, h: (g if h is None else g + h / 0, None), materialize=False)
    x = torch.ones(2, requires_grad=True)
    with pytest.warns(UserWarning, match="uncompiled.*set_materialize_grads"):
        dp.compile(lambda x: link(x, x))(x)[0].sum().backward()
    assert x.grad.tolist() == [1, 1]


def test_a_function_that_asks_for_none_can_tell_it_from_zeros():
    def first_given(g, h):
        return (h.cos() if g is None else g), None

    fn = chained([custom(first_given, materialize=False)])
    with pytest.warns(UserWarning, match="uncompiled.*set_materialize_grads"):
        assert_as_autograd(fn, dp.compile(fn))


def test_a_function_that_asks_for_none_and_never_gets_it_is_compiled():
    link = custom(lambda g, h: (g + 1, h * g), materialize=False)

    def fn(a, b):
        first, second = link(a, b)
        return first * second, a.sin()

    assert_as_autograd(fn, dp.compile(fn))


@pytest.mark.slow
@settings(max_examples=25)
@given(st.lists(st.sampled_from(sorted(LINKS)), min_size=2, max_size=4))
def test_every_choice_of_outputs_of_a_chain(names):
    fn = chained([LINKS[name] for name in names])
    # With one code object, the chains would count as one function whose state keeps changing.
    fn.__code__ = fn.__code__.replace(co_name=", ".join(names))
    assert_as_autograd(fn, dp.compile(fn))


def test_a_hook_on_an_argument_runs_only_if_its_gradient_is_reached():
    def fn(a, b):
        a.register_hook(torch.ones_like)
        return a * 2, b * 3

    a, b = torch.tensor(1.0, requires_grad=True), torch.tensor(1.0, requires_grad=True)
    first, second = dp.compile(fn)(a, b)
    assert torch.autograd.grad(second, [a, b], allow_unused=True, retain_graph=True) == (None, 3)
    assert torch.autograd.grad(first, [a, b], allow_unused=True) == (1, None)


def test_the_zero_gradient_of_an_unused_output_meets_no_infinity():
    x = torch.zeros(2, requires_grad=True)
    dp.compile(lambda x: (2 * x, x.sqrt().sign()))(x)[0].sum().backward()
    assert x.grad.tolist() == [2, 2]


def test_a_module_s_backward_hook():
    net = nn.Tanh()
    net.register_full_backward_hook(lambda module, given, _: (given[0].sign() + 2,))
    fn = chained([lambda a, b: (net(a), b)])
    assert_as_autograd(fn, dp.compile(fn))


@pytest.mark.parametrize("kept", ["carry", "outputs"])
def test_an_auxiliary_loss_in_a_compiled_loop(kept):
    attach = LINKS["auxiliary loss"]

    def step(carry, x, weight):
        penalty = (carry * weight).square()
        return attach(carry * weight + x, penalty)[0].tanh(), penalty

    weight, xs = torch.rand(2).requires_grad_(), torch.randn(4, 2)
    carry, ys = torch.ones(2), []
    for x in xs:
        carry, y = step(carry, x, weight)
        ys.append(y)
    found = dp.unroll(step, torch.ones(2), xs, args=(weight,), compile=True)
    pair = (found[0], carry) if kept == "carry" else (found[1], torch.stack(ys))
    assert_close(*(torch.autograd.grad(result.sum(), weight) for result in pair))
