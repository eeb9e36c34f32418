"""A tensor or a pytree as the model of `adapt` and `maml`."""

import collections
import dataclasses

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from tests.oracles import assert_gradient

Pair = collections.namedtuple("Pair", ["weight", "bias"])


@dataclasses.dataclass
class Line:
    weight: torch.Tensor
    bias: torch.Tensor
    power: int = 2


FORMS = {
    "dict": (lambda w, b: {"training": w, "a.b": b}, lambda t: (t["training"], t["a.b"])),
    "list": (lambda w, b: [w, b], tuple),
    "nested": (lambda w, b: ({"w": [w], "no": None}, b, "x"), lambda t: (t[0]["w"][0], t[1])),
    "named tuple": (Pair, lambda t: (t.weight, t.bias)),
    "dataclass": (Line, lambda t: (t.weight, t.bias)),
    "tensor": (lambda w, b: torch.cat([w, b]), lambda t: (t[:3], t[3:])),
}
OPTIONS = [{}, {"compile": True}, {"method": dp.methods.Checkpoint()}]
SGD = dp.updaters.SGD(0.2, momentum=0.5)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def error(weight, bias, x):
    return ((x @ weight + bias).tanh() - x[:, 0]).square().mean()


def plain(weight, bias, x, steps=2):
    params = [tensor.detach().clone().requires_grad_() for tensor in (weight, bias)]
    optimizer = torch.optim.SGD(params, 0.2, momentum=0.5)
    for _ in range(steps):
        optimizer.zero_grad()
        error(*params, x).backward()
        optimizer.step()
    return tuple(param.detach() for param in params)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_the_loss_and_the_result_have_the_structure_of_the_model(form, options):
    pack, unpack = FORMS[form]
    weight, bias, x = randn(3).requires_grad_(), randn(1), randn(5, 3)
    tree = pack(weight, bias)

    def loss(given, x):
        assert isinstance(given, type(tree))
        return error(*unpack(given), x)

    trained = dp.adapt(loss, tree, SGD, x, steps=2, **options).model
    assert type(trained) is type(tree)
    assert_close(unpack(trained), plain(weight, bias, x))
    assert_gradient(loss(trained, -x), lambda: error(*plain(weight, bias, x), -x), [weight])


@pytest.mark.parametrize("options", [*OPTIONS, {"vmap": False}], ids=str)
@pytest.mark.parametrize("steps", [1, 2])
def test_maml_adapts_a_tensor_and_reaches_the_network_in_args(options, steps):
    net = nn.Linear(2, 3).double()
    # As many entries as there are tasks, which must not make it a stack.
    latent, support, query = randn(2).requires_grad_(), randn(2, 5, 3), randn(2, 5, 3)

    def loss(latent, x, net):
        return error(net(latent), 0, x)

    def query_loss(latent, x, net):
        return 2 * loss(latent, x, net)

    def adapted(x):
        moving = latent.detach().clone().requires_grad_()
        optimizer = torch.optim.SGD([moving], 0.2, momentum=0.5)
        for _ in range(steps):
            (moving.grad,) = torch.autograd.grad(loss(moving, x, net), moving)
            optimizer.step()
        return moving.detach()

    def oracle():
        return sum(query_loss(adapted(s), q, net) for s, q in zip(support, query, strict=True))

    options = {"args": (net,), "steps": steps, "query_loss": query_loss, **options}
    tasks = dp.maml(loss, latent, SGD, support, query, **options)
    assert_close(tasks.adapted.model, torch.stack([adapted(x) for x in support]))
    assert_gradient(tasks.losses.sum(), oracle, [latent, *net.parameters()])
    assert dp.explain(dp.maml, loss, latent, SGD, support, query, **options).chunk_size


def test_key_paths_name_the_tensors_and_integers_stay():
    zeros = torch.zeros(2)
    tree = {"layers": [{"w": zeros}, {"w": zeros}], "scale": torch.ones(()), "ids": torch.arange(2)}

    def loss(tree, x):
        first, second = (layer["w"][tree["ids"]] for layer in tree["layers"])
        return tree["scale"] * (first + second + x).sum()

    sgd = dp.updaters.SGD({"layers.0.w": 1.0, "*": 2.0})
    tasks = dp.maml(loss, tree, sgd, torch.ones(3, 2), torch.ones(3, 2), only="layers.*")
    trained = tasks.adapted.model
    assert list(tasks.adapted.state) == ["layers.0.w", "layers.1.w"]
    assert [layer["w"][0].tolist() for layer in trained["layers"]] == [[-1, -1], [-2, -2]]
    assert trained["scale"].tolist() == [1, 1, 1]
    assert trained["ids"].tolist() == [[0, 1]] * 3


