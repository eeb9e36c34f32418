"""`Model.add` gives what a module with the summed weights gives, and keeps a `LowRank` thin."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close

import diffparams as dp
from tests.oracles import flat, peak_bytes, plain_client_grads, plain_maml_losses, plain_training


def mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def low_rank(weight, *members, rank=2):
    left = randn(*members, len(weight), rank)
    return dp.LowRank(left, randn(*members, rank, weight[0].numel()))


def loss(net, batch):
    x, y = batch
    return F.mse_loss(net(x), y)


def summed(net, all_changes, member):
    """One member's weights, by plain arithmetic."""
    weights = dict(net.named_parameters())
    for changes in all_changes:
        for name, change in changes.items():
            own_axes = weights[name].ndim
            if isinstance(change, dp.LowRank):
                change, own_axes = change.left @ change.right, 2
            if change.ndim > own_axes:
                change = change[member]
            weights[name] = weights[name] + change.view_as(weights[name])
    return weights


def derivatives(output, inputs):
    inputs = [tensor for tensor in inputs if tensor.requires_grad]
    grads = torch.autograd.grad(output.sin().sum(), inputs, create_graph=True)
    return output, grads, torch.autograd.grad(flat(grads).square().sum(), inputs)


KINDS = {
    "tensor": lambda weight: randn(*weight.shape),
    "tensors": lambda weight: randn(3, *weight.shape),
    "factors": low_rank,
    "stacked factors": lambda weight: low_rank(weight, 3, rank=1),
    "one stacked factor": lambda weight: dp.LowRank(
        low_rank(weight, 3).left, low_rank(weight).right
    ),
}
edits = st.dictionaries(st.sampled_from(["0.weight", "2.weight"]), st.sampled_from(list(KINDS)))


@given(st.lists(edits, min_size=1, max_size=3), st.booleans())
def test_any_series_of_changes_adds_up_to_second_order(series, freeze):
    net, x = mlp(), randn(3, 5, 3)
    net[0].weight.requires_grad_(not freeze)
    all_changes = [
        {name: KINDS[kind](net.get_parameter(name)) for name, kind in edit.items()}
        for edit in series
    ]
    model = dp.functional(net)
    for changes in all_changes:
        model = model.add(changes)

    inputs = [x, *net.parameters()]
    for change in (change for changes in all_changes for change in changes.values()):
        inputs += vars(change).values() if isinstance(change, dp.LowRank) else [change]
    rows = [functional_call(net, summed(net, all_changes, i), x[i]) for i in range(3)]
    assert_close(derivatives(model(x), inputs), derivatives(torch.stack(rows), inputs))


@pytest.mark.parametrize("members", [(), (3,)])
def test_params_are_formed_when_read_and_then_kept(members):
    net, x = mlp(), randn(*members, 5, 3)
    change = low_rank(net[0].weight, *members)
    model = dp.functional(net).add({"0.weight": change})
    with torch.no_grad():
        params = model.params
    assert_close(params["0.weight"], net[0].weight + change.dense())
    assert all(model.params[name] is param for name, param in params.items())

    dense = dp.functional(net).replace(params=params)
    actual = torch.autograd.grad(model(x).square().sum(), [*params.values(), change.left])
    assert_close(actual, derivatives_by(dense, x, params, change))


def derivatives_by(dense, x, params, change):
    grads = torch.autograd.grad(dense(x).square().sum(), list(params.values()))
    return *grads, grads[0] @ change.right.mT


def test_a_read_inside_a_transform_leaves_nothing_behind():
    net, x = mlp(), randn(5, 3)
    model = dp.functional(net).add({"0.weight": low_rank(net[0].weight)})
    expected = model(x)
    torch.func.grad(lambda scale: scale * model.params["0.weight"].sum())(torch.tensor(1.0))
    assert_close(model(x), expected)
    assert_close(torch.func.vmap(model)(x), expected)


def test_every_view_of_a_stack_has_the_summed_weights():
    net = mlp()
    change = low_rank(net[0].weight, 3)
    expected = net[0].weight + change.dense()

    def models():
        return dp.functional(net).add({"0.weight": change})

    views = {
        "index": lambda: dp.stack([models()[i] for i in range(3)]),
        "ids": lambda: models()[[2, 0, 1]][[1, 2, 0]],
        "unstack": lambda: dp.stack(dp.unstack(models())),
        "take and put": lambda: dp.put(models(), [1], dp.take(models(), [1])),
        "detach": lambda: dp.detach(models()),
        "to": lambda: models().to(torch.complex128).to(torch.complex128),
        "flat": lambda: dp.functional(net).unflatten(models().flat()),
        "ravel": lambda: dp.functional(net).unflatten(dp.ravel(models())[0]),
        "pytree": lambda: torch.func.vmap(lambda model: model)(models()),
        "replace": lambda: models().replace(params={"2.bias": randn(2)}, training=False),
        "pickle": lambda: pickle.loads(pickle.dumps(dp.detach(models()))),
    }
    for name, view in views.items():
        assert_close(view().params["0.weight"], expected, check_dtype=False, msg=name)
    assert_close(models()[1].state_dict()["0.weight"], expected[1])
    assert models().replace(params={"0.weight": net[0].weight}).batch_shape == ()


