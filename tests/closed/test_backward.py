"""Backward passes written by the user, and ops that are reached by another spelling."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.testing import assert_close

import diffparams as dp
from tests import oracles
from tests.closed.verbs import LR, assert_right, data, fallbacks, fresh, mlp, ours, squares


def cube(backward, rule=False):
    """`x ** 3`, whose backward pass gets the input, the square from forward, and the gradient."""

    class Cube(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x, x * x)
            return x**3

        @staticmethod
        def backward(ctx, grad):
            return backward(*ctx.saved_tensors, grad)

    class Mapped(Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x**3)
        backward = Cube.backward

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(inputs[0], inputs[0].detach() ** 2)

    apply = (Mapped if rule else Cube).apply
    return lambda net, x: squares(lambda x: apply(net(x)), x)


def small():
    return mlp(3, 4, 2)


BROKEN = {
    "intermediate": lambda x, square, grad: 3 * square * grad,
    "half of it": lambda x, square, grad: (square + 2 * x * x) * grad,
    "detached gradient": lambda x, square, grad: 3 * x * x * grad.detach(),
    "no_grad": torch.no_grad()(lambda x, square, grad: 3 * x * x * grad),
}


@pytest.mark.parametrize("rule", [False, True])
@pytest.mark.parametrize("kind", BROKEN)
def test_an_unmarked_backward_pass_without_a_derivative_is_refused(kind, rule):
    loss = cube(BROKEN[kind], rule)
    assert_right(loss, small, verbs=["grads"], warns=...)
    with fallbacks(), pytest.raises(RuntimeError, match="autograd cannot differentiate"):
        ours("maml", loss, fresh(small), data())


@pytest.mark.parametrize("rule", [False, True])
def test_a_differentiable_backward_pass_is_probed_once(rule):
    calls = []
    loss = cube(lambda x, _, grad: calls.append(1) or 3 * x * x * grad, rule)
    counts = []
    for _ in range(3):
        with fallbacks():
            ours("maml", loss, fresh(small), data())
        counts.append(len(calls))
        calls.clear()
    assert counts[0] > counts[1] == counts[2]
    assert_right(loss, small, verbs=["maml"], warns=None if rule else "in a loop")


class Straight(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mask = (x.abs() < 0.5).to(x.dtype)
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.mask


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_gradient_that_is_no_slope_on_purpose_has_its_second_derivative(dtype):
    def loss(net, x):
        return (Straight.apply(net(x)) + net(x)).sin().sum()

    net, x = nn.Linear(3, 4).to(dtype), torch.randn(5, 3, dtype=dtype)
    (grad,) = torch.autograd.grad(loss(net, x), net.weight, create_graph=True)
    found = dp.gradient(loss, net, x).grads["weight"]
    assert_close(*(torch.autograd.grad(g.square().sum(), net.weight) for g in (found, grad)))


def test_a_penalty_on_an_input_gradient_through_such_a_function_is_refused():
    inner = cube(BROKEN["intermediate"])

    def loss(net, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(inner(net, x), x, create_graph=True)[0].square().sum()

    with pytest.raises(RuntimeError, match="autograd cannot differentiate"):
        ours("grads", loss, fresh(small), data())


@torch.library.custom_op("closed::cube", mutates_args=())
def cube_op(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube_op.register_autograd(
    lambda ctx, grad: 3 * ctx.square * grad,
    setup_context=lambda ctx, inputs, output: setattr(ctx, "square", inputs[0].detach() ** 2),
)


def test_a_custom_op_is_probed_too():
    def loss(net, x):
        return cube_op(net(x)).sum()

    with fallbacks(), pytest.raises(RuntimeError, match="closed.cube.* cannot differentiate"):
        ours("maml", loss, fresh(small), data())


class Again(Function):
    """Keeps no activations, and fills the block's `.grad` in its backward pass."""

    @staticmethod
    def forward(ctx, x, block):
        ctx.x, ctx.block = x, block
        return block(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            torch.autograd.backward(ctx.block(x), grad)
        return x.grad, None


AGAIN = {
    "between": lambda net, x: Again.apply(net[0](x), net[1:]).square().mean(),
    "first": lambda net, x: net[2](Again.apply(x.clone().requires_grad_(), net[:2])).sum(),
    "twice": lambda net, x: sum(Again.apply(net[0](x * k), net[1:]).sin().sum() for k in (1, 2)),
    "in the loss": lambda net, x: (net(x).sum().backward(), squares(net, x))[1],
}


@pytest.mark.parametrize("kind", AGAIN)
def test_what_a_backward_pass_puts_into_grad_counts(kind):
    loss, net, batches = AGAIN[kind], fresh(small), data()
    assert_right(loss, small, verbs=["grads", "round"], warns="in a loop")
    expected = oracles.plain_gradient(loss, net, batches[0])[1]
    assert_close(dp.gradient(loss, net, batches[0]).grads, expected)
    adapted = dp.adapt(loss, net, dp.updaters.SGD(LR), batches[0]).model
    with pytest.raises(RuntimeError, match="second derivative would silently be wrong"):
        adapted(batches[0]).sum().backward()
    net = fresh(small)
    dp.gradient(loss, net, batches[0])
    assert all(param.grad is None for param in net.parameters())


@pytest.mark.parametrize("on", ["tensor", "module"])
@pytest.mark.parametrize("replaces", [False, True])
def test_a_hook_that_leaves_autograd_is_refused_only_if_it_replaces_the_gradient(on, replaces):
    def hook(grad):
        scaled = grad / grad.norm().item()
        return scaled if replaces else None

    def loss(net, x):
        hidden = net[0](x)
        if on == "tensor":
            hidden.register_hook(hook)
        return squares(net[1:], hidden)

    def make():
        net = small()
        if on == "module":
            net[1].register_full_backward_hook(lambda _, g, __: (hook(g[0]),) * replaces or None)
        return net

    assert_right(loss, make, verbs=["grads" if replaces else "maml"], warns="in a loop")
    if replaces:
        with fallbacks(), pytest.raises(RuntimeError, match="hook .* outside autograd"):
            ours("maml", loss, fresh(make), data())


def test_a_write_through_data_is_hidden_from_autograd_as_in_torch():
    def loss(net, x):
        hidden = net[:2](x)
        hidden.data.sign_()
        return squares(net[2], hidden)

    net, x = fresh(small), data()[0]
    (grad,) = torch.autograd.grad(loss(net, x), net[2].weight, create_graph=True)
    with pytest.warns(UserWarning, match="write through .data"):
        found = dp.client_grads(loss, net, torch.stack([x, x]), create_graph=True)
    pair = (found.grads["2.weight"][1], grad)
    assert_close(*(torch.autograd.grad(g.square().sum(), net[0].bias) for g in pair))


def normed(x: torch.Tensor, w: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return F.layer_norm(x, [4], w, b)


SOURCE = "def normed(x, w, b):\n    return torch.layer_norm(x, [4], w, b)\n"
aten = torch.ops.aten
SPELLINGS = {
    "script": lambda: torch.jit.script(normed),
    "overload": lambda: lambda x, w, b: aten.layer_norm.default(x, [4], w, b),
    "native layer": lambda: lambda x, w, b: aten.native_layer_norm(x, [4], w, b, 1e-5)[0],
    "native batch": lambda: (
        lambda x, w, b: torch.native_batch_norm(x, w, b, None, None, True, 0.1, 1e-5)[0]
    ),
    "native group": lambda: lambda x, w, b: aten.native_group_norm(x, w, b, 5, 4, 1, 1, 1e-5)[0],
    "weight norm": lambda: lambda x, w, b: aten._weight_norm(x, w[None], 1) + b,
    "without source": lambda: torch.jit.CompilationUnit(SOURCE).normed,
}


def with_norm():
    return nn.ModuleList([nn.Linear(3, 4), nn.LayerNorm(4), nn.Linear(4, 2)])


@pytest.mark.parametrize("kind", SPELLINGS)
def test_a_norm_has_its_second_derivative_under_any_spelling(kind):
    norm = SPELLINGS[kind]()

    def loss(net, x):
        return squares(net[2], norm(net[0](x), net[1].weight, net[1].bias).tanh())

    warns = "no Python source" if kind == "without source" else None
    assert_right(loss, with_norm, verbs=["maml"], warns=warns)


@pytest.mark.cpu
def test_an_exported_module_has_its_second_derivative():
    program = torch.export.export(fresh(lambda: nn.Sequential(*with_norm())), (data()[0],))
    exported, batches = program.module(), data()
    expected = ours("maml", squares, fresh(lambda: nn.Sequential(*with_norm())), batches)
    assert_right(squares, lambda: nn.Sequential(*with_norm()), batches, ["maml"])
    assert_close(ours("maml", squares, exported, batches), expected)


def test_cond_runs_the_branch_that_python_would():
    def loss(net, x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (net(x),)).square().sum()

    def branching(net, x):
        return (net(x).sin() if x.sum() > 0 else net(x).cos()).square().sum()

    batches = data()
    with fallbacks():
        found = ours("grads", loss, fresh(small), batches)
    expected = oracles.plain_client_grads(branching, fresh(small), batches)[1]
    assert_close(found, torch.cat([grad.flatten(1) for grad in expected.values()], 1))


@pytest.mark.cpu
@pytest.mark.parametrize("product", [torch.sparse.mm, lambda a, b: a.coalesce() @ b])
def test_learned_entries_of_a_sparse_matrix_have_their_second_derivative(product):
    def loss(net, x):
        edges = torch.tensor([[0, 1, 1, 4], [2, 0, 3, 4]])
        matrix = torch.sparse_coo_tensor(edges, net[0].bias.exp(), (5, 5), check_invariants=True)
        return squares(lambda x: product(matrix, net(x)), x)

    assert_right(loss, small, verbs=["maml"], warns=...)


def test_a_failure_of_vmap_counts_even_if_the_loss_catches_it():
    def loss(net, x):
        try:
            scale = x.max().item()
        except Exception:
            scale = 1.0
        return squares(net, x) * scale

    assert_right(loss, small, warns="in a loop")
    assert_right(loss, small, verbs=["grads"], warns="uncompiled", compile=True, vmap=False)


def test_group_norm_stays_vectorised_on_any_layout():
    def make():
        return nn.ModuleList([nn.Linear(3, 4), nn.GroupNorm(2, 4)])

    def loss(net, x):
        return net[1](net[0](x).movedim(-1, 1)).sin().sum()

    assert_right(loss, make, data(2, 3, 2, 3))
