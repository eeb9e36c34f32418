"""A hypernetwork learns Split MNIST's five tasks in turn, and keeps them: 99.72%, the task given.

Run with `python -m bench.reproduce.hypernetwork --data DIR`. The settings are those of the small
MLP in `probabilistic/prob_mnist` of github.com/chrhenning/posterior_replay_cl. The test set is
scored once.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

import diffparams as dp
from bench.models import Batch, mlp
from bench.reproduce import mnist
from diffparams._tools.demo import data

TASKS, CHUNK, EMBEDDING = 5, 8000, 32
LR, BATCH, BETA = 5e-4, 32, 10.0


class ChunkedHypernetwork(nn.Module):
    """Makes a task's weights a chunk at a time, from embeddings of the task and of the chunk."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.tasks = nn.Parameter(torch.randn(TASKS, EMBEDDING))
        self.chunks = nn.Parameter(0.1 * torch.randn(math.ceil(size / CHUNK), EMBEDDING))
        self.body = mlp(2 * EMBEDDING, 10, 10, 10, 10, CHUNK)
        for layer in self.body:
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)

    def forward(self, count: int) -> Tensor:
        """Return the weights of the first `count` tasks, as `[count, size]`."""
        pairs = torch.broadcast_tensors(self.chunks, self.tasks[:count, None])
        return self.body(torch.cat(pairs, -1)).flatten(1)[:, : self.size]


def task_data(images: Batch, task: int) -> Batch:
    """The digits `2 * task` and `2 * task + 1`, with the labels 0 and 1."""
    x, y = images
    chosen = y // 2 == task
    return x[chosen], y[chosen] % 2


def head(logits: Tensor, task: int) -> Tensor:
    return logits[:, 2 * task : 2 * task + 2]


def used_weights(model: dp.Model) -> Tensor:
    """For each task, a vector with ones at the body's weights and at those of its own head."""
    own_outputs = torch.eye(TASKS).repeat_interleave(2, dim=1)
    ones = model.unflatten(torch.ones_like(model.flat()))
    heads = {"4.weight": own_outputs[:, :, None].expand(-1, -1, 100), "4.bias": own_outputs}
    return ones.replace(params=heads).flat()


def train(model: dp.Model, images: Batch, steps: int) -> ChunkedHypernetwork:
    hypernet = ChunkedHypernetwork(len(model.flat()))
    used = used_weights(model)
    for task in range(TASKS):
        x, y = task_data(images, task)
        earlier = hypernet(task).detach()
        optimizer = torch.optim.Adam(hypernet.parameters(), LR)
        for _ in trange(steps, desc=f"task {task}", disable=None):
            rows = torch.randint(len(x), (BATCH,))
            vectors = hypernet(task + 1)
            logits = head(model.unflatten(vectors[task])(x[rows]), task)
            drift = (used[:task] * (vectors[:task] - earlier)).square().sum() / max(task, 1)
            optimizer.zero_grad()
            (len(x) * F.cross_entropy(logits, y[rows]) + BETA * drift).backward()
            optimizer.step()
    return hypernet


@torch.no_grad()
def accuracies(model: dp.Model, hypernet: ChunkedHypernetwork, images: Batch) -> list[float]:
    scores = []
    for task, member in enumerate(model.unflatten(hypernet(TASKS))):
        x, y = task_data(images, task)
        scores.append((head(member(x), task).argmax(1) == y).float().mean().item())
    return scores


def main() -> None:
    parser = mnist.parser(__doc__)
    parser.add_argument("--steps", type=int, default=5000, help="for each task")
    options = parser.parse_args()
    training, test = data.mnist(options.data)
    with mnist.timed_run(options.seed):
        model = dp.functional(mlp(784, 100, 100, 2 * TASKS))
        scores = accuracies(model, train(model, training, options.steps), test)
        each = ", ".join(f"{score:.2%}" for score in scores)
        print(f"test accuracy {sum(scores) / TASKS:.2%} ({each}); published 99.72%")


if __name__ == "__main__":
    main()
