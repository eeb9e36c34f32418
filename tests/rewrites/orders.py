"""Each way to differentiate a function of tensors, under the rewrites and in plain autograd."""

import torch
from torch.autograd import forward_ad
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

from diffparams._ops import Rewrites
from tests import oracles


def rewritten(fn, passes):
    def run(*args):
        with Rewrites(passes).applied():
            return fn(*args)

    return run


def scalar(fn):
    def run(*args):
        out = fn(*args)
        return (out * torch.arange(out.numel()).reshape(out.shape).to(out).sin()).sin().sum()

    return run


def leaves(tensors):
    return [t.detach().clone().requires_grad_() for t in tensors]


def dot(left, right):
    return sum((a * b).sum() for a, b in zip(left, right, strict=True))


def chain(value, tensors, order):
    """The gradients of `value`, of their dot with a fixed direction, and so on."""
    found = []
    for index in range(order):
        more = index < order - 1
        found.append(torch.autograd.grad(value, tensors, create_graph=more, materialize_grads=True))
        value = dot(found[-1], oracles.random_direction(tensors, seed=index))
    return found


def assert_near(found, expected):
    assert_close(found, expected, rtol=1e-8, atol=1e-8)


def backward(fn, oracle, tensors, passes=3):
    ours, plain = leaves(tensors), leaves(tensors)
    assert_near(chain(rewritten(fn, passes)(*ours), ours, 3), chain(oracle(*plain), plain, 3))


def backward_unannounced(fn, oracle, tensors):
    backward(fn, oracle, tensors, passes=1)


def backward_outside_vmap(fn, oracle, tensors, mapped=None):
    mapped = range(len(tensors)) if mapped is None else mapped
    axes = tuple(-1 if i in mapped else None for i in range(len(tensors)))
    tensors = [torch.stack([t, t / 2], -1) if i in mapped else t for i, t in enumerate(tensors)]
    ours, plain = leaves(tensors), leaves(tensors)
    everything = tuple(range(len(tensors)))
    found = vmap(grad(rewritten(fn, 2), everything), axes)(*ours)
    rows = []
    for client in range(2):
        own = [t[..., client] if i in mapped else t for i, t in enumerate(plain)]
        rows.append(torch.autograd.grad(oracle(*own), own, create_graph=True))
    expected = tuple(map(torch.stack, zip(*rows, strict=True)))
    assert_near(found, expected)
    ways = oracles.random_direction(found)
    assert_near(chain(dot(found, ways), ours, 2), chain(dot(expected, ways), plain, 2))


def first_mapped(fn, oracle, tensors):
    backward_outside_vmap(fn, oracle, tensors, mapped=[0])


def second_mapped(fn, oracle, tensors):
    backward_outside_vmap(fn, oracle, tensors, mapped=[1])


def forward_mode(fn, oracle, tensors):
    plain, tensors = leaves(tensors), tuple(tensors)
    first, second, third = chain(oracle(*plain), plain, 3)
    ways = [tuple(oracles.random_direction(tensors, seed=index)) for index in range(2)]
    slope = grad(rewritten(fn, 1), tuple(range(len(tensors))))

    def product(*tensors):
        return jvp(slope, tensors, ways[0])[1]

    assert_near(product(*tensors), second)
    assert_near(jvp(product, tensors, ways[1])[1], third)
    both = grad(lambda *ts: dot(slope(*ts), ways[0]), tuple(range(len(tensors))))
    assert_near(jvp(both, tensors, ways[1])[1], third)
    ours = leaves(tensors)
    with forward_ad.dual_level():
        value = rewritten(fn, 2)(*map(forward_ad.make_dual, ours, ways[0]))
        tangent = forward_ad.unpack_dual(value).tangent
    assert_near(tangent, dot(first, ways[0]))
    assert_near(torch.autograd.grad(tangent, ours), second)


def transformed_backward(fn, oracle, tensors):
    """The transforms start only after the forward pass."""
    ours, plain = leaves(tensors), leaves(tensors)
    value, seeds = rewritten(fn, 2)(*ours), torch.tensor([1.0, 2.0], dtype=torch.float64)
    first, second = chain(oracle(*plain), plain, 2)

    def pull(seed, **options):
        return torch.autograd.grad(value, ours, seed, retain_graph=True, **options)

    assert_near([g[1] / 2 for g in vmap(pull)(seeds)], first)
    with forward_ad.dual_level():
        duals = pull(forward_ad.make_dual(seeds[1].clone(), seeds[0].clone()))
        assert_near([forward_ad.unpack_dual(g).tangent for g in duals], first)
    grads = [g[0] for g in pull(seeds, is_grads_batched=True, create_graph=True)]
    assert_near(torch.autograd.grad(dot(grads, oracles.random_direction(ours)), ours), second)


WAYS = (
    *(backward, backward_unannounced, backward_outside_vmap, first_mapped, second_mapped),
    *(forward_mode, transformed_backward),
)


def saved_bytes(*outputs):
    """The memory that the graph behind `outputs` holds."""
    storages, seen, pending = {}, set(), [t.grad_fn for t in outputs]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
            for name in dir(node):
                if name.startswith("_saved_") or name == "saved_tensors":
                    value = getattr(node, name)
                    for t in value if isinstance(value, tuple) else [value]:
                        if isinstance(t, torch.Tensor):
                            storages[t.untyped_storage().data_ptr()] = t.untyped_storage().nbytes()
    return sum(storages.values())
