"""Ways to use a weight that a factored gradient could get wrong."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from diffparams._model.gradient import Objective
from diffparams._model.gradient_terms import gradient_terms
from diffparams._model.vectorise import ClientInputs, vmapped
from tests.clients.cases import as_matrix, batches, loss, mlp
from tests.oracles import assert_gradient, flat, plain_client_grads


def assert_exact(loss, net, data):
    losses, grads = plain_client_grads(loss, net, data)
    for model in (net, dp.stack([net] * len(data))):
        found = dp.client_grads(loss, model, dp.stack(data))
        assert_close((found.losses, found.grads), (losses, grads))
    stats, matrix = dp.client_stats(loss, net, dp.stack(data), gram=True), as_matrix(grads)
    assert_close(
        (stats.norms, flat(stats.sum), stats.gram),
        (matrix.norm(dim=1), matrix.sum(0), matrix @ matrix.T),
    )


def kinds(loss, net, data):
    with torch.no_grad():
        chunk = ClientInputs(model=dp.functional(net), batch=dp.stack(data))
        found = vmapped(functools.partial(gradient_terms, factored=True), chunk, Objective(loss))
    return [[type(term).__name__ for term in own] for own in found.terms]


def weights(**shapes):
    return nn.ParameterDict({k: torch.randn(s).double() / 3 for k, s in shapes.items()})


def _hooked(w, x):
    h = F.linear(F.linear(x, w).tanh(), w)
    h.register_hook(lambda grad: 3 * grad)
    return h


def _penalised(w, x):
    h = x @ w
    (slope,) = torch.autograd.grad((h @ w).sin().sum(), h, create_graph=True)
    return slope


def _partly_without_grad(w, x):
    with torch.no_grad():
        target, turned = x @ w, w.t()
    return x @ w.T - target + x @ turned.detach()


IDS = torch.tensor([[1, 4], [4, -1]])
USES = {
    "linear": (lambda w, x: F.linear(x, w, w[0]), ["LowRank", "Dense"]),
    "both sides": (lambda w, x: (w @ (x @ w).T).T @ w.T, ["LowRank"]),
    "itself": (lambda w, x: x @ (w @ w), ["LowRank", "Dense"]),
    "decay": (lambda w, x: x @ w + w.square().sum(), ["LowRank", "Dense"]),
    "constant input": (lambda w, x: x.sum() * (torch.ones(2, 16).double() @ w), ["LowRank"]),
    "in place": (lambda w, x: F.linear(x[None], w, x[0]).relu_().mul(2), ["LowRank"]),
    "dropped": (lambda w, x: (x @ w, x @ w.T)[1], ["LowRank"]),
    "lookup": (lambda w, x: w[IDS] * x, ["Rows"]),
    "tied lookup": (lambda w, x: F.linear(w[(x[:, 0] > 0).long()], w), ["Tied"]),
    "no_grad": (_partly_without_grad, ["LowRank"]),
    "inner vmap": (lambda w, x: torch.vmap(lambda row: w @ row)(x), ["Dense"]),
    "hook": (_hooked, ["Dense"]),
    "gradient penalty": (_penalised, ["Dense"]),
}


@pytest.mark.parametrize("name", USES)
def test_each_use_of_a_weight_counts_once(name):
    use, expected = USES[name]
    net, data = weights(w=(16, 16)), list(torch.randn(3, 2, 16).double())

    def loss(net, x):
        return use(net["w"], x).sin().sum()

    assert kinds(loss, net, data) == [expected]
    assert_exact(loss, net, data)


def test_numpys_keywords_are_accepted():
    net = nn.Linear(3, 4)
    x = torch.randn(8, 2, 3)

    def selected(net, x):
        hidden = torch.matmul(x1=x, x2=net.weight.T) + net.bias
        return hidden.index_select(axis=1, index=torch.tensor([0, 2])).sin().sum()

    result = dp.client_grads(selected, net, x, vmap=True)
    assert_close(result.grads, plain_client_grads(selected, net, x)[1])


def test_a_hook_on_a_parameter_sees_its_whole_gradient():
    def clamped(net, batch):
        net[0].weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        return loss(net, batch)

    assert_exact(clamped, mlp(), batches(2, 2))


def test_a_forward_hook_changes_the_gradient():
    net = mlp()
    net[0].register_forward_hook(lambda layer, inputs, out: out * layer.weight.sum(1))
    assert_exact(loss, net, batches(2, 2))


def test_an_input_overwritten_after_its_use_raises_as_in_plain_autograd():
    def overwriting(net, x):
        h = x * 2
        out = h @ net["w"]
        h.zero_()
        return out.sum()

    with pytest.raises(RuntimeError, match="inplace operation"):
        dp.client_grads(overwriting, weights(w=(2, 2)), torch.ones(3, 4, 2).double())


def test_each_client_draws_its_own_dropout_mask():
    def masked(net, x):
        mask = F.dropout(torch.ones_like(x))
        return net(x * mask).sum(), mask

    found = dp.client_grads(masked, nn.Linear(64, 1), torch.ones(2, 1, 64), has_aux=True)
    assert_close(found.grads["weight"], found.aux)
    assert not torch.equal(*found.aux)


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.cpu
def test_autocast_equals_a_plain_loop(inside):
    def lowered(net, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return loss(net, batch)

    net, data = mlp().float(), [(x.float(), y) for x, y in batches(4, 4)]
    with torch.autocast("cpu", torch.bfloat16, enabled=not inside):
        found = dp.client_grads(lowered if inside else loss, net, dp.stack(data))
    assert_close(found.grads, plain_client_grads(lowered, net, data)[1], rtol=0.05, atol=0.01)


def _written_through_a_view(h):
    h.view(len(h), -1).mul_(2)
    return h


def _read_through_a_view(h):
    view = h.flatten(1)
    h.mul_(2)
    return view


AFTER_A_CONVOLUTION = {
    "view": lambda h: F.max_pool2d(h.relu_(), 2).view(len(h), -1),
    "written through a view": _written_through_a_view,
    "read through a view": _read_through_a_view,
    "strides": lambda h: h * h.stride(3),
    "global pool": lambda h: F.adaptive_avg_pool2d(h, 1),
    "group norm": lambda h: F.group_norm(h, 2) * h,
    "interpolate": lambda h: F.interpolate(h, scale_factor=2.0, mode="bilinear"),
    "cat": lambda h: torch.cat([h, F.avg_pool2d(h, 1)], 1).view(-1),
    "keyword": lambda h: torch.flatten(input=h),
    "sum over a row": lambda h: h.sum(2).view(-1),
    "index": lambda h: h[:, 1:].reshape(-1),
}


@pytest.mark.parametrize("name", AFTER_A_CONVOLUTION)
def test_a_convolutions_output_behaves_as_usual(name):
    def loss(net, x):
        return AFTER_A_CONVOLUTION[name](net(x)).sin().sum()

    loops = name == "read through a view"
    with pytest.warns(UserWarning, match="reshape") if loops else contextlib.nullcontext():
        assert_exact(loss, nn.Conv2d(2, 4, 3).double(), list(torch.randn(3, 2, 2, 6, 6).double()))


@given(
    st.sampled_from(["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d"]),
    st.fixed_dictionaries(
        dict.fromkeys(["stride", "dilation", "groups", "padding"], st.integers(1, 2))
    ),
    st.booleans(),
)
def test_convolutions_of_any_options_are_exact(kind, options, batched):
    def loss(net, x):
        return net(x).sin().sum()

    net = getattr(nn, kind)(2, 4, 3, **options).double()
    data = list(torch.randn(3, *[2] * batched, 2, *[5] * int(kind[-2])).double())
    assert kinds(loss, net, data) == [["Patches"], ["Dense"]]
    assert_exact(loss, net, data)


def test_a_large_convolution_is_exact():
    data = list(torch.randn(2, 8, 8, 24, 24).double())
    assert_exact(lambda net, x: net(x).sin().mean(), nn.Conv2d(8, 8, 3).double(), data)


@pytest.mark.parametrize("compile", [False, True])
def test_convolutions_and_lookups_are_twice_differentiable(compile):
    def loss(net, ids):
        return net(ids).view(-1).sin().sum()

    net = nn.Sequential(nn.Embedding(30, 4), nn.Conv2d(2, 3, 2), nn.MaxPool2d(2)).double()
    ids = torch.randint(30, (3, 2, 2, 4))
    found = dp.client_grads(loss, net, ids, create_graph=True, compile=compile)

    def oracle():
        return as_matrix(plain_client_grads(loss, net, list(ids))[1]).square().sum()

    assert_gradient(found.flat().square().sum(), oracle, net.parameters())


@pytest.mark.parametrize(
    ("last", "options"),
    [
        (-100, {}),
        (1, {"ignore_index": 1}),
        (1, {"label_smoothing": 0.1}),
        (1, {"reduction": "sum"}),
    ],
)
def test_cross_entropy_keeps_its_options(last, options):
    data = [(x, torch.tensor([0, 2, last])) for x, _ in batches(3, 3)]
    assert_exact(lambda net, b: F.cross_entropy(net(b[0]), b[1], **options), mlp(), data)


@pytest.mark.parametrize("wrong", [-1, 3])
def test_an_index_out_of_range_raises(wrong):
    ids = torch.tensor([[0, wrong], [0, 1]])
    with pytest.raises(IndexError):
        dp.client_grads(loss, nn.Linear(1, 3), (torch.ones(2, 2, 1), ids))
    for model in (nn.Embedding(3, 2), dp.stack([nn.Embedding(3, 2)] * 2)):
        with pytest.raises(IndexError):
            dp.client_grads(lambda net, ids: net(ids).sum(), model, ids)


def test_a_function_mode_around_the_call_sees_the_losss_own_ops():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            return 2 * result if func is F.linear else result

    with Doubling():
        assert_exact(loss, mlp(), batches(2, 2, 2))


def test_an_error_in_one_loss_leaves_later_calls_factored():
    net, data = mlp(), dp.stack(batches(2, 2, 2))
    x, y = data
    mistakes = [(x[..., 1:], y), (x.float(), y), (x, y + 100), (x, y[:, :1])]
    for mistake in mistakes:
        with pytest.raises((RuntimeError, IndexError, ValueError)):
            dp.client_grads(loss, net, mistake)
    assert dp.explain(dp.client_grads, loss, net, data).factored


def test_a_hook_on_a_later_branch_is_not_missed():
    def sometimes_hooked(net, x):
        return (_hooked(net["w"], x) if hooks else x @ net["w"]).sin().sum()

    net, data = weights(w=(16, 16)), list(torch.randn(3, 2, 16).double())
    for hooks in (False, True):  # noqa: B007
        assert_exact(sometimes_hooked, net, data)


def test_a_loss_with_a_hook_runs_once_in_a_warm_call():
    def counted(net, x):
        runs.append(None)
        return _hooked(net["w"], x).sum()

    net, data, runs = weights(w=(16, 16)), torch.randn(3, 2, 16).double(), []
    dp.client_grads(counted, net, data)
    runs.clear()
    dp.client_grads(counted, net, data)
    assert len(runs) == 1


def test_a_weight_without_entries_has_an_empty_gradient():
    def adapted(net, x):
        return (x @ net["w"] + x @ net["down"] @ net["up"]).sin().sum()

    net = weights(w=(4, 4), down=(4, 0), up=(0, 4))
    assert_exact(adapted, net, list(torch.randn(3, 2, 4).double()))


def _written_cast(w, x):
    return x.float() @ w.float().mul_(2)


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (lambda w, x: F.linear(x.float(), w.float()), "LowRank"),
        (lambda w, x: x.float() @ w.T.to(torch.float32) @ w.type_as(x.float()).T, "LowRank"),
        (lambda w, x: x.repeat(8, 1).float() @ w.float(), "Dense"),
        (lambda w, x: x.float() @ w.bfloat16().float(), "Dense"),
        (_written_cast, "Dense"),
    ],
)
def test_a_weight_that_is_cast_before_its_use_stays_factored(use, expected):
    net, data = weights(w=(16, 16)), list(torch.randn(3, 2, 16).double())

    def loss(net, x):
        return use(net["w"], x).sin().sum()

    assert kinds(loss, net, data) == [[expected]]
    found = dp.client_grads(loss, net, dp.stack(data))
    assert_close(found.grads, plain_client_grads(loss, net, data)[1], rtol=1e-4, atol=1e-4)


@pytest.mark.cpu
def test_autocast_keeps_thin_gradients_factored():
    net, data = mlp(width=32).float(), [(x.float(), y) for x, y in batches(2, 2, 2)]
    with torch.autocast("cpu", torch.bfloat16):
        assert kinds(loss, net, data) == [["LowRank"], ["Dense"]] * 2
        assert dp.explain(dp.client_stats, loss, net, dp.stack(data)).factored
        stats = dp.client_stats(loss, net, dp.stack(data))
        matrix = as_matrix(plain_client_grads(loss, net, data)[1])
    assert_close(stats.norms, matrix.norm(dim=1), rtol=0.02, atol=0)
    assert_close(flat(stats.sum), matrix.sum(0), rtol=0.05, atol=0.01)
