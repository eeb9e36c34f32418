"""The pictures of clients and rollouts hold the right numbers."""

import itertools
import math
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from torch import nn
from torch.testing import assert_close

import diffparams as dp

NAME = r"_a$\wrong$<b>&"


def loss(net, x):
    return net(x).square().mean()


@pytest.fixture
def case():
    """A network, six clients, and each layer's gradients from a plain loop."""
    net, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(6, 5, 3)

    def flat(layer, batch):
        grads = torch.autograd.grad(loss(net, batch), list(layer.parameters()))
        return torch.cat([grad.flatten() for grad in grads])

    return net, x, [torch.stack([flat(layer, batch) for batch in x]) for layer in net[::2]]


def numbers(data):
    return torch.tensor(data.tolist())


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_norms_has_a_row_per_layer_and_names_the_largest_clients(case):
    net, x, layers = case
    ax = dp.plot.norms(dp.client_grads(loss, net, x, create_graph=True))
    expected = torch.stack([grads.norm(dim=1) for grads in [*layers, torch.cat(layers, 1)]])
    labels = {tick.get_position()[1]: tick.get_text() for tick in ax.get_yticklabels()}
    assert labels == {0: "0", 1: "2", 2: "all layers"}
    assert_close(numbers(ax.lines[0].get_xydata()[:, 0]), expected.flatten())
    largest = expected[-1].argmax()
    assert legend(ax)[0] == f"client {largest}"
    assert_close(numbers(ax.lines[1].get_xydata()[:, 0]), expected[:, largest])


def test_norms_of_client_stats_are_drawn_by_client(case):
    net, x, layers = case
    ax = dp.plot.norms(dp.client_stats(loss, net, x))
    assert_close(numbers(ax.lines[0].get_xydata()[:, 1]), torch.cat(layers, 1).norm(dim=1))


def test_norms_of_many_clients_and_layers_stay_small_and_keep_the_extremes():
    grads = {f"{layer}.weight": torch.rand(10_000, 1) + 1 for layer in range(100)}
    grads["0.weight"][1234] = 50
    ax = dp.plot.norms(grads)
    assert len(ax.get_yticklabels()) <= 30
    assert legend(ax)[0] == "client 1234"
    first = ax.lines[0].get_xydata()[:1000, 0]
    assert (first.min(), first.max()) == (grads["0.weight"].min().item(), 50)


def test_norms_names_what_a_log_scale_cannot_show(rendered):
    grads = {"used": torch.tensor([1, math.nan, 0]), "unused": torch.zeros(3)}
    assert {"not finite: client 1", "zero: client 2", "unused (zero)"} <= {
        *rendered(dp.plot.norms(grads))
    }
    assert "zero: client 0, 1" in rendered(dp.plot.norms({"w": torch.zeros(2)}))
    assert "not finite: client 0" in rendered(dp.plot.norms(torch.tensor([math.inf])))


@pytest.mark.parametrize("ratio", [1, 1.5, 30, 200])
def test_the_labels_of_a_short_log_axis_do_not_overlap(ratio):
    ax = dp.plot.norms({"w": torch.tensor([0.15, 0.15 * ratio])})
    ax.figure.draw_without_rendering()
    low, high = ax.get_xlim()
    labels = [t for t in ax.get_xticklabels(which="both") if low <= t.get_position()[0] <= high]
    boxes = [label.get_window_extent() for label in labels if label.get_text()]
    assert len(boxes) >= 2
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def test_gram_draws_cosines_from_any_of_its_inputs(case):
    net, x, layers = case
    flat = torch.cat(layers, 1)
    expected = torch.cosine_similarity(flat[:, None], flat, dim=-1)
    for result in (dp.client_grads(loss, net, x), dp.client_stats(loss, net, x, gram=True)):
        assert_close(numbers(dp.plot.gram(result).images[0].get_array()), expected)
    zero = dp.plot.gram(torch.tensor([[4.0, 0], [0, 0]], dtype=torch.bfloat16))
    assert zero.images[0].get_array().tolist() == [[1, 0], [0, 0]]


