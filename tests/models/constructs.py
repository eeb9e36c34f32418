"""What research code builds around layers: Functions, hooks, parametrizations and wrappers."""

import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from tests.models.layers import LOOPED, X
from tests.models.probe import REFUSED, YES, Entry

CONSTRUCTS: list[Entry] = []


def add(label, make, *inputs, **fields):
    name, _, options = label.partition(": ")
    CONSTRUCTS.append(Entry(name, options, make, inputs or (X,), **fields))


def block():
    return nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Tanh())


def changed(change):
    """A block after `change(its first layer)`."""

    def make():
        net = block()
        change(net[0])
        if "weight" in vars(net[0]):
            # The oracles' `deepcopy` refuses a tensor with a graph.
            net[0].weight = net[0].weight.detach()
        return net

    return make


# Custom Functions


class OldCube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


class OnceCube(OldCube):
    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return OldCube.backward(ctx, grad)


class Cube(OldCube):
    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def jvp(ctx, tangent):
        return OldCube.backward(ctx, tangent)


class GeneratedCube(Cube):
    generate_vmap_rule = True


class MappedCube(Cube):
    @staticmethod
    def vmap(info, in_dims, x):
        return MappedCube.apply(x), in_dims[0]


class GeneratedOnceCube(GeneratedCube):
    backward = OnceCube.backward


PLAIN_ONLY = LOOPED | {"forward": REFUSED}
ONCE = {"second": REFUSED, "forward": REFUSED}
for _label, _function, _expected in (
    ("without setup_context", OldCube, PLAIN_ONLY),
    ("without setup_context, once_differentiable", OnceCube, PLAIN_ONLY | ONCE),
    ("setup_context, no vmap rule", Cube, LOOPED),
    ("generate_vmap_rule", GeneratedCube, {}),
    ("own vmap rule", MappedCube, {}),
    ("generate_vmap_rule, once_differentiable", GeneratedOnceCube, ONCE),
):
    add(f"autograd.Function: {_label}", lambda f=_function: f.apply, expected=_expected)

# Hooks


def _with_tensor_hook(layer, x):
    out = layer(x)
    if out.requires_grad:
        out.register_hook(lambda grad: grad * 1)
    return out


add("forward hook", changed(lambda m: m.register_forward_hook(lambda m, args, out: out * m.bias)))
add("forward pre-hook", changed(lambda m: m.register_forward_pre_hook(lambda m, x: x[0] * m.bias)))
add(
    "full backward hook",
    changed(lambda m: m.register_full_backward_hook(lambda m, before, after: None)),
    expected=PLAIN_ONLY,
)
add(
    "full backward pre-hook",
    changed(lambda m: m.register_full_backward_pre_hook(lambda m, after: None)),
    expected=PLAIN_ONLY,
)
add(
    "Tensor.register_hook",
    block,
    call=_with_tensor_hook,
    expected=LOOPED | {"first": YES},
)

# Parametrizations


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).mT


def _cached(layer, x):
    with parametrize.cached():
        return layer(layer(x))


symmetric = changed(lambda m: parametrize.register_parametrization(m, "weight", Symmetric()))
add("parametrize", symmetric)
add("parametrize: cached", symmetric, call=_cached)
for _dim in (0, 1, None):
    _label = f"parametrizations.weight_norm: dim={_dim}"
    add(_label, changed(lambda m, dim=_dim: parametrizations.weight_norm(m, dim=dim)))
add("utils.weight_norm", changed(nn.utils.weight_norm))
add("parametrizations.spectral_norm: eval", changed(parametrizations.spectral_norm), training=False)
add("utils.spectral_norm: eval", changed(nn.utils.spectral_norm), training=False)
for _map in ("matrix_exp", "cayley"):
    _label = f"parametrizations.orthogonal: {_map}"
    add(_label, changed(lambda m, kind=_map: parametrizations.orthogonal(m, orthogonal_map=kind)))
add("parametrizations.orthogonal: not square", lambda: parametrizations.orthogonal(nn.Linear(4, 2)))
add("prune", changed(lambda m: prune.l1_unstructured(m, "weight", 0.5)))

# Checkpoints and wrappers

for _reentrant in (False, True):
    add(
        f"checkpoint: use_reentrant={_reentrant}",
        block,
        call=lambda layer, x, kind=_reentrant: checkpoint(layer, x, use_reentrant=kind),
    )
add("checkpoint_sequential", block, call=lambda layer, x: checkpoint_sequential(layer, 2, x, False))
add("DataParallel", lambda: nn.DataParallel(block()))

# Python in the model


def _penalty(layer, x):
    x = x.detach().requires_grad_()
    with torch.enable_grad():
        return torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)


def _accumulated(layer, x):
    total = torch.tensor(0.0, dtype=x.dtype)
    for row in layer(x):
        total += row.square().mean()
    return total


def gaussian():
    return torch.randn(X, dtype=torch.float64)


add("autograd.grad in the loss", block, gaussian, call=_penalty)
add("total += term", block, call=_accumulated)
add("if on a tensor's value", block, call=lambda f, x: f(x if x.sum() > 0 else -x), expected=LOOPED)
