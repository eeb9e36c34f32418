"""Large parameters take another path through a rule, with the values of the plain formula."""

import pytest
import torch
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

import diffparams as dp
from diffparams import updaters
from diffparams._utils import numerics as _numerics
from diffparams.updaters import _lean

RULES = {
    "adamw": lambda lr: updaters.AdamW(lr, (0.5 + lr, 0.9), amsgrad=True),
    "clipped": lambda lr: updaters.Clip(updaters.Adam(lr, weight_decay=lr, maximize=True), 9 * lr),
    "scheduled": lambda lr: updaters.RAdam(lambda step: lr * (step + 1)),
    "by row": lambda lr: updaters.Adam({"w": lr * torch.arange(7.0, dtype=lr.dtype)[:, None]}),
    "by column": lambda lr: updaters.RMSprop({"w": lr * torch.ones(3, dtype=lr.dtype)}, 0.9),
    "nadam": lambda lr: updaters.NAdam(lr, (0.5 + lr, 0.9)),
    "asgd": lambda lr: updaters.ASGD(lr, lambd=0.1, t0=0),
    "rprop": updaters.Rprop,
    "adadelta": updaters.Adadelta,
    "adagrad": updaters.Adagrad,
    "adamax": updaters.Adamax,
    "adafactor": updaters.Adafactor,
    "muon": updaters.Muon,
}


def shrink(monkeypatch):
    """Have a 7 x 3 parameter count as large, and be cut into slices of two rows."""
    monkeypatch.setattr(_numerics, "LARGE", 1 / 2)
    monkeypatch.setattr(_lean, "_SLICE_ON_CPU", 6)
    monkeypatch.setattr(_lean, "_SLICE_ELSEWHERE", 6)


def trained(lr, w, rule):
    updater, params = RULES[rule](lr), {"w": w}
    state = updater.init(params)
    for _ in range(3):
        params, state = updater.update({"w": params["w"].sin()}, state, params)
    slots = [slot.sum() for slot in state["w"].values() if slot.is_floating_point()]
    return (params["w"].square().sum() + sum(slots)).real


def inputs(dtype=torch.float64):
    lr = torch.tensor(0.1, dtype=torch.float64, requires_grad=True)
    return lr, torch.randn(7, 3, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize(
    ("rule", "dtype"), [*((rule, torch.float64) for rule in RULES), ("clipped", torch.complex128)]
)
def test_values_and_two_derivatives_are_those_of_the_plain_formula(rule, dtype, monkeypatch):
    lr, w = inputs(dtype)

    def derivatives():
        value = trained(lr, w, rule)
        first = torch.autograd.grad(value, (lr, w), retain_graph=True)
        again = torch.autograd.grad(value, w, create_graph=True)[0].abs().square().sum()
        with torch.no_grad():
            unrecorded = trained(lr, w, rule)
        return value, unrecorded, first, torch.autograd.grad(again, (lr, w), materialize_grads=True)

    expected = derivatives()
    shrink(monkeypatch)
    assert_close(derivatives(), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("rule", ["clipped", "asgd", "adafactor"])
def test_it_composes_with_transforms(rule, monkeypatch):
    lr, w = (tensor.detach() for tensor in inputs())
    ws = torch.stack([w, w.cos()]).requires_grad_()

    def value(w, lr=lr):
        return trained(lr, w, rule)

    def results():
        mapped, seeds = vmap(value)(ws), torch.eye(2, dtype=lr.dtype)
        looped = torch.stack([value(w) for w in ws])
        return [
            vmap(grad(value, (0, 1)), (0, None))(ws, lr),
            torch.autograd.grad(mapped.sum(), ws),
            torch.autograd.grad(looped, ws, seeds, is_grads_batched=True),
            grad(lambda w: grad(value)(w).square().sum())(w),
            jvp(grad(value), (w,), (w,)),
            dp.compile(value)(w),
        ]

    expected = results()
    shrink(monkeypatch)
    assert_close(results(), expected, rtol=1e-9, atol=1e-9)


def test_the_graph_of_a_clipped_update_holds_nothing_but_its_inputs():
    w, g = (torch.randn(512, 300, requires_grad=True) for _ in range(2))
    updater, saved = updaters.Clip(updaters.AdamW(), 1.0), []
    state = updater.init({"w": w})
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        updater.update({"w": g}, state, {"w": w})
    large = {id(tensor) for tensor in saved if tensor.ndim == 2}
    assert large == set(map(id, [w, g, state["w"]["exp_avg"], state["w"]["exp_avg_sq"]]))
