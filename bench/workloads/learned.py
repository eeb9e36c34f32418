"""The meta-gradient of a learned LSTM optimiser, as in Andrychowicz et al. (2016)."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import diffparams as dp
from bench import models
from bench.workload import Contender, Result, Run, Workload

STEPS, BATCH = 20, 128


def _gradients(total: Tensor, lstm: nn.Module) -> Result:
    names, weights = zip(*lstm.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(total, weights), strict=True))


def _cells(net: nn.Module, lstm: Any, batches: tuple[Tensor, Tensor]) -> Run:
    """Plain autograd on one flat vector of weights, with the updater's own `nn.LSTMCell`s."""
    shapes = [param.shape for param in net.parameters()]
    start = nn.utils.parameters_to_vector(net.parameters()).detach()

    def run() -> Result:
        flat, memory, total = start.clone().requires_grad_(), [None, None], 0
        for x, y in zip(*batches, strict=True):
            pieces = flat.split([shape.numel() for shape in shapes])
            w1, b1, w2, b2 = map(Tensor.view, pieces, shapes)
            loss = F.cross_entropy(F.linear(F.linear(x, w1, b1).sigmoid(), w2, b2), y)
            (grad,) = torch.autograd.grad(loss, flat, retain_graph=True)
            size = grad.abs().clamp(min=math.exp(-10)).log() / 10
            inputs = torch.stack([size, (math.exp(10) * grad).clamp(-1, 1)], 1)
            for layer, cell in enumerate(lstm.net.cells):
                inputs, _ = memory[layer] = cell(inputs, memory[layer])
            flat, total = flat + 0.1 * lstm.net.output(inputs)[:, 0], total + loss
        return _gradients(total, lstm)

    return run


def _ours(net: nn.Module, lstm: Any, batches: tuple[Tensor, Tensor], compile: bool) -> Run:
    start, steps = dp.detach(net), dp.per_step(batches)

    def run() -> Result:
        found = dp.adapt(
            models.cross_entropy, start, lstm, steps, first_order=True, compile=compile
        )
        return _gradients(found.losses.sum(), lstm)

    return run


def lstm(device: torch.device) -> Workload:
    net = models.mlp(784, 20, 10, activation=nn.Sigmoid).to(device)
    x = torch.rand(STEPS, BATCH, 784, device=device)
    y = torch.randint(10, (STEPS, BATCH), device=device)
    job = (net, dp.updaters.LSTM().to(device), (x, y))
    contenders = {
        "loop": Contender(partial(_cells, *job), note="nn.LSTMCell"),
        "ours": Contender(partial(_ours, *job, compile=False)),
        "ours-compiled": Contender(partial(_ours, *job, compile=True)),
    }
    description = f"two-layer LSTM(20) updater, 15,910 weights, {STEPS} steps, first order"
    return Workload(description, contenders)


WORKLOADS = {"lstm": lstm}
