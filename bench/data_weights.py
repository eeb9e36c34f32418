"""The gradient of a held-out loss by the weights of the examples, through steps of AdamW."""

from __future__ import annotations

import copy
import dataclasses
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import diffparams as dp
from bench import bergson_twin, models
from bench.workload import Contender, Result, Run, Workload

LR, BETAS, DECAY = 1e-4, (0.9, 0.999), 1e-2
EPS = 1e-5
"""With Adam's default, float32 rounding decides the meta-gradient, and no two programs agree."""


@dataclasses.dataclass
class Job:
    """`data` has the axes `[steps, pieces, examples]` first; `losses` gives one per example."""

    net: nn.Module
    losses: Callable[[nn.Module, Tensor], Tensor]
    data: Tensor
    held_out: Tensor

    def loss(self, net: Any, batch: tuple[Tensor, Tensor]) -> Tensor:
        x, weights = batch
        return (weights * self.losses(net, x)).mean()

    def ones(self) -> Tensor:
        return next(self.net.parameters()).new_ones(self.data.shape[:3], requires_grad=True)


def training(job: Job, size: int) -> Run:
    """The same steps with `torch.optim`, on `size` examples at a time. It has no meta-gradient."""
    net = copy.deepcopy(job.net)

    def run() -> Result:
        net.load_state_dict(job.net.state_dict())
        optimizer = torch.optim.AdamW(net.parameters(), LR, BETAS, EPS, DECAY)
        for step in job.data:
            parts = step.flatten(0, 1).split(size)
            for x in parts:
                (job.losses(net, x).mean() / len(parts)).backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            return {"loss": job.losses(net, job.held_out).mean()}

    return run


def _adamw(t: int, param: Tensor, mean: Tensor, square: Tensor, grad: Tensor) -> list[Tensor]:
    mean, square = mean.lerp(grad, 1 - BETAS[0]), square.lerp(grad * grad, 1 - BETAS[1])
    root = (square / (1 - BETAS[1] ** t) + 1e-36).sqrt()
    return [param * (1 - LR * DECAY) - LR / (1 - BETAS[0] ** t) * mean / (root + EPS), mean, square]


def replay(job: Job) -> Result:
    """A careful user's loop in plain autograd: states on disk, and each step in two stages."""
    names, weights = [name for name, _ in job.net.named_parameters()], job.ones()

    def called(params: list[Tensor]) -> Any:
        return lambda x: torch.func.functional_call(
            job.net, dict(zip(names, params, strict=True)), x
        )

    def piece(params: list[Tensor], t: int, k: int, graph: bool) -> tuple[Tensor, ...]:
        value = job.loss(called(params), (job.data[t, k], weights[t, k])) / job.data.shape[1]
        return torch.autograd.grad(value, params, create_graph=graph)

    def gradient(state: list[list[Tensor]], t: int) -> list[Tensor]:
        params = [row[0].detach().requires_grad_() for row in state]
        totals = [torch.zeros_like(param) for param in params]
        for k in range(job.data.shape[1]):
            totals = list(map(Tensor.add_, totals, piece(params, t, k, False)))
        return totals

    state = [[p.detach(), torch.zeros_like(p), torch.zeros_like(p)] for p in job.net.parameters()]
    with tempfile.TemporaryDirectory() as folder, sdpa_kernel(SDPBackend.MATH):
        for t in range(len(job.data)):
            torch.save(state, Path(folder, f"{t}.pt"))
            for index, grad in enumerate(gradient(state, t)):
                state[index] = _adamw(t + 1, *state[index], grad)
        params = [row[0].requires_grad_() for row in state]
        value = job.losses(called(params), job.held_out).mean()
        seeds = [[g, 0 * g, 0 * g] for g in torch.autograd.grad(value, params)]
        for t in reversed(range(len(job.data))):
            state = torch.load(Path(folder, f"{t}.pt"), weights_only=True)
            grads = gradient(state, t)
            for index, row in enumerate(state):
                inputs = [tensor.detach().requires_grad_() for tensor in (*row, grads[index])]
                found = torch.autograd.grad(_adamw(t + 1, *inputs), inputs, seeds[index])
                seeds[index], grads[index] = list(found[:3]), found[3]
            params = [row[0].requires_grad_() for row in state]
            del state
            for k in range(job.data.shape[1]):
                torch.autograd.backward(piece(params, t, k, True), grads)
            for row, param in zip(seeds, params, strict=True):
                row[0] += param.grad
    return {"loss": value.detach(), "weights": weights.grad}


