"""Show how the time for each client, step, layer or piece grows with ten times as many."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import diffparams as dp
from bench import harness, machine, models, report
from bench.models import Batch, cross_entropy
from bench.workload import Run

WIDTH, EXAMPLES = 16, 8


class Counts(NamedTuple):
    """The sizes of a job, of which one at a time is made ten times as large."""

    clients: int = 20
    steps: int = 10
    layers: int = 3
    pieces: int = 10


def _net(counts: Counts) -> nn.Module:
    return models.mlp(*[WIDTH] * (counts.layers + 1), activation=nn.Tanh)


def _batch(*leading: int, examples: int = EXAMPLES) -> Batch:
    return torch.randn(*leading, examples, WIDTH), torch.randint(WIDTH, (*leading, examples))


def _over_clients(verb: Callable[..., Any], counts: Counts, **options: Any) -> Run:
    return partial(verb, cross_entropy, _net(counts), _batch(counts.clients), **options)


def _unequal_clients(counts: Counts) -> Run:
    batches = [_batch(examples=1 + index) for index in range(counts.clients)]
    net = _net(counts)
    return lambda: dp.client_grads(cross_entropy, net, dp.clients(batches))


def _round(counts: Counts) -> Run:
    batches = dp.per_step(_batch(counts.clients, counts.steps))
    return partial(dp.federated_round, cross_entropy, _net(counts), dp.updaters.SGD(0.01), batches)


def _unequal_round(counts: Counts) -> Run:
    lengths = [1 + index * counts.steps // counts.clients for index in range(counts.clients)]
    data = [[_batch() for _ in range(length)] for length in lengths]
    job = (cross_entropy, _net(counts), dp.updaters.SGD(0.01))
    return lambda: dp.federated_round(*job, dp.clients([dp.steps(own) for own in data]))


def _maml(counts: Counts) -> Run:
    sets = _batch(counts.clients), _batch(counts.clients)
    job = (cross_entropy, _net(counts), dp.updaters.SGD(0.01), *sets)
    return lambda: dp.maml(*job, steps=counts.steps).losses.mean().backward()


def _adapt(counts: Counts, **options: Any) -> Run:
    batches, held_out = dp.per_step(_batch(counts.steps)), _batch()
    job = (cross_entropy, _net(counts), dp.updaters.Adam(), batches)
    return lambda: cross_entropy(dp.adapt(*job, **options).model, held_out).backward()


def _pieces(counts: Counts) -> Run:
    net, pieces = _net(counts), [_batch() for _ in range(counts.pieces)]

    def run() -> Tensor:
        grads = dp.gradient(cross_entropy, net, dp.micro_batches(pieces)).grads
        return sum(grad.square().sum() for grad in grads.values()).backward()

    return run


JOBS: dict[str, tuple[Callable[[Counts], Run], str]] = {
    "`client_grads`": (partial(_over_clients, dp.client_grads), "clients layers"),
    "`client_grads`, unequal clients": (_unequal_clients, "clients"),
    "`client_stats`": (partial(_over_clients, dp.client_stats, clip=1.0), "clients layers"),
    "`federated_round`": (_round, "clients steps layers"),
    "`federated_round`, unequal clients": (_unequal_round, "clients steps layers"),
    "`maml`": (_maml, "clients steps layers"),
    "`adapt`": (_adapt, "steps layers"),
    "`adapt`, `Checkpoint`": (partial(_adapt, method=dp.methods.Checkpoint()), "steps layers"),
    "`gradient`, differentiated": (_pieces, "layers pieces"),
}
"""How to make each job, and the fields of `Counts` that it depends on."""


def growth(make: Callable[[Counts], Run], field: str, seconds: float) -> float:
    """Return the time for each unit with ten times as many of them, over that time before."""
    small = Counts()
    large = small._replace(**{field: 10 * getattr(small, field)})
    runs = [(harness.Row(str(counts)), make(counts)) for counts in (small, large)]
    for _, run in runs:
        run()
    harness.time_in_turns(runs, torch.device("cpu"), seconds)
    (few, _), (many, _) = runs
    return few.speedup(many) / 10


def lines(seconds: float) -> Iterator[list[str]]:
    """Yield the header, and then a line for each job."""
    yield ["job", *Counts._fields]
    for name, (make, fields) in JOBS.items():
        ratios = {field: growth(make, field, seconds) for field in fields.split()}
        yield [name, *(f"{ratios[f]:.2f}" if f in ratios else "" for f in Counts._fields)]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line."""
    parser = argparse.ArgumentParser(prog="python -m bench.growth", description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.5, help="for a cell (default: 0.5)")
    options = parser.parse_args(argv)
    machine.confine(1, torch.device("cpu"))
    torch.manual_seed(0)
    report.print_table(lines(options.seconds))
    return 0


if __name__ == "__main__":
    sys.exit(main())
