"""Clipped, noised SGD on MNIST, with the settings of Opacus' example: 94.63 +- 0.34%.

Run with `python -m bench.reproduce.clipped_sgd --data DIR`. The test set is scored once.
"""

from __future__ import annotations

import torch
from torch import nn
from tqdm import trange

import diffparams as dp
from bench.models import Batch, cross_entropy, mlp
from bench.reproduce import mnist
from diffparams._tools.demo import data

LR, CLIP, NOISE, BATCH = 0.25, 1.5, 1.3, 240


def train(x: torch.Tensor, y: torch.Tensor, epochs: float) -> nn.Module:
    net = nn.Sequential(
        *(nn.Conv2d(1, 16, 8, 2, padding=3), nn.ReLU(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.MaxPool2d(2, 1)),
        *(nn.Flatten(), *mlp(512, 32, 10)),
    )
    optimizer = torch.optim.SGD(net.parameters(), LR)
    for _ in trange(round(epochs * len(x) / BATCH), disable=None):
        chosen = torch.rand(len(x)) < BATCH / len(x)
        examples = x[chosen, None], y[chosen, None]
        total = dp.client_stats(cross_entropy, net, examples, clip=CLIP).sum
        noisy = {k: (g + NOISE * CLIP * torch.randn_like(g)) / BATCH for k, g in total.items()}
        optimizer.zero_grad()
        dp.accumulate(net, noisy)
        optimizer.step()
    return net


def _normalised(images: Batch) -> Batch:
    return ((images[0] - 0.1307) / 0.3081).view(-1, 1, 28, 28), images[1]


def main() -> None:
    parser = mnist.parser(__doc__)
    parser.add_argument("--epochs", type=float, default=15)
    options = parser.parse_args()
    training, test = map(_normalised, data.mnist(options.data))
    with mnist.timed_run(options.seed):
        score = mnist.accuracy(train(*training, options.epochs), test)
        print(f"test accuracy {score:.2%}; published 94.63 +- 0.34%")


if __name__ == "__main__":
    main()
