"""Tiny float64 classifiers of three classes, put together at random."""

import dataclasses
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDE = 96
"""With so many features and so few rows, gradients and inner steps stay factored."""


class RunningMean(nn.Module):
    """Reads two buffers, assigns one and writes to the other."""

    def __init__(self, width):
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, h):
        centred = h - self.mean + self.calls.to(h.dtype) / 100
        if self.training:
            self.mean = self.mean.lerp(h.detach().mean(0), 0.3)
            self.calls += 1
        return centred


class Residual(nn.Module):
    def __init__(self, body, *, checkpointed=False):
        super().__init__()
        self.body = body
        self.checkpointed = checkpointed

    def forward(self, h):
        if self.checkpointed:
            return h + checkpoint(self.body, h, use_reentrant=False)
        return h + self.body(h)


class Twice(nn.Linear):
    def forward(self, h):
        return super().forward(super().forward(h).tanh())


class Adapter(nn.Module):
    """A frozen layer with a low-rank change, a scalar parameter and an unused one."""

    def __init__(self, width):
        super().__init__()
        self.base = nn.Linear(width, width).requires_grad_(False)
        self.down = nn.Parameter(torch.randn(width, 2) / width**0.5)
        self.up = nn.Parameter(torch.randn(2, width) / 3)
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.unused = nn.Parameter(torch.ones(2))

    def forward(self, h):
        return self.base(h) + self.gain * (h @ self.down @ self.up)


class Mirror(nn.Module):
    """Reads one matrix in several spellings of a product, and maybe in an op that is none."""

    def __init__(self, width, *, reads_entries):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(width, width) / width**0.5)
        self.reads_entries = reads_entries

    def forward(self, h):
        code = torch.einsum("ni,oi->no", h, self.matrix).tanh()
        h = torch.addmm(h, code, self.matrix, alpha=0.5) + (self.matrix.T @ code.T).T / 4
        return h * self.matrix.diagonal().cos() if self.reads_entries else h


class IndexedWrite(nn.Module):
    def forward(self, h):
        ids = torch.tensor([h.shape[1] - 1, 0][: h.shape[1]])
        written = h.clone()
        written[:, ids] = h[:, : len(ids)].sin()
        return written


class CancelledNoise(nn.Module):
    """Takes the paths of a random model, with a result that a plain loop can give too."""

    def forward(self, h):
        noise = 1 + torch.rand_like(h)
        return (h * noise).tanh().atanh() / noise


class Slope(nn.Linear):
    """Takes a gradient in its forward pass, as a physics-informed network does."""

    def forward(self, h):
        energy = torch.func.grad(lambda h: F.linear(h, self.weight, self.bias).tanh().sum())
        return h + energy(h)


class SelfAttention(nn.Linear):
    def __init__(self, width, *, is_causal, dropout):
        super().__init__(width, 3 * width)
        self.is_causal = is_causal
        self.dropout = dropout

    def forward(self, h):
        heads = super().forward(h).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        dropout = self.dropout if self.training else 0.0
        mixed = F.scaled_dot_product_attention(*heads, dropout_p=dropout, is_causal=self.is_causal)
        return mixed.transpose(1, 2).flatten(2)


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, h):
        return self.layer(h)[0]


class Tokens(nn.Module):
    def __init__(self, table, mixer, *, tied):
        super().__init__()
        self.table = table
        self.mixer = mixer
        self.head = nn.Linear(table.embedding_dim, table.num_embeddings, bias=False)
        if tied:
            self.head.weight = table.weight

    def forward(self, ids):
        return self.head(self.mixer(self.table(ids)).tanh().mean(1))[:, :3]


@dataclasses.dataclass
class Drawn:
    """A module, the names of its parts, and a function from a number of examples to its input."""

    net: nn.Module
    parts: list[str]
    inputs: Callable[[int], torch.Tensor]

    def has(self, *parts):
        return any(part in self.parts for part in parts)


