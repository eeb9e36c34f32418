"""Models and records in a terminal and in a notebook."""

import ast
import contextlib
import dataclasses
import io
import math
import re
import warnings
from xml.etree import ElementTree

import optree
import pytest
import torch
import treescope
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import diffparams as dp

pytestmark = pytest.mark.cpu


def parsed(value):
    return ElementTree.fromstring(value._repr_html_())


def texts(line):
    return ["".join(span.itertext()) for span in line]


def findings(value):
    """From the label of each line above the tree to its other texts."""
    lines = [texts(line) for line in parsed(value) if "dp-line" in line.get("class", "")]
    return {label: rest for label, *rest in lines}


def rows(value):
    """From the whole name of each row of the trees, with its section's, to its columns."""
    head, *roots = parsed(value).find("div[@class='dp-trees']")
    _, *headings = texts(head)

    def walk(element, prefix):
        line, children = element if element.tag == "details" else (element, [])
        label, *columns = texts(line)
        name = f"{prefix}.{label}".replace(".[", "[").removeprefix(".")
        yield name, dict(zip(headings, columns, strict=True))
        for child in children:
            yield from walk(child, name)

    return {name: columns for root in roots for name, columns in walk(root, "")}


def loss(net, x):
    return net(x).square().mean()


def holding(value):
    return dp.ClientStats(torch.ones(1), torch.ones(1), None, {"it": value})


def norms_by_loop(net, batches, prefix=""):
    params = [param for name, param in net.named_parameters() if name.startswith(prefix)]
    grads = [torch.autograd.grad(loss(net, batch), params) for batch in batches]
    return torch.stack([torch.cat([grad.flatten() for grad in one]).norm() for one in grads])


def span(values):
    return " to ".join(dict.fromkeys([f"{values.min():.3g}", f"{values.max():.3g}"]))


def deep_net(layers):
    blocks = [nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)) for _ in range(layers)]
    return nn.Sequential(*blocks).double()


def test_a_model_shows_shapes_norms_and_which_parameters_are_leaves():
    net = nn.Sequential(nn.Linear(2, 1), nn.BatchNorm1d(1).requires_grad_(False))
    weight = torch.tensor([[3.0, -4.0]], requires_grad=True) * 1
    model = dp.functional(net).replace(params={"0.weight": weight})
    shown = rows(model)
    expected = {"shape": "[1, 2]", "norm": "5", "values": "-4 to 3", "notes": "not a leaf"}
    assert expected.items() <= shown["params.0.weight"].items()
    assert (shown["params.0.bias"]["notes"], shown["frozen.1.bias"]["notes"]) == ("leaf", "")
    assert shown["params"]["notes"] == "float32"
    assert shown["buffers.1.num_batches_tracked"]["notes"] == "int64"
    assert findings(model)["numbers"] == ["3 trainable, 2 frozen, 3 in buffers"]


@pytest.mark.parametrize("verb", [dp.client_grads, dp.client_stats])
def test_a_result_leads_with_quantiles_a_histogram_and_the_largest_clients(verb):
    net, x = deep_net(1), torch.randn(40, 4, 3, dtype=torch.float64)
    norms = norms_by_loop(net, x)
    result = verb(loss, net, x)
    found = findings(result)
    points = norms.quantile(torch.linspace(0, 1, 5, dtype=torch.float64))
    assert found["gradient norm"] == [f"{point:.3g}" for point in points]
    largest = ", ".join(f"client {i} ({norms[i]:.3g})" for i in norms.topk(3).indices.tolist())
    assert found["largest"] == [largest]
    assert "not finite" not in found

    counts = [int(re.search(r": (\d+)", bar.get("title"))[1]) for bar in parsed(result).iter("i")]
    assert counts == norms.log().histc(len(counts)).tolist()
    assert largest in str(result)
    assert "█" in str(result)


def test_a_result_prints_to_a_stream_that_has_only_ascii():
    found = dp.client_grads(loss, nn.Linear(3, 2), torch.randn(40, 4, 3))
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as stream:
        print(found, flush=True)
    assert b"#" in stream.buffer.getvalue()