def test_a_result_never_follows_a_write_to_the_weight_or_the_factors():
    net, x = mlp(), randn(5, 3)
    change = low_rank(net[0].weight)
    model = dp.functional(net).add({"0.weight": change})
    before = model(x)
    before.sum().backward()
    # This step leaves the weight's version as it is.
    torch.optim.AdamW([net[0].weight], lr=0.1, fused=True).step()
    with torch.no_grad():
        change.left.zero_()
    assert_close(model(x), before)


def test_a_result_refuses_a_write_to_a_frozen_weight_that_it_shares():
    net, x = mlp(), randn(5, 3)
    net[0].weight.requires_grad_(False)
    change = low_rank(net[0].weight)
    model = dp.functional(net).add({"0.weight": change})
    snapshot, before = copy.deepcopy(dp.detach(model.add({}))), model(x)
    with torch.no_grad():
        net[0].weight.zero_()
    for use in (lambda: model(x), lambda: model.frozen, lambda: dp.gradient(loss, model, x)):
        with pytest.raises(RuntimeError, match="adds a LowRank to the parameter '0.weight'"):
            use()
    assert_close(snapshot(x), before)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.T @ x


def by_a_hooked_layer(x, weight):
    """torch passes the layer's input through a Function of its own."""
    layer = nn.Identity()
    layer.register_full_backward_hook(lambda *_: None)
    return x @ layer(weight)


def constant(view):
    def use(x, weight):
        with torch.no_grad():
            viewed = view(weight)
        return F.linear(x, viewed).sum(1, keepdim=True) * viewed.t().sum()

    return use


def viewed_again_without_grad(x, weight):
    transposed = weight.t()
    with torch.no_grad():
        same = F.dropout(transposed, training=False)
    return x @ same


READS = {
    "function": Product.apply,
    "torch's function": by_a_hooked_layer,
    "constant transpose": constant(lambda weight: weight.T),
    "constant rows": constant(lambda weight: weight.chunk(2)[1]),
    "constant after two transposes": constant(lambda weight: weight.t().t()),
    "view that keeps its graph": viewed_again_without_grad,
}


@pytest.mark.parametrize("read", READS)
def test_a_read_that_autograd_treats_apart_has_the_gradient_of_a_formed_weight(read):
    class Layer(nn.Linear):
        def forward(self, x):
            return READS[read](super().forward(x).tanh(), self.weight)

    net, x = Layer(4, 4).double(), randn(5, 4)
    change = low_rank(net.weight)
    inputs = [net.weight, change.left, change.right]
    found = dp.functional(net).add({"weight": change})(x)
    expected = functional_call(net, summed(net, [{"weight": change}], None), x)
    assert_close(derivatives(found, inputs), derivatives(expected, inputs))


def test_a_change_takes_the_parameters_dtype():
    net = nn.Linear(3, 2).bfloat16()
    changes = {"weight": low_rank(net.weight), "bias": randn(2)}
    assert dp.functional(net).add(changes)(torch.ones(3).bfloat16()).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"0.wieght": torch.ones(4, 3)}, ValueError, "Did you mean '0.weight'"),
        ({"0.weight": torch.ones(3)}, ValueError, r"needs \(4, 3\) or \(members, 4, 3\)"),
        ({"0.weight": 1.0}, TypeError, "tensors and LowRanks"),
        ([torch.ones(4, 3)], TypeError, "map names"),
        ({"0.bias": dp.LowRank(torch.ones(4, 1), torch.ones(1, 1))}, ValueError, "no matrix"),
        ({"0.weight": dp.LowRank(torch.ones(4, 2), torch.ones(3, 2))}, ValueError, "right factor"),
        ({"0.weight": dp.LowRank(torch.ones(4), torch.ones(3))}, ValueError, "left factor"),
        ({"0.weight": dp.LowRank(1, 2)}, TypeError, "must be tensors"),
        ({"0.bias": torch.ones(5, 4), "2.bias": torch.ones(6, 2)}, ValueError, r"or \(5, 2\)"),
        ({"0.bias": torch.ones(4, device="meta")}, ValueError, "on meta"),
        ({"0.bias": torch.ones(4, dtype=torch.complex64)}, ValueError, "complex64"),
    ],
)
def test_add_names_what_is_wrong(changes, error, message):
    with pytest.raises(error, match=message):
        dp.functional(mlp()).add(changes)


