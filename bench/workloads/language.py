"""The clipped sum of a language model's gradients, one for each text, under bfloat16 autocast."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.models import Batch
from bench.workload import Contender, Run, Workload
from bench.workloads import clipped_sums

_HEAD_WIDTH = 64


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.mix = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.RMSNorm(width),
            nn.Linear(width, 4 * width, bias=False),
            nn.GELU(),
            nn.Linear(4 * width, width, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.project(x).unflatten(-1, (-1, _HEAD_WIDTH)).transpose(1, 2)
        attended = F.scaled_dot_product_attention(*heads.chunk(3, dim=1), is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def decoder(layers: int, width: int, tokens: int) -> nn.Sequential:
    """A causal transformer with torch's fused attention."""
    blocks = [_Block(width) for _ in range(layers)]
    head = nn.Linear(width, tokens, bias=False)
    return nn.Sequential(nn.Embedding(tokens, width), *blocks, nn.RMSNorm(width), head)


def next_token_loss(net: nn.Module, batch: Batch) -> Tensor:
    ids, following = batch
    return F.cross_entropy(net(ids).flatten(0, 1), following.flatten())


def clipped_texts(device: torch.device) -> Workload:
    """A CPU gets a small model, with which it only rehearses the GPU's report."""
    layers, width, tokens, length = 12, 768, 32_000, 512
    if device.type == "cpu":
        layers, width, tokens, length = 2, 128, 1000, 32
    net = decoder(layers, width, tokens).to(device)
    texts = torch.randint(tokens, (8, 1, length + 1), device=device)
    job = (net, (texts[..., :-1], texts[..., 1:]), next_token_loss)

    def in_bfloat16(run: Run) -> Contender:
        return Contender(partial(torch.autocast(device.type, torch.bfloat16), run))

    contenders = {
        "loop": in_bfloat16(clipped_sums.loop(*job)),
        "ours": in_bfloat16(clipped_sums.ours(*job)),
        "ours-vmap": in_bfloat16(clipped_sums.ours(*job, vmap=True)),
    }
    description = f"a decoder of {layers} layers of {width}, 8 texts of {length} tokens, bfloat16"
    return Workload(description, contenders, tolerance=0.1)


WORKLOADS = {"language-bf16": clipped_texts}
