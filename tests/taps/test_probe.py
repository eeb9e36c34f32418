import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from tests import oracles
from tests.taps.test_taps import RUNS, VIEWS, Factored, Stored, Twice, by_hand, mlp


def squares(net, x):
    return net(x).square().sum()


@pytest.mark.parametrize("name", ["0", "0.weight"])
@pytest.mark.parametrize("shape", [(5, 3), (2, 5, 3)])
def test_gradient_returns_the_records(name, shape):
    net, x = mlp(inplace=True), torch.randn(shape)
    found = dp.gradient(squares, net, x, taps=[name])
    (call,) = found.taps[name]
    assert_close((call.inputs[0], call.value, call.grad), (x, *by_hand(net, x)))
    assert_close(found.grads, oracles.plain_gradient(squares, net, x)[1])
    assert dp.gradient(squares, net, x).taps == {}


@pytest.mark.parametrize("view", VIEWS)
def test_views_that_are_later_written_are_right_under_vmap(view):
    def records(net, xs):
        one = lambda x: dp.gradient(lambda n, x: n(x).sum(), net, x, taps=["kept", "marked"])  # noqa: E731
        return torch.func.vmap(lambda x: [(c.value, c.grad) for (c,) in one(x).taps.values()])(xs)

    net, xs = Stored(view), torch.randn(2, 5, 3)
    values = torch.stack([view(net.fc(x)) for x in xs])
    expected = values, values.sigmoid() * (1 - values.sigmoid())
    assert_close(records(net, xs), [expected] * 2)


@pytest.mark.parametrize("run", ["plain", "checkpoint"])
@pytest.mark.parametrize("recording", [False, True])
def test_a_module_called_twice_gives_two_records(run, recording):
    net, x = Twice(RUNS[run]), torch.randn(5, 3)
    with torch.set_grad_enabled(recording):
        found = dp.gradient(squares, net, x, taps=["fc", "h"])
    expected = oracles.plain_gradient(squares, net, x)[1]["fc.weight"]
    assert_close(sum(call.grad.T @ call.inputs[0] for call in found.taps["fc"]), expected)
    assert_close([call.grad for call in found.taps["h"]], [call.grad for call in found.taps["fc"]])
    assert len(found.taps["h"]) == 2


def test_an_attribute_is_recorded_after_the_module_has_already_run():
    net, x = Factored(), 0.1 * torch.randn(4, 21)
    net(x)
    (call,) = dp.gradient(lambda net, x: net(x).sum(), net, x, taps=["intermediate"]).taps[
        "intermediate"
    ]
    assert_close(call.grad, 1 - net.intermediate.tanh() ** 2)


def test_a_marked_input_gets_its_gradient_and_an_unused_mark_zeros():
    def loss(net, x):
        dp.tap(net(x), "unused")
        return net(dp.tap(x, "x")).sum()

    net = nn.Linear(3, 1)
    found = dp.gradient(loss, net, torch.ones(3), taps=["x", "unused"])
    assert_close(found.taps["x"][0].grad, net.weight[0])
    assert found.taps["unused"][0].grad == 0


def test_a_parameter_is_followed_into_the_loss_itself():
    net, x = nn.Linear(3, 2), torch.randn(4, 3)
    found = dp.gradient(lambda net, x: (x @ net.weight.T).sin().sum(), net, x, taps=["weight"])
    assert_close(found.taps["weight"][0].grad, F.linear(x, net.weight).cos())


def test_the_records_are_differentiable():
    net, x = mlp().double(), torch.randn(5, 3).double()
    value = dp.gradient(squares, net, x, taps=["0"]).taps["0"][0].grad.square().sum()
    oracles.assert_gradient(value, lambda: by_hand(net, x)[1].square().sum(), net.parameters())


def test_marks_in_a_gradient_inside_the_loss_stay_its_own():
    def outer(net, x):
        return dp.gradient(squares, net, x).grads["fc.bias"].sum() + squares(net, x)

    assert len(dp.gradient(outer, Twice(), torch.ones(3), taps=["h"]).taps["h"]) == 2


def test_a_mark_under_a_transform_inside_the_loss_is_refused():
    with pytest.raises(RuntimeError, match="transform inside the loss"):
        dp.gradient(
            lambda net, x: torch.func.vmap(net)(x).sum(), Twice(), torch.ones(2, 3), taps=["h"]
        )


@pytest.mark.parametrize(("name", "match"), [("fc.wieght", "'fc.weight'"), ("hh", "'h'")])
def test_an_unknown_name_raises_with_its_near_matches(name, match):
    with pytest.raises(ValueError, match=f"Did you mean {match}"):
        dp.gradient(squares, Twice(), torch.ones(3), taps=[name])


@pytest.mark.parametrize(
    "options", [{}, {"chunk_size": 1}, {"chunk_size": 2}, {"compile": True}, {"create_graph": True}]
)
def test_client_grads_returns_each_clients_records(options):
    net, xs = mlp(inplace=True), torch.randn(3, 5, 3)
    found = dp.client_grads(squares, net, xs, taps=["0", "0.weight"], **options)
    values, grads = map(torch.stack, zip(*(by_hand(net, x) for x in xs), strict=True))
    for (call,) in found.taps.values():
        assert_close((call.inputs[0], call.value, call.grad), (xs, values, grads))
        assert call.grad.requires_grad == ("create_graph" in options)
    assert_close(found.grads, oracles.plain_client_grads(squares, net, xs)[1])
    assert found.aux is None


def test_stacked_models_aux_and_listed_clients_share_one_vectorised_pass():
    runs = []

    def loss(net, x):
        runs.append(None)
        return dp.tap(net(x), "out").square().sum(), x.sum()

    nets, xs = [mlp() for _ in range(3)], torch.randn(3, 5, 3)
    found = dp.client_grads(loss, dp.stack(nets), dp.clients(list(xs)), has_aux=True, taps=["out"])
    assert_close(
        found.taps["out"][0].grad,
        2 * torch.stack([net(x) for net, x in zip(nets, xs, strict=True)]),
    )
    assert_close(found.aux, xs.sum((1, 2)))
    assert len(runs) == 1


def test_records_survive_the_fallback_loop():
    def loss(net, x):
        return squares(net, x if x.sum() > -1e9 else -x)

    net, xs = mlp(), torch.randn(2, 5, 3)
    with pytest.warns(UserWarning, match="in a loop"):
        (call,) = dp.client_grads(loss, net, xs, taps=["0"]).taps["0"]
    assert_close(call.grad, torch.stack([by_hand(net, x)[1] for x in xs]))


def test_records_of_unequal_clients_are_refused_by_name():
    with pytest.raises(ValueError, match="cannot be stacked.*taps"):
        dp.client_grads(
            squares, mlp(), dp.clients([torch.ones(2, 3), torch.ones(4, 3)]), taps=["0"]
        )