def ours(job: Job, slots: int | None) -> Result:
    weights, adamw = job.ones(), dp.updaters.AdamW(LR, BETAS, EPS, DECAY)
    steps = [list(zip(*step, strict=True)) for step in zip(job.data, weights, strict=True)]
    batches = dp.steps([dp.micro_batches(step) if len(step) > 1 else step[0] for step in steps])
    with tempfile.TemporaryDirectory() as folder:
        method = dp.methods.Checkpoint(slots, store=None if slots else folder)
        adapted = dp.adapt(job.loss, job.net, adamw, batches, method=method)
        value = job.losses(adapted.model, job.held_out).mean()
        return {"loss": value.detach(), "weights": torch.autograd.grad(value, weights)[0]}


def _workload(description: str, job: Job, size: int, slots: int | None, **more: Job) -> Workload:
    """With no `slots`, the states go to disk."""
    contenders = {
        "training": Contender(partial(training, job, size), expect=lambda r: {"loss": r["loss"]}),
        "replay": Contender(lambda: partial(replay, job)),
        "bergson": Contender(
            partial(bergson_twin.magic, job, lr=LR, betas=BETAS, eps=EPS, weight_decay=DECAY)
        ),
    }
    for name, own in {"": job, **more}.items():
        run = partial(ours, own, slots)
        contenders[f"ours-{name}".strip("-")] = Contender(lambda run=run: run)
    return Workload(description, contenders, "replay", "training", tolerance=1e-2)


def _squares(net: Any, x: Tensor) -> Tensor:
    return (net(x) - x).square().mean(1)


def next_token(net: Any, tokens: Tensor) -> Tensor:
    logits = net(tokens).logits[:, :-1]
    losses = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
    return losses.view(len(tokens), -1).mean(1)


def wide(slots: int | None) -> Workload:
    net, x = models.mlp(*[1024] * 9, activation=nn.Tanh), torch.randn(7, 1, 2, 1024)
    how = f"Checkpoint({slots})" if slots else "every state on disk"
    description = f"wide (33.6 MB of weights), 6 steps, {how}"
    return _workload(description, Job(net, _squares, x[1:], x[0, 0]), 2, slots)


def llama_job(layers: int, steps: int, pieces: int, texts: int, length: int) -> Job:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": layers}
    config = LlamaConfig(vocab_size=256, num_attention_heads=4, use_cache=False, **sizes)
    tokens = torch.randint(256, (steps + 1, pieces, texts, length))
    return Job(LlamaForCausalLM(config), next_token, tokens[1:], tokens[0, 0])


def llama(layers: int, steps: int, pieces: int, texts: int, length: int) -> Workload:
    """Training takes two texts at a time, where a step has so many."""
    job = llama_job(layers, steps, pieces, texts, length)
    recomputing = dataclasses.replace(job, net=copy.deepcopy(job.net))
    recomputing.net.gradient_checkpointing_enable()
    batch = f"{pieces} micro-batches of " * (pieces > 1) + f"{texts} x {length} tokens"
    description = f"Llama, {layers} layers of 128, {steps} steps of {batch}, every state kept"
    return _workload(description, job, 2, steps, recomputing=recomputing)


def distilgpt2() -> Workload:
    """Pretrained, and so downloaded."""
    from transformers import AutoModelForCausalLM

    net = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)
    # The loaded weights map a file, whose pages would count when they are first read.
    net, tokens = copy.deepcopy(net).eval(), torch.randint(50257, (9, 2, 4, 48))
    description = "distilgpt2, all weights, 8 steps of 2 micro-batches of 4 x 48, states on disk"
    return _workload(description, Job(net, next_token, tokens[1:], tokens[0, 0]), 4, None)
