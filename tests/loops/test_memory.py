"""The table of memory in docs/methods.md holds, in the bytes that torch's allocator hands out."""

import math
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import diffparams as dp
from diffparams._utils import numerics as _numerics
from diffparams.methods import Checkpoint, Reverse
from diffparams.updaters import SGD, AdamW, Clip, _lean
from tests.oracles import peak_bytes

pytestmark = pytest.mark.cpu

PAGE = Path(__file__).parents[2] / "docs" / "methods.md"
STEPS = 9


def formula(choice, column, **sizes):
    section = PAGE.read_text().partition("## Memory")[2]
    cells = re.search(rf"^\| `{re.escape(choice)}` \| `(.*?)` \| `(.*?)` \|", section, re.MULTILINE)
    return eval(cells[1 + column], {"sqrt": math.sqrt}, sizes)


def loss(net, x):
    return net(x).square().mean()


def meta_gradient(net, updater, batch, method, steps=STEPS):
    adapted = dp.adapt(loss, net, updater, batch, steps=steps, method=method)
    total = sum(param.square().sum() for param in adapted.model.params.values())
    torch.autograd.grad(total, list(net.parameters()))


def method_for(choice, folder):
    slots = 2 if "slots" in choice else None
    store = folder if "store" in choice else None
    return Reverse() if choice == "Reverse()" else Checkpoint(slots, store=store)


CHOICES = ["Reverse()", "Checkpoint()", "Checkpoint(slots)", "Checkpoint(store=folder)"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "pieces"),
    [("adamw", False), ("sgd", True), ("activations", False), ("activations", True)],
)
@pytest.mark.parametrize("choice", CHOICES)
def test_the_documented_formula_bounds_the_peak_closely(
    choice, kind, pieces, tmp_path, monkeypatch
):
    # A model of a real size would be slow, so large tensors and their slices are smaller here.
    monkeypatch.setattr(_numerics, "LARGE", 2**9)
    monkeypatch.setattr(_lean, "_SLICE_ON_CPU", 2**12)
    width, rows = (4, 4096) if kind == "activations" else (128, 1)
    layers = [nn.Sequential(nn.Linear(width, width, bias=False), nn.Tanh()) for _ in range(5)]
    net, x = nn.Sequential(*layers), torch.randn(rows, width)
    updater, tensors = (Clip(AdamW(), 0.01), 3) if kind == "adamw" else (SGD(0.1), 1)
    weights = sum(param.nbytes for param in net.parameters())
    graph = peak_bytes(lambda: meta_gradient(net, SGD(0.1), x, Reverse(), 1)) if rows > 1 else 0

    batch, method = dp.micro_batches([x] * 2) if pieces else x, method_for(choice, tmp_path)
    peak = peak_bytes(lambda: meta_gradient(net, updater, batch, method))
    sizes = {"W": weights, "S": tensors * weights, "A": graph, "T": STEPS, "slots": 2}
    bound = formula(choice, pieces, **sizes)
    assert 0.5 * bound < peak <= 1.1 * bound
