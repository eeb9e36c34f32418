import pytest
import torch
import torch.nn.functional as F
from torch import nn

import diffparams as dp
from diffparams._ops.uses import Convolution, Linear, Lookup, UseFinder


def randn(*shape):
    rng = torch.Generator(torch.get_default_device()).manual_seed(1)
    return torch.randn(shape, dtype=torch.float64, generator=rng)


IDS = torch.tensor([[0, 2], [2, 1]])
MATRIX, KERNEL = (3, 4), (4, 2, 3, 3)
SEEN = {
    "linear": (MATRIX, Linear, lambda w: F.linear(randn(2, 5, 4), w, randn(3))),
    "linear of a transpose": (MATRIX, Linear, lambda w: F.linear(randn(3), weight=w.T)),
    "mm": (MATRIX, Linear, lambda w: torch.mm(randn(5, 3), w)),
    "mm on the left": (MATRIX, Linear, lambda w: w.mm(randn(4, 5))),
    "operator": (MATRIX, Linear, lambda w: randn(2, 5, 4) @ w.t()),
    "matmul on the left": (MATRIX, Linear, lambda w: torch.matmul(w.mT, randn(2, 3, 5))),
    "vector": (MATRIX, Linear, lambda w: w @ randn(4)),
    "square transpose": ((3, 3), Linear, lambda w: randn(5, 3) @ w.transpose(-1, 0)),
    "addmm": (MATRIX, Linear, lambda w: torch.addmm(randn(4), randn(5, 3), w)),
    "addmm on the left": (MATRIX, Linear, lambda w: torch.addmm(randn(3, 1), w, randn(4, 5))),
    "conv": (KERNEL, Convolution, lambda w: F.conv2d(randn(2, 4, 7, 7), w, randn(4), 2, 1, 1, 2)),
    "same": (KERNEL, Convolution, lambda w: F.conv2d(randn(2, 5, 5), w, padding="same")),
    "valid": ((3, 2, 2), Convolution, lambda w: F.conv1d(randn(1, 2, 5), w, padding="valid")),
    "transposed": (
        KERNEL,
        Convolution,
        lambda w: F.conv_transpose2d(randn(1, 4, 3, 3), w, None, 2),
    ),
    "embedding": (MATRIX, Lookup, lambda w: F.embedding(IDS, w, padding_idx=2)),
    "index_select": (MATRIX, Lookup, lambda w: w.index_select(0, IDS[0])),
    "subscript": (MATRIX, Lookup, lambda w: w[-IDS]),
}
UNSEEN = {
    "elementwise": lambda w: w * 2,
    "scaled": lambda w: torch.addmm(randn(3), randn(5, 3), w, alpha=2),
    "mask": lambda w: w[torch.tensor([True, False, True])],
    "columns": lambda w: w.index_select(1, IDS[0]),
    "no transpose": lambda w: randn(5, 3) @ w.transpose(0, 0),
    "turned back": lambda w: randn(5, 3) @ w.t().t_(),
}


class StandardForms(torch.overrides.TorchFunctionMode):
    def __init__(self, weights):
        self.finder = UseFinder(weights)
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        use = self.finder.find(func, args, kwargs)
        if use is not None:
            self.seen.append(use)
            return use.result(use.op(use.input, use.weight, use.bias))
        result = func(*args, **kwargs)
        self.finder.follow(func, args, kwargs, result)
        return result


def watched(weights, fn):
    with StandardForms(weights) as mode:
        return fn(), mode.seen


def assert_same_function(got, expected, weight):
    torch.testing.assert_close(got, expected)
    grads = [torch.autograd.grad(out.sin().sum(), weight) for out in (got, expected)]
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("name", SEEN)
def test_a_use_in_standard_form_equals_the_op(name):
    shape, kind, fn = SEEN[name]
    weight = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    out, (use,) = watched([randn(2), weight], lambda: fn(weight))
    assert (type(use.op), use.slot, out.is_contiguous()) == (kind, 1, True)
    assert_same_function(out, fn(weight), weight)


@pytest.mark.parametrize("name", UNSEEN)
def test_other_ops_run_as_they_are(name):
    weight = randn(3, 3).requires_grad_() * 1
    out, seen = watched([weight], lambda: UNSEEN[name](weight))
    assert not seen
    assert_same_function(out, UNSEEN[name](weight), weight)


def test_a_malformed_call_raises_in_torchs_words():
    weight = randn(3, 4)
    with pytest.raises(RuntimeError, match="must be a matrix"):
        watched([weight], lambda: torch.mm(randn(2, 5, 3), weight))


def test_it_sees_the_linear_maps_inside_a_rewritten_layer():
    model = dp.functional(nn.GRU(2, 3))
    _, seen = watched([*model.params.values()], lambda: torch.vmap(model)(torch.ones(2, 4, 1, 2)))
    assert [use.slot for use in seen] == [0, 1, 1, 1, 1]
