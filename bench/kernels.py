"""Count the kernels that a warm call launches on the simulated device, and the host's waits."""

from __future__ import annotations

import argparse
import collections
import copy
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

import diffparams as dp
from bench import architectures, maml, models, per_client, report
from bench.architectures import Case
from bench.survey.registry import Size, Subject
from bench.workload import Run
from bench.workloads import clipped_sums, language, rounds
from tests.device import simulated

STEPS = 3


def _decoder() -> Case:
    def batch(*leading: int) -> tuple[torch.Tensor, ...]:
        return tuple(torch.randint(100, (*leading, 2, 16)) for _ in range(2))

    return Case(language.decoder(layers=2, width=64, tokens=100), language.next_token_loss, batch)


def _convnet() -> Case:
    return architectures.fedcnn(count=4, width=4)


MODELS = {
    "mlp": Size(lambda: architectures.labelled(models.mlp(784, 200, 200, 10), 16, (784,)), 16),
    "convnet": Size(_convnet, 16),
    "decoder": Size(_decoder, 8),
}


def _gradients(subject: Subject) -> dict[str, Run]:
    job = (subject.loss, subject.net, subject.batch(subject.clients))
    forms = {"ours": per_client.ours, "vmap": per_client.raw_vmap, "loop": per_client.loop}
    return {name: build(*job) for name, build in forms.items()}


def _clipped_sum(subject: Subject) -> dict[str, Run]:
    job = (subject.net, subject.batch(subject.clients), subject.loss)
    forms = {"ours": clipped_sums.ours, "vmap": clipped_sums.raw_vmap, "loop": clipped_sums.loop}
    return {name: build(*job) for name, build in forms.items()}


def _stats(subject: Subject, **options: object) -> dict[str, Run]:
    batches = subject.batch(subject.clients)
    return {"ours": partial(dp.client_stats, subject.loss, subject.net, batches, **options)}


def _meta_gradient(subject: Subject) -> dict[str, Run]:
    support, query = subject.batch(subject.clients), subject.batch(subject.clients)
    job = maml.Job(subject.loss, subject.net, support, query, STEPS, lr=0.01)
    return {"ours": maml.ours(job), "vmap": maml.raw_vmap(job, False), "loop": maml.loop(job)}


def _round(subject: Subject) -> dict[str, Run]:
    job = (subject.net, subject.batch(subject.clients, STEPS), subject.loss)
    forms = {"ours": rounds.ours, "vmap": rounds.raw_vmap, "loop": rounds.loop}
    return {name: build(*job) for name, build in forms.items()}


def _training(subject: Subject, rule: str, **options: float) -> dict[str, Run]:
    """Compare `adapt` with no graph and `torch.optim`, as the loop."""
    updater = getattr(dp.updaters, rule)(**options)
    batch, worker = subject.batch(), copy.deepcopy(subject.net)
    train = partial(dp.adapt, subject.loss, subject.net, updater, batch, steps=STEPS)

    def loop() -> nn.Module:
        optimizer = getattr(torch.optim, rule)(worker.parameters(), foreach=True, **options)
        for _ in range(STEPS):
            subject.loss(worker, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        return worker

    return {"ours": torch.no_grad()(train), "loop": loop}


JOBS: dict[str, Callable[[Subject], dict[str, Run]]] = {
    "client_grads": _gradients,
    "clip": _clipped_sum,
    "clip-each": lambda subject: _stats(subject, clip=dict.fromkeys(subject.params, 0.1)),
    "sketch": partial(_stats, sketch=dp.Sketch(4096)),
    "maml": _meta_gradient,
    "round": _round,
    "adam": partial(_training, rule="Adam"),
    "momentum": partial(_training, rule="SGD", momentum=0.9),
}


class Counts(NamedTuple):
    """The ops that one call has launched, and those at which the host has waited."""

    launches: list[object]
    waits: list[object]


def count(job: str, model: str, form: str) -> Counts | None:
    """Count a warm call of a job's "ours", "vmap" or "loop". Return None if it has no such form."""
    torch.manual_seed(0)
    run = JOBS[job](MODELS[model].subject(torch.device("sim", 0))).get(form)
    if run is None:
        return None
    # The device's thread for backward passes could outlive Python, and abort the process.
    with warnings.catch_warnings(action="ignore"), torch.autograd.set_multithreading_enabled(False):
        run()
        simulated.launches.clear()
        simulated.waits.clear()
        run()
    return Counts(list(simulated.launches), list(simulated.waits))


def _row(job: str, model: str) -> list[str]:
    ours, vmap, loop = (count(job, model, form) for form in ("ours", "vmap", "loop"))
    cells = [str(len(counts.launches)) if counts else "" for counts in (ours, vmap, loop)]
    ratio = f"{len(ours.launches) / len(vmap.launches):.2f}" if vmap else ""
    return [f"{job}, {model}", *cells, ratio, str(len(ours.waits))]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line."""
    parser = argparse.ArgumentParser(prog="python -m bench.kernels", description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--ops", action="store_true", help="also list our calls' ops")
    options = parser.parse_args(argv)
    simulated.install()
    cases = [(job, model) for job in options.jobs for model in options.models]
    header = ["job", "ours", "vmap", "loop", "ours over vmap", "our waits"]
    print(report.markdown([header, *(_row(*case) for case in cases)]))
    for case in cases if options.ops else ():
        for name, ops in count(*case, "ours")._asdict().items():
            tally = collections.Counter(str(op).removeprefix("aten.") for op in ops)
            print(*case, name, ", ".join(f"{op} {n}" for op, n in tally.most_common()))
    return 0


if __name__ == "__main__":
    sys.exit(main())
