"""Common functions of `torch` and `torch.nn.functional` that no layer covers."""

import torch
import torch.nn.functional as F
from torch import distributions, linalg

from tests.models.layers import IMAGE, LABELS, LOOPED, OP_LOOPED, SPACE, X
from tests.models.probe import REFUSED, UNCOMPILED, Entry, integers

FUNCTIONS: list[Entry] = []


def add(label, function, *inputs, **fields):
    name, _, options = label.partition(": ")
    FUNCTIONS.append(Entry(name, options, lambda: function, inputs, **fields))


def _positive_definite(x):
    return x @ x.mT + torch.eye(len(x), dtype=x.dtype)


def _filled(x):
    out = torch.zeros(2, *x.shape, dtype=x.dtype)
    out[1] = x
    return out


def _masked_write(x):
    x = x.clone()
    x[x > 0] = 0.5
    return x


def some():
    return torch.rand(3, 3) < 0.5


attention = F.scaled_dot_product_attention
QKV, SQUARE, POINTS = [(1, 2, 3, 4)] * 3, (3, 3), (5, 4)

add("F.one_hot", lambda x, y: x * F.one_hot(y, 4), X, LABELS)
add("F.normalize", F.normalize, X)
add("F.gumbel_softmax", F.gumbel_softmax, X, random=True)
add("F.scaled_dot_product_attention", attention, *QKV)
add("F.scaled_dot_product_attention: is_causal", lambda *t: attention(*t, is_causal=True), *QKV)
add("F.scaled_dot_product_attention: scale", lambda *t: attention(*t, scale=0.3), *QKV)
add("F.scaled_dot_product_attention: boolean mask", attention, *QKV, some)
add("F.scaled_dot_product_attention: learned bias", attention, *QKV, SQUARE)
add(
    "F.scaled_dot_product_attention: enable_gqa",
    lambda *t: attention(*t, enable_gqa=True),
    *((1, 4, 3, 4), *QKV[1:]),
)
add(
    "F.scaled_dot_product_attention: dropout_p",
    lambda *t: attention(*t, dropout_p=0.5),
    *QKV,
    random=True,
)
for _mode in ("bilinear", "bicubic"):
    add(
        f"F.interpolate: {_mode}, antialias",
        lambda x, mode=_mode: F.interpolate(x, (3, 2), mode=mode, antialias=True),
        SPACE[2],
    )
for _n, _mode, _padding, _corners in (
    (2, "bilinear", "zeros", False),
    (2, "bilinear", "border", True),
    (2, "bilinear", "reflection", False),
    (2, "bilinear", "reflection", True),
    (2, "nearest", "zeros", True),
    (2, "bicubic", "zeros", False),
    (2, "bicubic", "border", False),
    (2, "bicubic", "reflection", True),
    (3, "bilinear", "zeros", False),
):
    add(
        f"F.grid_sample: {_n}d, {_mode}, {_padding}" + ", align_corners" * _corners,
        lambda x, grid, options=(_mode, _padding, _corners): F.grid_sample(x, grid, *options),
        *(SPACE[_n], (2, *[2] * _n, _n)),
    )
add(
    "F.affine_grid", lambda theta: F.affine_grid(theta, IMAGE, False), (2, 2, 3), expected=OP_LOOPED
)
add(
    "F.affine_grid: 3d",
    lambda theta: F.affine_grid(theta, SPACE[3], True),
    (2, 3, 4),
    expected=OP_LOOPED,
)
add("F.pdist", F.pdist, POINTS)
add("F.mse_loss: weight", lambda x, y, w: F.mse_loss(x, y, weight=w.exp()), X, X, X)
add("F.huber_loss: weight", lambda x, y, w: F.huber_loss(x, y, weight=w.exp()), X, X, X)
for _p in (2.0, 1.0, 3.0, torch.inf):
    add(f"torch.cdist: p={_p}", lambda x, y, p=_p: torch.cdist(x, y, p), X, POINTS)