def test_every_tensor_and_module_has_its_row_with_its_norms():
    net, x = deep_net(20), torch.randn(3, 4, 3, dtype=torch.float64)
    found = dp.client_grads(loss, net, x)
    shown = rows(found)
    assert {f"grads.{name}" for name in found.grads} < set(shown)
    norms = norms_by_loop(net, x, "19.")
    assert shown["grads.19"]["norm"] == span(norms)
    assert shown["grads.19"]["share"] == f"{(norms / norms_by_loop(net, x)).square().mean():.0%}"
    assert str(found).count("weight") == 40
    assert len(parsed(found).findall(".//details[@open]")) == 1


def test_only_the_clients_that_are_not_finite_are_blamed():
    x = torch.randn(8, 4, 3)
    x[3] = math.nan
    x[5] = 0
    found = dp.client_grads(loss, nn.Linear(3, 2, bias=False), x)
    assert findings(found)["not finite"] == ["client 3"]
    assert findings(found)["zero"] == ["client 5"]
    assert rows(found)["grads.weight"]["notes"] == "not finite: client 3"
    assert "nan" not in str(found)


def test_the_share_of_clipped_clients():
    net, x = deep_net(1), torch.randn(8, 4, 3, dtype=torch.float64)
    bound = norms_by_loop(net, x).sort().values[5:7].mean().item()
    assert findings(dp.client_stats(loss, net, x, clip=bound))["clipped"] == [
        f"2 of 8 (25%), to {bound:.3g}"
    ]
    result = dp.federated_round(loss, net, dp.updaters.SGD(0.5), x, clip=bound / 2)
    assert findings(result)["clipped"][0].startswith("2 of 8")

    bound = norms_by_loop(net, x, "0.0.bias").sort().values[:2].mean().item()
    bounds = {"0.0.bias": bound, "*": 1e9}
    stats = dp.client_stats(loss, net, x, clip=bounds, per_parameter=True)
    assert findings(stats)["clipped"][0].startswith("7 of 8")
    assert (
        "per_parameter=True" in findings(dp.client_stats(loss, net, x, clip=bounds))["clipped"][0]
    )


def test_a_run_shows_its_curve_and_the_step_at_which_it_diverged():
    losses = torch.tensor([4.0, 2.0, 90.0, math.inf])
    model = dp.functional(nn.Linear(1, 1))
    found = findings(dp.Adapted(model, None, losses))
    assert found["loss"][0].split() == ["4", "inf"]
    assert found["diverged"] == ["the loss is not finite at step 3"]

    members = dp.Adapted(model, None, torch.stack([losses, torch.ones(4), torch.ones(4) / 2]))
    assert findings(members)["lowest"] == ["member 2 (0.5), member 1 (1)"]
    assert findings(members)["not finite"] == ["member 0"]


def test_10000_clients_make_no_longer_cell():
    found = dp.client_grads(loss, nn.Linear(3, 2), torch.randn(10_000, 4, 3))
    assert len(found._repr_html_()) < 10_000
    expected = "ClientGrads(grads=<2 tensors>, losses=float32[10000], buffers={}, aux=None, taps={}"
    assert repr(found).startswith(expected)


def test_a_stack_tells_its_own_tensors_from_shared_ones():
    nets = [nn.Linear(2, 2) for _ in range(3)]
    for net in nets:
        net.bias = nets[0].bias.requires_grad_(False)
    shown = rows(dp.stack(nets))
    assert shown["params.weight"]["norm"] == span(torch.stack([net.weight.norm() for net in nets]))
    assert shown["frozen.bias"]["norm"] == f"{nets[0].bias.norm():.3g}"