def test_rollout_draws_step_grads_on_a_log_scale_up_to_their_overflow():
    _, grads = dp.step_grads(lambda y, _: (y**2, y**2), torch.ones(1), length=130)
    ax = dp.plot.rollout(grads)
    assert ax.get_yscale() == "log"
    assert ax.lines[0].get_xydata()[:127, 1].tolist() == [2.0**t for t in range(1, 128)]
    assert legend(ax) == ["not finite, first at step 127"]


def test_rollout_draws_the_records_of_a_tap():
    with dp.Taps(None, ["state"]) as taps:
        last, _ = dp.unroll(lambda y, _: (3 * dp.tap(y, "state"), None), torch.ones(4), length=3)
        with pytest.raises(ValueError, match="call backward"):
            dp.plot.rollout(taps["state"])
        last.sum().backward()
    assert dp.plot.rollout(taps["state"]).lines[0].get_xydata()[:, 1].tolist() == [54, 18, 6]


def test_rollout_joins_the_smallest_of_many_tensors():
    ax = dp.plot.rollout({f"w{size}": torch.full((2,), float(size)) for size in range(1, 11)})
    assert legend(ax) == [*(f"w{size}" for size in range(10, 3, -1)), "3 others"]
    assert ax.lines[-1].get_xydata()[0, 1] == pytest.approx(math.hypot(1, 2, 3))


def test_rollout_of_zeros_alone_says_so(rendered):
    assert "zero, first at step 0" in rendered(dp.plot.rollout(torch.zeros(5)))


def test_names_stay_text(rendered):
    grads = {NAME: torch.rand(3, 2)}
    assert NAME in rendered(dp.plot.norms(grads))
    assert NAME in rendered(dp.plot.rollout(grads))
    weight = torch.ones(2, requires_grad=True)
    shown = rendered(dp.plot.graph(weight.sum(), **{NAME: {NAME: weight}}))
    assert {f"{NAME}: reached", f"✓ {NAME} [2]"} <= set(shown)


@pytest.mark.parametrize("name", ["gram", "graph", "losses", "norms", "rollout"])
def test_each_draws_on_the_given_axes_and_returns_them(name, monkeypatch):
    draw, given = getattr(dp.plot, name), torch.ones(3) if name == "norms" else torch.eye(3)
    other, ax = both = Figure().subplots(1, 2)
    assert draw(given, ax=ax) is ax
    assert (ax.has_data(), other.has_data()) == (True, False)
    with pytest.raises(TypeError, match="one matplotlib Axes, not ndarray"):
        draw(given, ax=both)
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    with pytest.raises(ModuleNotFoundError, match=r"diffparams\[plot\]"):
        draw(given)


@pytest.mark.parametrize(
    ("name", "given", "error", "message"),
    [
        ("norms", torch.ones(2, 2), ValueError, r"shape \[clients\]"),
        ("norms", {"a": torch.ones(2), "b": torch.ones(3)}, ValueError, "clients along axis 0"),
        ("norms", [1.0], TypeError, "must map names to tensors"),
        ("norms", torch.ones(2, device="meta"), ValueError, "needs values"),
        ("gram", torch.ones(2, 3), ValueError, r"not \[2, 3\]"),
        ("gram", torch.ones(()).expand(5000, 5000), ValueError, "at most 4096 clients"),
        ("gram", dp.ClientStats(torch.ones(1), torch.ones(1), None, {}), ValueError, "gram=True"),
        ("gram", {}, TypeError, "not dict"),
        ("rollout", [torch.ones(()), torch.ones(())], ValueError, "dp.stack"),
        ("rollout", [1.0], TypeError, "no tensor"),
        ("graph", 1.0, TypeError, "not float"),
    ],
)
def test_bad_input_is_refused(name, given, error, message):
    with pytest.raises(error, match=message):
        getattr(dp.plot, name)(given)


def row_labels(ax):
    return [tick.get_text() for tick in ax.get_yticklabels()]


