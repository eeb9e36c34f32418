"""Every client's gradient of a linear classifier: so little arithmetic that overhead shows."""

from __future__ import annotations

from functools import partial

import torch
from torch import nn

from bench import per_client
from bench.workload import Workload


def linear(clients: int, examples: int, device: torch.device) -> Workload:
    net = nn.Linear(784, 10, device=device)
    x = torch.randn(clients, examples, 784, device=device)
    y = torch.randint(10, (clients, examples), device=device)
    description = f"Linear 784-10, {clients} clients x {examples} examples"
    return Workload(description, per_client.contenders(net, (x, y)))


WORKLOADS = {"workers": partial(linear, 25, 32), "crowd": partial(linear, 1000, 8)}