add("torch.cdist: 30 points", torch.cdist, (2, 30, 2), (3, 2))
add("torch.cdist: with itself", lambda x: torch.cdist(x, x), X)
add("torch.einsum", lambda x, y: torch.einsum("ij,kj->ik", x, y), X, POINTS)
add("torch.addmm", torch.addmm, SQUARE, X, (4, 3))
add("torch.baddbmm", torch.baddbmm, SQUARE, (2, *X), (2, 4, 3))
add("torch.outer", torch.outer, (3,), (4,))
add("torch.kron", torch.kron, X, SQUARE)
add("torch.gather", lambda x, y: x.gather(1, y[:, None]), X, LABELS)
add("torch.take_along_dim", lambda x, y: x.take_along_dim(y[:, None], 1), X, LABELS)
add("torch.scatter_add", lambda x, i, y: x.scatter_add(1, i, y), X, integers(4, *X), X)
add(
    "torch.scatter_reduce", lambda x, i, y: x.scatter_reduce(1, i, y, "amax"), X, integers(4, *X), X
)
add("torch.index_add", lambda x, i, y: x.index_add(0, i, y), POINTS, LABELS, X)
add("torch.index_select", lambda x, i: x.index_select(1, i), X, LABELS)
add("torch.masked_fill", lambda x, mask: x.masked_fill(mask, 2.0), SQUARE, some)
add("torch.where", torch.where, some, SQUARE, SQUARE)
add("torch.lerp", torch.lerp, X, X, X)
add("torch.clamp", lambda x: x.clamp(-0.5, 0.5), X)
add("torch.clamp: in place", lambda x: x.clone().clamp_(-0.5, 0.5), X, expected=OP_LOOPED)
add("torch.tril", torch.tril, X)
add("torch.roll", lambda x: x.roll(1, 1), X)
add("torch.repeat_interleave", lambda x: x.repeat_interleave(2, 0), X)
add("torch.unfold", lambda x: x.unfold(1, 2, 1), X, expected=OP_LOOPED)
add("torch.topk", lambda x: x.topk(2), X)
add("torch.sort", torch.sort, X)
add("torch.median", lambda x: x.median(1), X)
for _name in ("cumsum", "cummax", "logcumsumexp", "logsumexp", "prod", "amax"):
    add(f"torch.{_name}", lambda x, name=_name: getattr(torch, name)(x, 1), X)
for _name in ("std", "var", "var_mean", "std_mean"):
    add(f"torch.{_name}", lambda x, name=_name: getattr(torch, name)(x, 1), X)
add("torch.cov", torch.cov, X, expected={"compiled": UNCOMPILED})
add("torch.fft.rfft", lambda x: torch.fft.irfft(torch.fft.rfft(x).square()), X)
add("torch.linalg.vector_norm", lambda x: linalg.vector_norm(x, dim=1), X)
add("torch.linalg.matrix_norm: nuclear", lambda x: linalg.matrix_norm(x, "nuc"), X)
add("torch.linalg.solve", lambda a, b: linalg.solve(_positive_definite(a), b), SQUARE, X)
add("torch.linalg.solve: vector", lambda a, b: linalg.solve(_positive_definite(a), b), SQUARE, (3,))
for _name in ("inv", "cholesky", "slogdet", "det", "eigvalsh", "svdvals", "pinv", "qr"):
    add(
        f"torch.linalg.{_name}",
        lambda x, name=_name: getattr(linalg, name)(_positive_definite(x)),
        SQUARE,
    )
add("torch.linalg.solve_ex", lambda a, b: linalg.solve_ex(_positive_definite(a), b), SQUARE, X)
add("torch.linalg.tensorsolve", linalg.tensorsolve, SQUARE, (3,), expected={"forward": REFUSED})
add("torch.linalg.householder_product", linalg.householder_product, (4, 3), (2,))
add("torch.dist", torch.dist, X, X)
add("torch.select_scatter", lambda x, row: torch.select_scatter(x, row, 0, -1), X, (4,))
add("torch.logdet", lambda x: torch.logdet(_positive_definite(x)), SQUARE)
add("torch.linalg.matrix_exp", linalg.matrix_exp, SQUARE)
add("torch.randn_like", lambda x: x * torch.randn_like(x), X, random=True)
add("torch.bernoulli", lambda x: x * torch.bernoulli(x.detach().sigmoid()), X, random=True)
add("torch.randperm", lambda x: x[torch.randperm(3)], X, random=True)
add("Normal: log_prob", lambda m, s, x: distributions.Normal(m, s.exp(), True).log_prob(x), X, X, X)
add("Normal: rsample", lambda m, s: distributions.Normal(m, s.exp()).rsample(), X, X, random=True)
add(
    "Categorical: log_prob", lambda x, y: distributions.Categorical(logits=x).log_prob(y), X, LABELS
)
add("x[indices]", lambda x, y: x[torch.arange(3), y], X, LABELS)
add("x[mask] = number", _masked_write, X)
add("x[mask]", lambda x: x[x > 0].sum(), X, expected=LOOPED)
add("x.item()", lambda x: x * x.argmax().item(), X, expected=LOOPED)
add("torch.zeros(...)[i] = x", _filled, X)