@pytest.mark.parametrize("compile", [False, True])
def test_each_call_sees_its_own_constants_and_its_own_loss(compile):
    def loss(line, _):
        return (line.weight**line.power).sum()

    def run(loss, power):
        line = Line(torch.ones(1), torch.ones(1), power)
        return dp.adapt(loss, line, dp.updaters.SGD(1.0), None, compile=compile).model

    assert [run(loss, power).weight.item() for power in (2, 3, 2)] == [-1, -2, -1]
    assert run(lambda line, _: line.weight.sum(), 2).weight.item() == 0


def test_a_stack_of_updaters_gives_each_member_the_tensor():
    sgds = dp.stack([dp.updaters.SGD(rate) for rate in (0.25, 0.5)])
    adapted = dp.adapt(lambda w, x: (w * x).sum(), torch.zeros(3), sgds, dp.shared(torch.ones(3)))
    assert adapted.model.tolist() == [[-0.25] * 3, [-0.5] * 3]


def test_the_params_of_a_stack_are_one_model():
    params = dp.stack([nn.Linear(2, 2) for _ in range(3)]).params

    def run(tree):
        return dp.adapt(lambda tree, _: tree["weight"].sin().sum(), tree, mlp, None, steps=2).model

    mlp = dp.updaters.MLP()
    assert_close(run(params), run(dp.detach(params)))


def test_a_tensor_trains_under_vmap_and_grad_and_is_not_shared_with_the_result():
    weights, x = randn(4, 3), randn(5, 3)

    def final_error(weight):
        trained = dp.adapt(lambda w, x: error(w, 0, x), weight, SGD, x, steps=2).model
        return error(trained, 0, x)

    leaf = weights[1].clone().requires_grad_()
    (expected,) = torch.autograd.grad(final_error(leaf), leaf)
    assert_close(torch.func.vmap(torch.func.grad(final_error))(weights)[1], expected)
    untrained = dp.adapt(lambda w, x: w.sum(), weights, SGD, x, steps=0).model
    assert untrained.data_ptr() != weights.data_ptr()


class Criterion(nn.Module):
    def __init__(self):
        super().__init__()
        self.target = nn.Parameter(torch.ones(2))

    def forward(self, tensor, _):
        return (tensor - self.target).square().sum() / 2


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_loss_that_is_a_module_gets_its_gradient(options):
    loss = Criterion()
    dp.adapt(loss, torch.zeros(2), dp.updaters.SGD(0.25), None, **options).model.sum().backward()
    assert loss.target.grad.tolist() == [0.25, 0.25]


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (lambda: [nn.Linear(1, 1)] * 2, TypeError, r"stack\(modules\)"),
        (lambda: nn.Linear(1, 1).parameters(), TypeError, "not generator"),
        (lambda: torch.arange(3), TypeError, "floating-point"),
        (lambda: {1: torch.ones(1), "1": torch.ones(1)}, ValueError, "key path '1'"),
    ],
)
def test_what_cannot_be_a_model_is_refused(model, error, message):
    with pytest.raises(error, match=message):
        dp.adapt(lambda net, _: net, model(), SGD, None)


@pytest.mark.cpu
def test_a_large_matrix_stays_factored_through_the_steps():
    weight, x = (randn(300, 300) / 20).requires_grad_(), randn(4, 2, 300)

    def loss(weight, x):
        return (x @ weight).tanh().square().mean()

    given = (loss, weight, SGD, x, -x)
    assert "factors of rank 4" in str(dp.explain(dp.maml, *given, steps=2))
    found, expected = (dp.maml(*given, steps=2, vmap=vmap) for vmap in (None, False))
    assert_close(found.adapted.model, expected.adapted.model)
    assert_close(*(torch.autograd.grad(tasks.losses.sum(), weight) for tasks in (found, expected)))