def test_norms_names_every_layer_of_a_resnet_without_overlap():
    names = [f"layer{block}.{kind}" for block in range(21) for kind in ("conv", "norm")]
    ax = dp.plot.norms({f"{name}.weight": torch.rand(4, 2) + 1 for name in names})
    assert row_labels(ax) == [*names, "all layers"]
    ax.figure.canvas.draw()
    boxes = [label.get_window_extent() for label in ax.get_yticklabels()]
    assert not any(a.overlaps(b) for a, b in itertools.pairwise(boxes))


def test_small_axes_name_runs_of_layers_by_both_ends():
    grads = {f"{layer}.weight": torch.rand(4, 2) + 1 for layer in range(40)}
    *runs, last = row_labels(dp.plot.norms(grads, ax=Figure((4, 3)).subplots()))
    ends = [[int(name) for name in run.split("\nto ")] for run in runs]
    assert [layer for run in ends for layer in range(run[0], run[-1] + 1)] == list(range(40))
    assert last == "all layers"


@pytest.mark.parametrize(
    "pattern",
    [
        "base_model.model.transformer.h.{}.attn.c_attn.lora_{}.default.weight",
        "a" * 50 + "{}" + "b" * 50 + "{}" + "c" * 50 + ".weight",
    ],
)
def test_long_names_that_differ_in_the_middle_get_different_labels(pattern):
    grads = {pattern.format(i, side): torch.rand(4, 2) + 1 for i in range(3) for side in "AB"}
    for found in (row_labels(dp.plot.norms(grads))[:-1], legend(dp.plot.rollout(grads))):
        assert len(set(found)) == 6
        assert max(map(len, found)) < 50


def llama_names(layers=12):
    parts = [f"self_attn.{name}_proj" for name in "qkvo"] + ["post_attention_layernorm"]
    return [f"model.layers.{layer}.{part}" for layer in range(layers) for part in parts]


def test_shortened_names_keep_what_they_name():
    ax = dp.plot.norms({f"{name}.weight": torch.rand(4, 2) + 1 for name in llama_names(2)})
    assert row_labels(ax)[4:6] == ["0.post_attention_layernorm", "1.self_attn.q_proj"]


def test_a_head_beside_lora_does_not_keep_the_names_long():
    lora = "base_model.model.bert.encoder.layer.{}.attention.self.query.lora_{}.default"
    names = [lora.format(layer, side) for layer in range(3) for side in "AB"]
    names.append("base_model.model.classifier.modules_to_save.default")
    labels = row_labels(dp.plot.norms({f"{name}.weight": torch.ones(4, 2) for name in names}))
    assert labels[5] == "2.lora_B.default"


def test_many_layers_are_grouped_by_default_or_to_a_depth():
    grads = {f"{name}.weight": torch.full((4, 1), 2.0) for name in llama_names()}
    ax = dp.plot.norms(grads, depth=3)
    assert row_labels(ax)[:-1] == [f"model.layers.{layer}" for layer in range(12)]
    assert ax.lines[0].get_xydata()[0, 0] == pytest.approx(2 * math.sqrt(5))
    assert len(row_labels(dp.plot.norms(grads))) == 25
    assert row_labels(dp.plot.norms(grads, depth=1)) == ["model", "all layers"]


def test_stats_and_factors_are_drawn_by_layer_like_dense_gradients(case):
    net, x, layers = case
    expected = torch.cat([grads.norm(dim=1) for grads in [*layers, torch.cat(layers, 1)]])
    stats = dp.client_stats(loss, net, x, per_parameter=True)
    for result in (stats, dp.client_grads(loss, net, x, factored=True)):
        assert_close(numbers(dp.plot.norms(result, depth=1).lines[0].get_xydata()[:, 0]), expected)
    with pytest.raises(ValueError, match="per_parameter=True"):
        dp.plot.norms(dp.client_stats(loss, net, x), depth=1)
    with pytest.raises(ValueError, match=r"result\[\[i\]\]"):
        dp.plot.norms(dp.client_grads(loss, net, x)[0])