@pytest.mark.parametrize("rank", [1, 9])
@pytest.mark.parametrize("scale", [1.0, 1e15])
def test_a_low_rank_gradient_has_the_norms_of_the_dense_one(rank, scale):
    factors = dp.LowRank(scale * torch.randn(5, 7, rank), scale * torch.randn(5, rank, 6))
    found = dp.ClientGrads({"weight": factors}, torch.ones(5), {}, None, {})
    row = rows(found)["grads.weight"]
    dense = factors.left.double() @ factors.right.double()
    assert (row["shape"], row["norm"]) == ("[5, 7, 6]", span(dense.flatten(1).norm(dim=1)))
    assert f"rank {rank}" in str(found)


def test_every_record_has_a_cell_and_a_short_line():
    net, x, adam = nn.Sequential(nn.Linear(3, 2)), torch.randn(50, 4, 3), dp.updaters.Adam()
    gradient = dp.gradient(loss, net, x, taps=["0"])
    tasks = dp.maml(loss, net, adam, x, x, steps=2)
    grads = dp.client_grads(loss, net, x)
    stats = dp.client_stats(loss, net, x, gram=True, clip=1.0)
    result = dp.federated_round(loss, net, adam, x, keep_clients=True)
    expected = [
        (gradient, "taps.0[0].grad"),
        (gradient.taps["0"][0], "value"),
        (gradient.model, "params.0.bias"),
        (stats, "gram"),
        (dp.adapt(loss, net, adam, x), "state.0.bias.exp_avg"),
        (dp.adapt(loss, net, adam, x, steps=0), "model.params"),
        (tasks, "adapted.model.params"),
        (tasks.adapted, "model.params"),
        (result, "clients.params"),
        (dp.per_step(x), "batches"),
    ]
    for whole in (grads, stats, tasks, tasks.adapted, result):
        expected += [(whole[index], "losses") for index in (0, [0], [])]
    for record, name in expected:
        assert name in rows(record)
        assert name.split(".")[0] in str(record)
        assert len(repr(record)) < 350
    assert f"loss={gradient.loss.item():.3g}," in repr(gradient)


@torch.no_grad()
def test_models_and_results_open_in_treescope():
    net = nn.Sequential(nn.Linear(3, 2))
    for value in (dp.functional(net), dp.gradient(loss, net, torch.ones(3))):
        text = treescope.render_to_text(value)
        assert text.startswith(type(value).__name__)
        assert "params={'0.weight'" in re.sub(r"\s", "", text)


@pytest.mark.parametrize(
    ("tensor", "norm", "values"),
    [
        (torch.tensor([1.0, math.nan]), "", "1"),
        (torch.tensor([1.0, 2.0, math.inf]), "", "1 to 2"),
        (torch.tensor([3e30, 4e30]), "5e+30", "3e+30 to 4e+30"),
        (torch.tensor([3e-30, 4e-30]), "5e-30", "3e-30 to 4e-30"),
        (torch.full((4,), 6e4, dtype=torch.float16), "1.2e+05", "6e+04"),
        (torch.zeros(2), "0", "0"),
        (torch.tensor([3j, 4]), "5", ""),
        (torch.tensor([-2, 12345]), "", "-2 to 12345"),
        (torch.tensor([True, False]), "", "False to True"),
        (torch.ones(0, 3), "0", ""),
        (torch.ones(2, device="meta"), "", ""),
        (torch.eye(2).to_sparse(), "", ""),
    ],
)
def test_unusual_tensors(tensor, norm, values):
    row = rows(holding(tensor))["sum.it"]
    assert (row.get("norm", ""), row["values"]) == (norm, values)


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
            assert len(record._repr_html_()) < 10_000
            assert len(repr(record)) < 250

    def mapped(fn, value):
        return optree.tree_map(fn, value, namespace="diffparams")

    assert rows(mapped(torch.numel, dp.functional(nn.Linear(3, 2))))["params.weight"] == {
        "shape": "",
        "values": "6",
    }
    net, x, sgd = nn.Linear(3, 2), torch.randn(2, 4, 3), dp.updaters.SGD(0.1)
    results = [dp.client_stats(loss, net, x, clip=1.0), dp.client_grads(loss, net, x)]
    results += [dp.maml(loss, net, sgd, x, x), dp.federated_round(loss, net, sgd, x, clip=1.0)]
    for result in results:
        for changed in (mapped(torch.numel, result), dp.stack([result] * 3), result.to("meta")):
            assert "losses" in rows(changed)


