"""What a job of the survey is, and the models that each job is run on."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor, nn

from bench import architectures, models
from bench.architectures import Case
from bench.peers import Loss
from bench.workload import Run

Params = Mapping[str, Tensor]


class Subject(NamedTuple):
    """A model with its loss, and how many clients the verbs over clients get."""

    net: nn.Module
    loss: Loss
    make_batch: Callable[..., Any]
    clients: int
    device: torch.device

    def batch(self, *leading: int) -> Any:
        """Return a stack of random batches with these leading axes."""
        return optree.tree_map(lambda tensor: tensor.to(self.device), self.make_batch(*leading))

    @property
    def params(self) -> dict[str, Tensor]:
        return dict(self.net.named_parameters())

    def loss_at(self, params: Params, batch: Any) -> Tensor:
        """Return the loss with other weights, as a user of `torch.func` writes it."""
        return self.loss(lambda x: torch.func.functional_call(self.net, params, x), batch)


class Size(NamedTuple):
    """A model and a number of clients. `target` is the most time over plain torch's."""

    make: Callable[[], Case]
    clients: int
    target: float = 1.5

    def subject(self, device: torch.device) -> Subject:
        net, loss, make_batch = self.make()
        return Subject(net.to(device), loss, make_batch, self.clients, device)


def _mlp(*widths: int, examples: int) -> Case:
    net = models.mlp(*widths, activation=nn.Tanh)
    return architectures.labelled(net, examples, widths[:1], widths[-1])


SIZES = {
    "small": Size(lambda: _mlp(8, 40, 40, 4, examples=10), clients=25, target=1.5),
    "large": Size(lambda: _mlp(784, 512, 512, 10, examples=256), clients=4, target=1.1),
    "cnn": Size(lambda: architectures.fedcnn(count=4, width=4), clients=8, target=1.5),
    "transformer": Size(lambda: architectures.transformer(32, 2, 16), clients=8, target=1.5),
    "deep": Size(lambda: _mlp(*[32] * 31, examples=10), clients=8, target=1.5),
}


class Comparison(NamedTuple):
    """Our call, and the ways to do its job in plain torch. All return the same tensors.

    Attributes:
        ours: It takes the keyword `compile` if `compiles` is true.
        plain: By name. The quickest counts.
    """

    ours: Callable[..., Any]
    plain: Mapping[str, Run]


class Job(NamedTuple):
    """A function that sets up a `Comparison`, and whether our call can be compiled."""

    build: Callable[[Subject], Comparison]
    compiles: bool


JOBS: dict[str, Job] = {}
"""By `function/interface`. A name such as `stack+unstack` covers several functions."""

NOT_TIMED = {
    "check": "a diagnosis, which runs plain torch itself",
    "explain": "it only plans",
    "smoothness": "it calls the user's function three times",
    "KFAC": "see bench.kfac_mnist",
    "PES": "see the workload `methods`",
}
"""The public callables that have no counterpart in a few lines of torch."""


def job(name: str, *, compiles: bool = False) -> Callable[[Callable[..., Comparison]], Any]:
    """Add the decorated function to `JOBS`."""

    def register(build: Callable[..., Comparison]) -> Callable[..., Comparison]:
        JOBS[name] = Job(build, compiles)
        return build

    return register
