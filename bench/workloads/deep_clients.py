"""Every client's gradient where arithmetic and the result's memory take the time."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import nn

import diffparams as dp
from bench import per_client
from bench.models import Batch, cross_entropy, mlp
from bench.workload import Contender, Result, Run, Workload


def random_batch(*shape: int, example: tuple[int, ...], device: torch.device) -> Batch:
    return torch.randn(*shape, *example, device=device), torch.randint(10, shape, device=device)


def reusing(net: nn.Module, batches: Any, **options: Any) -> Run:
    out = dp.client_grads(cross_entropy, net, batches)
    return lambda: dp.client_grads(cross_entropy, net, batches, out=out, **options).grads


def dense(device: torch.device) -> Workload:
    net = mlp(784, 200, 200, 10).to(device)
    batches = random_batch(100, 16, example=(784,), device=device)
    contenders = per_client.contenders(net, batches)
    contenders["ours-out"] = Contender(partial(reusing, net, batches))
    contenders["ours-compiled-out"] = Contender(partial(reusing, net, batches, compile=True))
    return Workload("ReLU MLP 784-200-200-10, 100 clients x 16 examples", contenders)


def convolutional(device: torch.device) -> Workload:
    blocks = [(nn.Conv2d(a, b, 5), nn.ReLU(), nn.MaxPool2d(2)) for a, b in [(1, 16), (16, 32)]]
    net = nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), *mlp(512, 64, 10)).to(device)
    batches = random_batch(64, 16, example=(1, 28, 28), device=device)
    description = "conv5(16), pool, conv5(32), pool, 512-64-10; 64 clients x 16 examples"
    # Rounding decides a few ties in the pooling, and signs in the ReLUs, another way.
    return Workload(description, per_client.contenders(net, batches), tolerance=5e-3)


def unequal(device: torch.device) -> Workload:
    net = mlp(784, 200, 200, 10).to(device)
    sizes = torch.empty(200).log_normal_(3, 1.3).round().clamp(min=1).int().tolist()
    batches = [random_batch(size, example=(784,), device=device) for size in sizes]
    names, params = zip(*net.named_parameters(), strict=True)

    def loop() -> Result:
        rows = [torch.autograd.grad(cross_entropy(net, batch), params) for batch in batches]
        return dict(zip(names, map(torch.stack, zip(*rows, strict=True)), strict=True))

    def ours(separable: bool, reuse: bool, compile: bool = False) -> Run:
        def run(out: dp.ClientGrads | None) -> dp.ClientGrads:
            clients = dp.clients(batches, separable=separable)
            return dp.client_grads(cross_entropy, net, clients, out=out, compile=compile)

        out = run(None) if reuse else None
        return lambda: run(out).grads

    def one_backward() -> Run:
        merged = tuple(torch.cat(column)[None] for column in zip(*batches, strict=True))
        return per_client.one_backward(cross_entropy, net, merged)

    def pooled(grads: Result) -> Result:
        shares = torch.tensor(sizes, device=device) / sum(sizes)
        return {name: torch.tensordot(shares, grad, 1) for name, grad in grads.items()}

    contenders = {
        "loop": Contender(lambda: loop),
        "ours": Contender(partial(ours, False, False)),
        "ours-compiled": Contender(partial(ours, False, False, True)),
        "ours-separable": Contender(partial(ours, True, False)),
        "ours-separable-out": Contender(partial(ours, True, True)),
        "ours-compiled-separable-out": Contender(partial(ours, True, True, True)),
        "one-backward": Contender(one_backward, expect=pooled, note="for scale: only their mean"),
    }
    description = f"ReLU MLP 784-200-200-10, 200 clients of {min(sizes)} to {max(sizes)} examples"
    return Workload(f"{description}, {sum(sizes)} in all", contenders, tolerance=5e-3)


WORKLOADS = {"mlp": dense, "cnn": convolutional, "ragged": unequal}