def draw_model(rng, dropout):
    drawn = rng.choice([_mlp, _mlp, _mlp, _convnet, _tokens])(rng, dropout)
    drawn.net.double()
    return drawn


def _mlp(rng, dropout):
    width = rng.choice([1, 4, 5, WIDE, WIDE])
    features = rng.choice([5, width])

    def linear():
        return nn.Linear(width, width, bias=rng.random() < 0.7)

    def block(*middle):
        return nn.Sequential(linear(), *middle, nn.Dropout(dropout), nn.GELU())

    layers = {
        "linear": lambda: nn.Sequential(linear(), nn.Tanh()),
        "in place": lambda: nn.Sequential(linear(), nn.SiLU(inplace=True)),
        "slope": lambda: Slope(width, width),
        "twice": lambda: Twice(width, width),
        "batch norm": lambda: nn.BatchNorm1d(width),
        "layer norm": lambda: nn.LayerNorm(width),
        "running mean": lambda: RunningMean(width),
        "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(linear()),
        "residual": lambda: Residual(block()),
        "checkpoint": lambda: Residual(block(), checkpointed=True),
        "checkpointed batch norm": lambda: Residual(
            block(nn.BatchNorm1d(width)), checkpointed=True
        ),
        "adapter": lambda: Adapter(width),
        "mirror": lambda: Mirror(width, reads_entries=rng.random() < 0.3),
        "indexed write": IndexedWrite,
        "cancelled noise": CancelledNoise,
    }
    parts = rng.choices(list(layers), k=rng.randrange(3))
    middle = [layers[part]() for part in parts]
    net = nn.Sequential(
        nn.Linear(features, width), nn.Tanh(), *middle, nn.Dropout(dropout), nn.Linear(width, 3)
    )
    return Drawn(net, [f"width {width}", *parts], lambda n: torch.randn(n, features).double())


def _convnet(rng, dropout):
    norms = {
        "no norm": nn.Identity(),
        "batch norm": nn.BatchNorm2d(4, momentum=rng.choice([0.1, None])),
        "group norm": nn.GroupNorm(2, 4),
        "instance norm": nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    }
    norm = rng.choice(list(norms))
    geometry = rng.choice([{"padding": "same"}, {"padding": 1, "stride": 2}, {}])
    net = nn.Sequential(
        nn.Conv2d(2, 4, 3, groups=rng.choice([1, 2]), **geometry),
        norms[norm],
        nn.Tanh(),
        nn.Dropout2d(dropout),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(16, 3),
    )
    return Drawn(net, ["convolution", norm], lambda n: torch.randn(n, 2, 4, 4).double())


def _tokens(rng, dropout):
    width = rng.choice([4, 4, 4, WIDE])
    mixers = {
        "linear": lambda: nn.Linear(width, width),
        "attention": lambda: SelfAttention(width, is_causal=rng.random() < 0.5, dropout=dropout),
        "transformer": lambda: nn.TransformerEncoderLayer(
            width, 2, 6, dropout, "gelu", batch_first=True
        ),
        "gru": lambda: Recurrent(nn.GRU(width, width, batch_first=True)),
        "lstm": lambda: Recurrent(nn.LSTM(width, width, batch_first=True)),
    }
    kind = rng.choice([*mixers, "attention"])
    checkpointed = rng.random() < 0.3
    mixer = nn.Sequential(Residual(mixers[kind](), checkpointed=checkpointed), nn.Dropout(dropout))
    # The padding row gets no gradient, though differences would show one.
    table = nn.Embedding(9, width, padding_idx=None if dropout else rng.choice([None, 0]))
    nn.init.normal_(table.weight, std=width**-0.5)
    length = rng.choice([1, 3])
    parts = [f"tokens of width {width}", kind, *["checkpoint"] * checkpointed]
    net = Tokens(table, mixer, tied=rng.random() < 0.6)
    return Drawn(net, parts, lambda n: torch.randint(9, (n, length)))
