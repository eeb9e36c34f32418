"""Every client's gradient of sequence models, which raw `vmap` runs slowly or not at all."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from bench import per_client
from bench.workload import Workload

CLIENTS, EXAMPLES, LENGTH, WIDTH, VOCABULARY = 64, 8, 16, 32, 100


class Classifier(nn.Module):
    """Token ids, an embedding, `body`, the mean over time and a linear head."""

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.embed, self.body = nn.Embedding(VOCABULARY, WIDTH), body
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, ids: Tensor) -> Tensor:
        out = self.body(self.embed(ids))
        return self.head((out[0] if isinstance(out, tuple) else out).mean(1))


def _workload(name: str, body: nn.Module, device: torch.device) -> Workload:
    ids = torch.randint(VOCABULARY, (CLIENTS, EXAMPLES, LENGTH), device=device)
    labels = torch.randint(10, (CLIENTS, EXAMPLES), device=device)
    offered = per_client.contenders(Classifier(body).to(device), (ids, labels))
    names = ("loop", "ours", "ours-compiled", "one-backward")
    sizes = f"width {WIDTH}, {LENGTH} tokens; {CLIENTS} clients x {EXAMPLES} examples"
    return Workload(f"{name}, {sizes}", {name: offered[name] for name in names})


def transformer(device: torch.device) -> Workload:
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0.0, batch_first=True)
    return _workload("two encoder layers", nn.TransformerEncoder(layer, 2), device)


def gru(device: torch.device) -> Workload:
    return _workload("one GRU layer", nn.GRU(WIDTH, WIDTH, batch_first=True), device)


WORKLOADS = {"transformer": transformer, "gru": gru}
