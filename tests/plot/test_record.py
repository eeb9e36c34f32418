import pytest
import torch
from matplotlib import colors, pyplot
from torch import nn

import diffparams as dp

ONES = {"a.weight": torch.ones(2, 4), "a.bias": torch.ones(2, 4), "b.c.weight": torch.ones(2, 4)}


def record_with(sensitivity):
    return dp.Record(grad_norm=ONES, update_norm=ONES, weight_norm=ONES, sensitivity=sensitivity)


def changed(name, task, step, value):
    norms = {key: tensor.clone() for key, tensor in ONES.items()}
    norms[name][task, step] = value
    return norms


def has_colour(ax, colour):
    return (ax.images[0].get_array() == colors.to_rgba(colour)).all(-1).tolist()


def labels(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def test_the_title_names_the_layer_and_step_of_the_largest_norm_of_any_task():
    record = record_with(changed("b.c.weight", 1, 2, 3e4))
    gradient, _, sensitivity = dp.plot.record(record)
    assert labels(gradient) == ["a", "b.c"]
    assert sensitivity.get_title() == "sensitivity\nlargest 3e+04 at step 2, in\nb.c"
    assert sensitivity.figure.axes[-1].get_xlim()[1] == pytest.approx(3e4)

    gradient, _, sensitivity = dp.plot.record(record, task=0, depth=1)
    assert labels(gradient) == ["a", "b"]
    assert sensitivity.get_title() == "sensitivity\nlargest 1.41 at step 0, in\na"


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_not_finite_is_red_and_traced_to_its_start(value):
    norms = changed("a.bias", 0, slice(1, 3), value)
    record = dp.Record(grad_norm=norms, update_norm=ONES, weight_norm=ONES, sensitivity=norms)
    gradient, _, sensitivity = dp.plot.record(record)
    assert has_colour(gradient, "red") == [[False, True, True, False], [False] * 4]
    assert "first not finite at step 1" in gradient.get_title()
    assert "first not finite at step 2" in sensitivity.get_title()


def test_a_truncated_run_is_grey_where_it_is_cut():
    def loss(net, x):
        return net(x).square().mean()

    x, options = torch.randn(8, 2), {"method": dp.methods.Truncate(2), "record": True}
    adapted = dp.adapt(loss, nn.Linear(2, 1), dp.updaters.SGD(0.1), x, steps=5, **options)
    assert not dp.plot.record(adapted)[2].images

    loss(adapted.model, x).backward()
    _, given = pyplot.subplots(1, 3)
    assert dp.plot.record(adapted, ax=given) == list(given)
    assert has_colour(given[2], "lightgrey") == [[True, True, True, False, False]] * 2
    assert "cut before step 3" in given[2].get_title()


def test_a_name_stays_text(rendered):
    norms = {r"$\oops$<b>": torch.ones(3)}
    ax, _, _ = dp.plot.record(dp.Record(grad_norm=norms, update_norm=norms, weight_norm=norms))
    assert r"$\oops$<b>" in rendered(ax)


@pytest.mark.parametrize(
    ("record", "options", "error", "message"),
    [
        (None, {}, ValueError, "record=True"),
        (ONES, {}, TypeError, "not dict"),
        (record_with(None), {"task": 2}, ValueError, "one of 2 tasks"),
        (record_with(None), {"depth": 0}, ValueError, "depth"),
        (record_with(None), {"ax": []}, TypeError, "three"),
        (record_with({"a": torch.ones(2, 0)}), {}, ValueError, "no step"),
    ],
)
def test_bad_input_is_refused_before_a_figure_is_made(record, options, error, message):
    with pytest.raises(error, match=message):
        dp.plot.record(record, **options)
    assert not pyplot.get_fignums()
