"""Robust federated learning on MNIST, as in the README of ByzFL: 97.33% after 1000 steps.

Run with `python -m bench.reproduce.robust --data DIR`. Three honest clients send a running mean of
their gradients, and a fourth sends -3 times the mean of those.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from tqdm import trange

import diffparams as dp
from bench.models import Batch, cross_entropy, mlp
from bench.reproduce import mnist
from diffparams._tools.demo import data

HONEST, BATCH, MOMENTUM, CLIP = 3, 25, 0.9, 2.0


def dirichlet_split(labels: Tensor) -> list[Tensor]:
    shares = torch.distributions.Dirichlet(torch.full((HONEST,), 0.5)).sample((10,))
    owners = torch.multinomial(shares[labels], 1)[:, 0]
    return [(owners == client).nonzero()[:, 0] for client in range(HONEST)]


def aggregated(rows: Tensor) -> Tensor:
    """Clip; replace each row by the mean of its nearest three; take the trimmed mean."""
    rows = rows * (CLIP / rows.norm(dim=1, keepdim=True)).clamp(max=1)
    near = torch.cdist(rows, rows).topk(HONEST, largest=False).indices
    mixed = rows.new_zeros(len(rows), len(rows)).scatter(1, near, 1 / HONEST) @ rows
    return (mixed.sum(0) - mixed.amax(0) - mixed.amin(0)) / (len(rows) - 2)


def accuracies(training: Batch, test: Batch, steps: int) -> list[float]:
    """On the test set, after each of the last three tenths of the steps."""
    (x, y), (x_test, y_test) = (((x - 0.1307) / 0.3081, y) for x, y in (training, test))
    blocks = [(nn.Conv2d(a, b, 5), nn.ReLU(), nn.MaxPool2d(2)) for a, b in [(1, 20), (20, 50)]]
    images = nn.Unflatten(1, (1, 28, 28))
    net = nn.Sequential(images, *blocks[0], *blocks[1], nn.Flatten(), *mlp(800, 500, 10))
    optimizer = torch.optim.SGD(net.parameters(), 0.1, weight_decay=1e-4)
    owned, unravel, found = dirichlet_split(y), dp.ravel(net)[1], []
    sent = torch.zeros(HONEST + 1, len(dp.functional(net).flat()))
    for step in trange(1, steps + 1, disable=None):
        picked = torch.stack([own[torch.randint(len(own), (BATCH,))] for own in owned])
        grads = dp.client_grads(cross_entropy, net, (x[picked], y[picked])).flat()
        sent[HONEST] = -3 * sent[:HONEST].lerp_(grads, 1 - MOMENTUM).mean(0)
        optimizer.zero_grad()
        dp.accumulate(net, unravel(aggregated(sent)).params)
        optimizer.step()
        if step % max(1, steps // 10) == 0 and step > 0.7 * steps:
            found.append(mnist.accuracy(net, (x_test, y_test)))
    return found


def main() -> None:
    parser = mnist.parser(__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    with mnist.timed_run(options.seed):
        found = accuracies(*data.mnist(options.data), options.steps)
        print(f"{', '.join(f'{one:.2%}' for one in found)}; published 97.33% at the end")


if __name__ == "__main__":
    main()