@pytest.mark.parametrize("how", ["grad", "vmap", "compile"])
def test_under_a_transform_it_shows_what_can_be_read(how, capsys):
    def show(weight):
        model = dp.functional(net).replace(params={"weight": weight})
        row = rows(model)["frozen.weight"]
        print([row["shape"], row.get("norm", "")])  # What a trace appends to a list is taken out.
        assert "grads" in str(dp.gradient(loss, model, torch.ones(2)))
        assert "grads" in str(dp.client_grads(loss, model, torch.ones(3, 2)))
        return weight.sum()

    net, weight = nn.Linear(2, 1).requires_grad_(False), torch.tensor([[3.0, 4.0]])
    net.bias.requires_grad_()
    with torch.no_grad():
        if how == "vmap":
            torch.vmap(show)(weight[None])
        else:
            (torch.func.grad if how == "grad" else dp.compile)(show)(weight)
    seen = [ast.literal_eval(line) for line in capsys.readouterr().out.splitlines()]
    assert seen[-1] == ["[1, 2]", "5" if how == "grad" else ""]
    if how == "compile":  # The function runs on its real arguments before it is traced.
        assert seen[0] == ["[1, 2]", "5"]


@given(st.text(st.sampled_from("<>&\"'$/b ;"), min_size=1))
def test_names_stay_text(name):
    name = "<script>" + name[:40]
    net = type(name, (nn.Module,), {})()
    net.register_parameter(name, nn.Parameter(torch.tensor([math.nan])))
    zero = dp.ClientGrads({name: torch.zeros(2, 1)}, torch.ones(2), {}, None, {})
    for value in (dp.functional(net), holding({name: name}), zero):
        cell = parsed(value)
        tags = {element.tag for element in cell.iter()}
        assert tags <= {"div", "style", "span", "details", "summary", "i"}
        assert {key for element in cell.iter() for key in element.attrib} <= {
            *("class", "style", "title", "open")
        }
        assert any(row.endswith(name) for row in rows(value))


@pytest.mark.parametrize("members", [(), (5,)])
@pytest.mark.parametrize("scale", [1.0, 1e12])
def test_weights_that_are_kept_as_factors_show_their_norms_and_stay_factors(
    members, scale, monkeypatch
):
    net = nn.Sequential(nn.Conv1d(2, 7, 3))
    factors = dp.LowRank(scale * torch.randn(*members, 7, 2), scale * torch.randn(*members, 2, 6))
    dense = net[0].weight.flatten(1).double() + factors.left.double() @ factors.right.double()
    model = dp.functional(net).add({"0.weight": factors})
    monkeypatch.setattr(dp.LowRank, "dense", None)
    row = rows(model)["params.0.weight"]
    assert row["norm"] == span(torch.linalg.matrix_norm(dense))
    assert row["shape"] == str([*members, 7, 2, 3])
    assert "base + rank 2" in str(model)
    assert "left=" in treescope.render_to_text(model)


@pytest.mark.accelerator
def test_weights_after_factored_steps_show_the_norms_that_they_have_when_formed():
    net = nn.Sequential(nn.Embedding(300, 128), nn.Linear(128, 256))
    ids = torch.randint(300, (32, 3))
    tasks = dp.maml(loss, net, dp.updaters.SGD(20.0, weight_decay=0.02), ids, ids, steps=2)
    shown = rows(tasks)
    for name in ("0.weight", "1.weight"):
        row = shown[f"adapted.model.params.{name}"]
        assert "base + rank" in row["notes"]
        assert row["norm"] == span(torch.linalg.matrix_norm(tasks.adapted.model.params[name]))


def test_a_repr_counts_the_entries_of_a_state_without_tensors():
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    adapted = dp.adapt(loss, net, dp.updaters.SGD(0.1), torch.randn(2, 3))
    assert "state=<4 entries>" in repr(adapted)