def edited_stack(name, *, frozen):
    """Three members that differ by a `LowRank`, and the same as modules."""
    net = mlp()
    net.get_parameter(name).requires_grad_(not frozen)
    change = low_rank(net.get_parameter(name), 3)
    nets = [copy.deepcopy(net) for _ in range(3)]
    for member, product in zip(nets, change.dense().detach(), strict=True):
        member.state_dict()[name].add_(product)
    return lambda: dp.functional(net).add({name: change}), nets


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"vmap": False}, {"chunk_size": 2}, pytest.param({"compile": True}, marks=pytest.mark.slow)],
)
def test_every_verb_takes_a_stack_with_factors(frozen, options):
    models, nets = edited_stack("0.weight", frozen=frozen)
    data = randn(3, 5, 3).detach(), randn(3, 5, 2).detach()
    pairs = list(zip(nets, dp.unstack(data), strict=True))
    sgd, optimizer = dp.updaters.SGD(0.1), lambda params: torch.optim.SGD(params, 0.1)

    losses, grads = plain_client_grads(loss, nets, dp.unstack(data))
    assert_close(dp.evaluate(loss, models(), data, **options), losses)
    assert_close(dp.client_grads(loss, models(), data, **options).grads, grads)
    only = dp.client_grads(loss, models(), data, only="2.*", **options).grads
    assert_close(only, {name: grads[name] for name in ("2.weight", "2.bias")})
    norms = torch.stack([flat([grad[i] for grad in grads.values()]).norm() for i in range(3)])
    assert_close(dp.client_stats(loss, models(), data, **options).norms, norms)

    scores = torch.cat([plain_maml_losses(loss, net, optimizer, [b], [b], 2) for net, b in pairs])
    assert_close(dp.maml(loss, models(), sgd, data, data, steps=2, **options).losses, scores)
    trained = [plain_training(loss, net, optimizer, [b] * 2)[0].state_dict() for net, b in pairs]
    members = dp.adapt(loss, models(), sgd, data, steps=2, **options).model
    assert_close([member.state_dict() for member in members], trained)
    mean = dp.federated_round(loss, models(), sgd, data, steps=2, **options).model.state_dict()
    assert_close(mean, {key: sum(state[key] for state in trained) / 3 for key in mean})


def test_compiled_code_follows_a_closure_to_other_factors():
    net, x = mlp().requires_grad_(False), randn(5, 3).detach()
    held = {}
    compiled = dp.compile(lambda x: held["model"](x))
    for _ in range(2):
        with torch.no_grad():
            held["model"] = dp.functional(net).add({"0.weight": low_rank(net[0].weight)})
        assert_close(compiled(x), held["model"](x))


def test_a_loop_may_add_factors_to_its_carry():
    net, x = mlp(), randn(5, 3)
    changes = low_rank(net[0].weight, 4)

    def step(model, change):
        return model.add({"0.weight": change}), None

    model, _ = dp.unroll(step, dp.functional(net), changes)
    expected = functional_call(net, {"0.weight": net[0].weight + changes.dense().sum(0)}, x)
    assert_close(derivatives(model(x), [changes.left]), derivatives(expected, [changes.left]))


def squares(net, x):
    return net(x).square().mean()


USES = {
    "call": lambda models, x: models(x).sum().backward(),
    "shared": lambda models, x: models(dp.shared(x[0])),
    "picked": lambda models, x: dp.take(dp.detach(models[1:]), range(90))(x[:90]),
    "members": lambda models, x: [member(x[0]) for member in dp.unstack(models)],
    "evaluate": lambda models, x: dp.evaluate(squares, models, x, chunk_size=60),
    "compiled": lambda models, x: dp.evaluate(squares, models, x, compile=True),
    "client_grads": lambda models, x: dp.client_grads(squares, models, x),
    "only": lambda models, x: dp.client_stats(squares, models, x, only="bias"),
    "maml": lambda models, x: dp.maml(squares, models, dp.updaters.SGD(0.1), x, x),
    "adapt": lambda models, x: dp.adapt(squares, models, dp.updaters.SGD(0.1), x),
    "shown": lambda models, x: (repr(models), models._repr_html_()),
}


