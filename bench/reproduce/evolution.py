"""A low-rank evolution strategy trains an MLP on MNIST with no backward pass: about 97.3%.

Run with `python -m bench.reproduce.evolution --data DIR`. The method is EGGROLL (Sarkar et al.
2025, arXiv 2511.16652), with the settings of github.com/zahlmann/eggroll_mnist at 5e5ba83. That
runs its members in bfloat16, which many CPUs only emulate, so ours run in float32. The test set is
scored after each epoch, and nothing is chosen by it.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import diffparams as dp
from bench.models import Batch
from bench.reproduce import mnist
from diffparams._tools.demo import data

BATCH, TEMPERATURE = 128, 2.0
LR, LR_DECAY = 0.012, 0.88
SIGMA, SIGMA_DECAY = 0.028, 0.998


class GELU(nn.Module):
    """GELU's usual approximation by `tanh`, written with a sigmoid, which is quicker on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(x * (1.5957691 + 0.0713548 * x * x))


def make_net() -> nn.Module:
    layers = [nn.Linear(a, b, bias=False) for a, b in [(784, 128), (128, 128), (128, 10)]]
    for layer in layers:
        nn.init.orthogonal_(layer.weight)
    return nn.Sequential(layers[0], GELU(), layers[1], GELU(), layers[2])


def loss(net: nn.Module, batch: Batch) -> Tensor:
    x, y = batch
    return F.cross_entropy(net(x) / TEMPERATURE, y)


@torch.no_grad()
def generation(net: nn.Module, batch: Batch, pairs: int, lr: float, sigma: float) -> None:
    """Score `pairs` changes of rank 1 and their opposites, and move towards the better ones."""
    noise = {
        name: (torch.randn(pairs, len(weight)), torch.randn(pairs, weight.shape[1]))
        for name, weight in net.named_parameters()
    }
    model = dp.functional(net)

    def losses(scale: float) -> Tensor:
        changes = {
            name: dp.LowRank(scale * left[:, :, None], right[:, None])
            for name, (left, right) in noise.items()
        }
        return dp.evaluate(loss, model.add(changes), dp.shared(batch), compile=True)

    gains = losses(-sigma) - losses(sigma)
    scores = (gains - gains.mean()) / (gains.std(correction=0) + 1e-8)
    for name, (left, right) in noise.items():
        net.get_parameter(name).add_((left.T * scores) @ right, alpha=lr / (2 * sigma * pairs))


def train(net: nn.Module, images: Batch, pairs: int, epochs: int) -> Iterator[int]:
    """Train `net` in place, and yield the number of each epoch when it ends."""
    x, y = images
    for epoch in range(epochs):
        lr = LR * LR_DECAY**epoch
        sigma = SIGMA * SIGMA_DECAY**epoch
        for rows in tqdm(torch.randperm(len(x)).split(BATCH), leave=False, disable=None):
            generation(net, (x[rows], y[rows]), pairs, lr, sigma)
        yield epoch + 1


def main() -> None:
    parser = mnist.parser(__doc__)
    parser.add_argument("--pairs", type=int, default=5000)
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()
    training, test = data.mnist(options.data)
    with mnist.timed_run(options.seed):
        net = make_net()
        for epoch in train(net, training, options.pairs, options.epochs):
            print(f"epoch {epoch}: test accuracy {mnist.accuracy(net, test):.2%}", flush=True)
        print("published: about 97.3% after 10 epochs")


if __name__ == "__main__":
    main()
