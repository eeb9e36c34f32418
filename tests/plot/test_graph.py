"""`plot.graph` says what `backward()` would do."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch
from torch import nn
from torch.utils.checkpoint import checkpoint

import diffparams as dp
from diffparams._tools.plots import reach as _reach


def texts(loss, **named):
    return [text.get_text() for text in dp.plot.graph(loss, ax=Figure().subplots(), **named).texts]


def verdicts(loss, **named):
    return dict(text.split(": ") for text in texts(loss, **named) if ": " in text)


def loss(net, x):
    return net(x).square().mean()


def leaves(count):
    return [torch.tensor(0.5, requires_grad=True) for _ in range(count)]


STEPS = st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99), st.booleans()), max_size=12)


def program(steps, *inputs):
    values = list(inputs)
    for left, right, cut in steps:
        other = values[right % len(values)]
        values.append(values[-1 - left % len(values)] * (other.detach() if cut else other))
    return values


@given(STEPS, st.booleans())
def test_verdicts_agree_with_autograd_on_random_programs(steps, compiled):
    inputs = leaves(5)
    expected = torch.autograd.grad(program(steps, *inputs)[-1], inputs, allow_unused=True)
    out = (dp.compile(program) if compiled else program)(steps, *inputs)[-1]
    found = verdicts(out, **dict(zip("abcde", inputs, strict=True)))
    assert [found[name] for name in "abcde"] == [
        "not reached" if g is None else "reached" for g in expected
    ]


@given(STEPS)
def test_folding_keeps_every_op_and_a_path_from_just_the_reached_names(steps):
    values = program(steps, *leaves(5))
    cards, folded = _reach.examine(values[-1], {str(i): [("", v)] for i, v in enumerate(values)})
    grads = torch.autograd.grad(values[-1], values, allow_unused=True)
    reaching = {len(values) + 1 + len(folded.boxes)}
    for start, end in sorted(folded.edges, reverse=True):
        assert start < end
        reaching |= {start} if end in reaching else set()
    assert [i in reaching for i in range(len(cards))] == [grad is not None for grad in grads]
    assert sum(box.total() for box in folded.boxes) == sum(g is not None for g in grads[5:])
    assert len(folded.boxes) <= 9


def test_modules_models_and_updaters_can_be_named():
    net, x, (log_lr,) = nn.Linear(2, 1), torch.ones(2), leaves(1)
    sgd, lstm = dp.updaters.SGD(log_lr.exp()), dp.updaters.LSTM(2)
    model = dp.adapt(loss, net, sgd, x).model
    named = {"net": net, "model": model, "sgd": sgd, "log_lr": log_lr, "lstm": lstm}
    named |= {"copy": dp.detach(net), "fixed": dp.updaters.SGD(0.1), "both": [net, lstm.net.cells]}
    assert verdicts(loss(model, x), **named) == {
        **dict.fromkeys(["net", "model", "sgd", "log_lr"], "reached"),
        "lstm": "not reached",
        "copy": "requires no grad",
        "fixed": "nothing to learn",
        "both": "2 of 10 reached",
    }
    assert net.weight.grad is None


def test_an_unused_output_of_an_op_is_not_reached():
    used, unused = torch.ones(2, requires_grad=True).unbind()
    assert verdicts(used * 2, used=used, unused=unused)["unused"] == "not reached"


def test_a_loss_with_no_graph_says_so():
    net = nn.Linear(1, 1)
    shown = texts(net(torch.ones(1)).detach(), net=net)
    assert {"net: not reached", "has no graph"} <= set(shown)


def test_a_long_unroll_folds_to_the_picture_of_a_short_one():
    def picture(length):
        start, rate = leaves(2)
        last, _ = dp.unroll(lambda y, _: ((y * rate).sin(), None), start, length=length)
        return texts(last, start=start, rate=rate)

    long = picture(5000)
    assert {"10,000 ops", "Sin x5,000", "rate: reached"} <= set(long)
    assert len(long) == len(picture(2))


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(
    ("method", "first"),
    [
        (dp.methods.Reverse(), "reached"),
        (dp.methods.Checkpoint(), "reached"),
        (dp.methods.Truncate(2), "not reached"),
        (dp.methods.Implicit(), "not reached"),
    ],
    ids=repr,
)
def test_it_sees_through_compiled_loops_and_methods(method, first, compile):
    def step(y, _, rate, unused):
        return 0.1 * rate * y + 1, y * unused

    start, rate, unused = leaves(3)
    options = {"args": (rate, unused), "length": 10, "method": method, "compile": compile}
    last, _ = dp.unroll(step, start, **options)
    found = verdicts(last, start=start, rate=rate, unused=unused)
    assert found == {"start": first, "rate": "reached", "unused": "not reached"}
    assert rate.grad is None
    last.backward()
    assert rate.grad.item() == pytest.approx(0.1 / 0.95**2, rel=0.01)


def test_looking_adds_nothing_to_a_tap():
    (weight,) = leaves(1)
    with dp.Taps(None, ["y"]) as taps:
        out = 3 * dp.tap(dp.compile(lambda w: w * w)(weight), "y")
        assert "compiled code" in texts(out, weight=weight)
        out.backward()
    assert taps["y"][0].grad == 3


def test_after_backward_only_what_is_behind_compiled_code_is_unknown():
    inside, outside = leaves(2)
    out = dp.compile(lambda w: w * w)(inside) * outside
    out.backward()
    found = verdicts(out, inside=inside, outside=outside)
    assert found == {"inside": "cannot tell", "outside": "reached"}


def test_a_reentrant_checkpoint_is_not_taken_for_a_cut():
    net = nn.Linear(1, 1)
    out = checkpoint(net, torch.ones(1, requires_grad=True), use_reentrant=True)
    assert verdicts(out, net=net) == {"net": "cannot tell"}


def test_boxes_hold_their_text_and_do_not_overlap():
    net = nn.Sequential(*[nn.Linear(2, 2) for _ in range(4)])
    ax = dp.plot.graph(loss(net, torch.ones(2)), **{"w" * 99: net}, **dict(net.named_parameters()))
    ax.figure.draw_without_rendering()
    boxes = [p.get_window_extent() for p in ax.patches if isinstance(p, FancyBboxPatch)]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    for text in ax.texts:
        corners = text.get_window_extent().corners()
        assert any(box.count_contains(corners) == 4 for box in boxes)
        assert ax.figure.bbox.count_contains(corners) == 4


def test_bad_names_are_refused():
    (weight,) = leaves(1)
    with pytest.raises(TypeError, match="optimizer=SGD, which holds no tensor"):
        dp.plot.graph(weight, optimizer=torch.optim.SGD([weight]))
    with pytest.raises(ValueError, match="at most 32 names"):
        dp.plot.graph(weight, **{f"w{i}": weight for i in range(33)})
