"""Compare K-FAC's blocks with those of curvlinops, in float64.

Needs `pip install curvlinops-for-pytorch`. Exits with status 1 if they differ.
"""

from __future__ import annotations

import sys

import torch
from curvlinops import KFACLinearOperator
from torch import Tensor, nn

import diffparams as dp


def error(net: nn.Module, x: Tensor, y: Tensor) -> float:
    """The relative difference between the two matrices, each applied to the same vectors."""
    criterion, params = nn.CrossEntropyLoss(), dict(net.named_parameters())
    options = {"fisher_type": "empirical", "separate_weight_and_bias": False}
    theirs = KFACLinearOperator(net, criterion, list(params.values()), [(x, y)], **options)
    vectors = {name: torch.randn_like(param) for name, param in params.items()}
    expected = dict(zip(params, theirs @ list(vectors.values()), strict=True))

    optimizer = dp.KFAC(net, 0.0)
    optimizer.step(lambda: criterion(net(x), y).backward())
    blocks = optimizer.state_dict()["blocks"]
    assert 2 * len(blocks) == len(params)

    def joined(tensors: dict[str, Tensor], block: dict) -> Tensor:
        return torch.cat([tensors[block["weight"]].flatten(1), tensors[block["bias"]][:, None]], 1)

    errors = []
    for block in blocks:
        (a,), (g,) = block["factors"]
        wanted = joined(expected, block)
        errors.append(((g @ joined(vectors, block) @ a - wanted).norm() / wanted.norm()).item())
    return max(errors)


def main() -> int:
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    convolutions = nn.Conv2d(2, 3, 3, padding=1), nn.Tanh(), nn.Conv2d(3, 4, 2, stride=2)
    cases = {
        "linear": (nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 3)), (5,)),
        "sequence": (nn.Sequential(nn.Linear(5, 2), nn.Flatten(), nn.Linear(8, 3)), (4, 5)),
        "conv": (nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(36, 3)), (2, 6, 6)),
    }
    errors = {
        name: error(net, torch.randn(16, *shape), torch.randint(3, (16,)))
        for name, (net, shape) in cases.items()
    }
    for name, value in errors.items():
        print(f"{name:<9} relative error {value:.1e}")
    return int(not all(value < 1e-10 for value in errors.values()))


if __name__ == "__main__":
    sys.exit(main())