@pytest.mark.cpu
@pytest.mark.parametrize("use", USES)
def test_no_member_gets_a_copy_of_the_weight(use):
    net, x = nn.Linear(256, 256), torch.randn(100, 2, 256)
    net.weight.requires_grad_(False)
    change = dp.LowRank(torch.randn(100, 256, 1), torch.randn(100, 1, 256))
    peak = peak_bytes(lambda: USES[use](dp.functional(net).add({"weight": change}), x))
    assert peak < 25 * net.weight.nbytes


@pytest.mark.cpu
@pytest.mark.parametrize("compile", [False, True])
def test_a_shared_input_is_not_copied_for_each_member(compile):
    net, x = nn.Linear(2000, 2), torch.randn(20, 2000)
    change = dp.LowRank(torch.randn(99, 2, 1), torch.randn(99, 1, 2000))

    @torch.no_grad()
    def run():
        models = dp.functional(net).add({"weight": change})
        return dp.evaluate(squares, models, dp.shared(x), compile=compile, chunk_size=50)

    assert peak_bytes(run) < 25 * x.nbytes
    assert_close(run(), (x @ (net.weight + change.dense()).mT + net.bias).square().mean((1, 2)))


def test_evaluate_keeps_the_graph_to_a_weight_with_constant_factors():
    net, x = mlp(), randn(3, 5, 3).detach()
    change = dp.detach(low_rank(net[0].weight, 3))
    values = dp.evaluate(squares, dp.functional(net).add({"0.weight": change}), x)
    weights = net[0].weight + change.dense()
    outputs = torch.stack([functional_call(net, {"0.weight": weights[i]}, x[i]) for i in range(3)])
    expected = outputs.square().mean((1, 2))
    assert_close(derivatives(values, [net[0].weight]), derivatives(expected, [net[0].weight]))


def test_a_result_does_not_follow_a_fused_step_on_what_its_weight_is_a_view_of():
    net, x = mlp(), randn(5, 3)
    vector = nn.Parameter(dp.functional(net).flat().detach())
    model = dp.functional(net).unflatten(vector).add({"0.weight": low_rank(net[0].weight)})
    before = model(x).detach()
    vector.grad = torch.ones_like(vector)
    vector.grad[net[0].weight.numel() :] = 0
    torch.optim.SGD([vector], lr=0.1, fused=True).step()
    assert_close(model(x), before)


@pytest.mark.parametrize(
    "edit",
    [
        lambda models: models[1],
        lambda models: models[[0, 2]][1],
        lambda models: next(iter(models)),
        lambda models: dp.unstack(models)[1],
        lambda models: dp.take(models, [0, 2]),
        lambda models: models.add({"0.weight": randn(4, 3)}),
        lambda models: models.add({"0.weight": dp.LowRank(randn(4, 1), randn(1, 3))}),
    ],
)
def test_no_grad_cuts_off_all_of_a_factored_weight(edit):
    net = mlp()
    change = low_rank(net[0].weight, 3)
    sources = [net[0].weight, change.left, change.right]
    models = dp.functional(net).add({"0.weight": change})
    with torch.no_grad():
        edited = edit(models)
    output = edited(dp.shared(randn(5, 3)))
    assert torch.autograd.grad(output.sum(), sources, allow_unused=True) == (None, None, None)


@pytest.mark.parametrize("members", [(), (3,)])
def test_a_model_with_factors_is_an_argument_of_torch_func_grad(members):
    net, x = mlp(), randn(5, 3)
    change = low_rank(net[0].weight, *members)
    model = dp.functional(net).add({"0.weight": change})
    found = torch.func.grad(lambda model: model(dp.shared(x)).square().sum())(model)

    weight = net[0].weight + change.left @ change.right
    output = net[1:](x @ weight.mT + net[0].bias)
    assert_close(found.params["0.weight"], torch.autograd.grad(output.square().sum(), weight)[0])


def test_a_weight_that_is_first_read_in_inference_mode_keeps_its_gradient():
    net, x = mlp(), randn(5, 3)
    change = low_rank(net[0].weight)

    def penalised(net):
        with torch.inference_mode():
            net[0].weight.abs().max()
        return net(x).sum() + net[0].weight.square().sum()

    found, _ = dp.functional(net).add({"0.weight": change}).run(penalised)
    weight = net[0].weight + change.left @ change.right
    expected = net[1:](x @ weight.T + net[0].bias).sum() + weight.square().sum()
    sources = [net[0].weight, change.left]
    assert_close(torch.autograd.grad(found, sources), torch.autograd.grad(expected, sources))