def test_norms_marks_the_clip_of_the_call_on_a_log_axis(case):
    net, x, layers = case
    bound = torch.cat(layers, 1).norm(dim=1).sort().values[2:4].mean().item()
    ax = dp.plot.norms(dp.client_stats(loss, net, x, clip=bound))
    assert ax.get_yscale() == "log"
    assert ax.lines[-1].get_ydata() == pytest.approx([bound, bound])
    assert legend(ax)[-1] == f"clip {bound:.3g}: 50% above"
    ax = dp.plot.norms(dp.client_grads(loss, net, x), clip=bound)
    assert ax.lines[-1].get_xdata() == [bound, bound]


def test_gram_sorts_the_clients_by_their_labels(rendered):
    vectors = torch.nn.functional.normalize(torch.randn(5, 3))
    ax = dp.plot.gram(vectors @ vectors.T, order=["b", NAME, "b", NAME, "b"])
    ordered = vectors[[1, 3, 0, 2, 4]]
    assert_close(numbers(ax.images[0].get_array()), ordered @ ordered.T)
    assert (row_labels(ax), ax.get_yticks().tolist()) == ([NAME, "b"], [0.5, 3])
    assert NAME in rendered(ax)
    ax = dp.plot.gram(vectors @ vectors.T, order=torch.tensor([[10], [9], [10], [9], [9]]))
    assert row_labels(ax) == ["9", "10"]
    for order in ("label", [1, 2]):
        with pytest.raises(ValueError, match="order"):
            dp.plot.gram(torch.eye(3), order=order)


@given(st.lists(st.integers(0, 4), min_size=1, max_size=31))
@settings(max_examples=10)
def test_gram_puts_each_cluster_in_one_run_and_a_nan_last(kinds):
    vectors = torch.eye(5)[[0, *kinds]] + 0.02 * torch.randn(len(kinds) + 1, 5)
    vectors[0] = math.nan
    ax = dp.plot.gram(vectors @ vectors.T, order="cluster", ax=Figure().subplots())
    *order, last = map(int, row_labels(ax))
    assert (last, sorted(order)) == (0, list(range(1, len(kinds) + 1)))
    runs = list(itertools.groupby(kinds[client - 1] for client in order))
    assert len(runs) == len(set(kinds))


def test_the_colours_of_many_clients_span_their_small_cosines():
    vectors = torch.randn(100, 2500)
    _, limit = dp.plot.gram(vectors @ vectors.T).images[0].get_clim()
    assert 0.04 < limit < 0.06


def test_losses_draws_each_member_and_names_the_best_and_the_diverged(rendered):
    rates = [0.05, 0.2, 0.6, 30.0]
    updaters = dp.stack([dp.updaters.SGD(rate) for rate in rates])
    net = nn.Linear(1, 1, bias=False)
    nn.init.ones_(net.weight)
    sweep = dp.adapt(loss, net, updaters, dp.shared(torch.ones(1)), steps=20)
    ax = dp.plot.losses(sweep)
    for rate, curve in zip(rates[:3], ax.collections[0].get_segments(), strict=False):
        expected = [(1 - 2 * rate) ** (2 * step) for step in range(20)]
        assert curve[:, 1] == pytest.approx(expected, rel=1e-3)
    assert [text.split(" ends")[0] for text in legend(ax)] == [
        *("member 2", "member 1", "member 0", "diverged: member 3")
    ]
    assert ax.get_yscale() == "log"
    assert ax.get_ylim()[1] < 1000
    assert legend(dp.plot.losses(sweep, labels=rates))[:4] == ["0.05", "0.2", "0.6", "30"]
    assert NAME in rendered(dp.plot.losses(sweep, labels=[NAME] * 4))


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("fill", [-1.0, 0.0, 2.0, math.nan])
def test_losses_of_any_kind_are_drawn_with_a_colour_bar_for_many_labels(steps, fill, rendered):
    ax = dp.plot.losses(torch.full((40, steps), fill), labels=torch.logspace(-4, 0, 40))
    assert ax.figure.axes[1].get_xscale() == "log"
    assert "step" in rendered(ax)
    assert ax.get_yscale() == ("log" if fill > 0 else "linear")
