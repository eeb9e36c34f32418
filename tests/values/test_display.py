"""Models and records in a terminal and in a notebook."""

import ast
import dataclasses
import math
import warnings
from xml.etree import ElementTree

import optree
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import diffparams as dp

pytestmark = pytest.mark.cpu


def parsed(value):
    return ElementTree.fromstring(value._repr_html_().replace("&emsp;", ""))


def rows(value):
    """From each row's name to its other cells."""
    cells = [["".join(cell.itertext()) for cell in row] for row in parsed(value)]
    return {name: rest for name, *rest in cells}


def loss(net, x):
    return net(x).square().mean()


def holding(value):
    return dp.ClientStats(torch.ones(1), torch.ones(1), None, {"it": value})


def test_a_model_shows_shapes_norms_and_which_parameters_are_leaves():
    net = nn.Sequential(nn.Linear(2, 1), nn.BatchNorm1d(1).requires_grad_(False))
    weight = torch.tensor([[3.0, -4.0]], requires_grad=True) * 1
    shown = rows(dp.functional(net).replace(params={"0.weight": weight}))
    assert shown["0.weight"] == ["[1, 2]", "float32", "5", "-4 to 3", "not a leaf"]
    assert (shown["0.bias"][-1], shown["1.bias"][-1]) == ("leaf", "no grad")
    assert shown["params"] == ["2 tensors, 3 numbers"]
    assert shown["1.num_batches_tracked"] == ["[]", "int64", "", "0", "no grad"]


def test_10000_clients_show_as_a_range_of_norms():
    found = dp.client_grads(loss, nn.Linear(3, 2), torch.randn(10_000, 4, 3))
    norms = found.grads["weight"].flatten(1).norm(dim=1)
    assert rows(found)["weight"][2] == f"each {norms.min():.3g} to {norms.max():.3g}"
    assert len(found._repr_html_()) < 3000
    expected = "ClientGrads(grads=<2 tensors>, losses=float32[10000], buffers={}, aux=None, taps={}"
    assert repr(found).startswith(expected)


def test_a_stack_tells_its_own_tensors_from_shared_ones():
    nets = [nn.Linear(2, 2) for _ in range(3)]
    for net in nets:
        net.bias = nets[0].bias.requires_grad_(False)
    shown = rows(dp.stack(nets))
    assert shown["weight"][2].startswith("each ")
    assert shown["bias"][2] == f"{nets[0].bias.norm():.3g}"


def test_hundreds_of_parameters_show_their_first_and_last():
    shown = rows(dp.functional(nn.Sequential(*[nn.Linear(1, 1) for _ in range(300)])))
    assert len(shown) == 12
    assert {"0.weight", "299.bias"} <= set(shown)
    assert shown["…"] == ["592 more"]


def test_a_huge_tensor_is_read_in_part_and_says_so():
    found = dp.client_grads(loss, nn.Linear(3, 2), torch.randn(10, 4, 3))
    found = dataclasses.replace(found, grads={"weight": torch.ones(1).expand(10, 2**24 + 1)})
    assert rows(found)["weight"][2].endswith("(first 3)")
    assert rows(holding(torch.ones(1).expand(2**26 + 1)))["it"][2] == "too large"


def test_every_record_has_a_table_and_a_short_line():
    net, x, adam = nn.Sequential(nn.Linear(3, 2)), torch.randn(50, 4, 3), dp.updaters.Adam()
    gradient = dp.gradient(loss, net, x, taps=["0"])
    expected = {
        gradient: "0[0].grad",
        gradient.taps["0"][0]: "value",
        dp.client_stats(loss, net, x, gram=True): "gram",
        dp.adapt(loss, net, adam, x): "0.bias.exp_avg",
        dp.maml(loss, net, adam, x, x): "adapted.model.params",
        dp.federated_round(loss, net, adam, x, keep_clients=True): "clients.params",
        dp.per_step(x): "batches",
    }
    for record, name in expected.items():
        assert name in rows(record)
        assert len(repr(record)) < 300
    assert f"loss={gradient.loss.item():.3g}," in repr(gradient)


@pytest.mark.parametrize(
    ("tensor", "norm", "values"),
    [
        (torch.tensor([1.0, math.nan]), "has NaN", "has NaN"),
        (torch.tensor([1.0, math.inf]), "inf", "1 to inf"),
        (torch.tensor([3e30, 4e30]), "5e+30", "3e+30 to 4e+30"),
        (torch.tensor([3e-30, 4e-30]), "5e-30", "3e-30 to 4e-30"),
        (torch.full((4,), 6e4, dtype=torch.float16), "1.2e+05", "6e+04"),
        (torch.zeros(2), "0", "0"),
        (torch.tensor([3j, 4]), "5", ""),
        (torch.tensor([-2, 12345]), "", "-2 to 12345"),
        (torch.tensor([True, False]), "", "False to True"),
        (torch.ones(0, 3), "", ""),
        (torch.ones(2, device="meta"), "", ""),
        (torch.eye(2).to_sparse(), "", ""),
    ],
)
def test_unusual_tensors(tensor, norm, values):
    assert rows(holding(tensor))["it"][2:4] == [norm, values]


def test_anything_else_in_a_record_shows_without_raising():
    class Broken:
        def __repr__(self):
            raise KeyError

    cycle = []
    cycle += [cycle, cycle]
    with warnings.catch_warnings(action="ignore"):
        nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])
    small = torch.ones(2).to(torch.float8_e4m3fn)
    for value in (Broken(), cycle, nested, small, "x" * 10**5, nn.UninitializedParameter()):
        for record in (holding(value), dataclasses.replace(holding(1), gram=value)):
            assert len(record._repr_html_()) < 3000
            assert len(repr(record)) < 250
    shapes = optree.tree_map(torch.numel, dp.functional(nn.Linear(3, 2)), namespace="diffparams")
    assert rows(shapes)["weight"] == ["6"]


@pytest.mark.parametrize("how", ["grad", "vmap", "compile"])
def test_under_a_transform_it_shows_what_can_be_read(how, capsys):
    def show(weight):
        model = dp.functional(net).replace(params={"weight": weight})
        print(rows(model)["weight"][:3])  # What a trace appends to a list is taken out again.
        assert "Gradient(" in repr(dp.gradient(loss, model, torch.ones(2)))
        return weight.sum()

    net, weight = nn.Linear(2, 1).requires_grad_(False), torch.tensor([[3.0, 4.0]])
    net.bias.requires_grad_()
    with torch.no_grad():
        if how == "vmap":
            torch.vmap(show)(weight[None])
        else:
            (torch.func.grad if how == "grad" else dp.compile)(show)(weight)
    seen = [ast.literal_eval(line) for line in capsys.readouterr().out.splitlines()]
    assert seen[-1] == ["[1, 2]", "float32", "5" if how == "grad" else ""]
    if how == "compile":  # The function runs on its real arguments before it is traced.
        assert seen[0] == ["[1, 2]", "float32", "5"]


@given(st.text(st.sampled_from("<>&\"'$/b ;"), min_size=1))
def test_names_stay_text(name):
    name = "<script>" + name[:40]
    net = type(name, (nn.Module,), {})()
    net.register_parameter(name, nn.Parameter(torch.ones(1)))
    for value in (dp.functional(net), holding({name: name})):
        table = parsed(value)
        assert {element.tag for element in table.iter()} <= {"table", "tr", "th", "td", "b", "code"}
        assert any(code.text.endswith(name) for code in table.iter("code"))
