"""Time each verb on real models against a careful user's loop, and on both sides of its plan."""

from __future__ import annotations

import argparse
import contextlib
import copy
import fnmatch
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import diffparams as dp
from bench import harness, machine, report
from bench.architectures import NAMED, OTHERS, Case
from bench.workload import Contender, Result, Run, Workload

LR, MOMENTUM, STEPS = 0.01, 0.9, 2
CLIENTS = {"grads": 8, "round": 6, "maml": 3, "graph": 3}


class Job(NamedTuple):
    """`finish` makes the loop's result of ours, and is timed with it; `read` is not timed."""

    loop: Run
    ours: partial
    finish: Callable[[Any], Result]
    read: Callable[[Result], Result] = dict


def _trainable(net: nn.Module) -> dict[str, Tensor]:
    return {name: param for name, param in net.named_parameters() if param.requires_grad}


def gradients(case: Case, count: int) -> Job:
    (net, loss, _), batches, params = case, case.batch(count), _trainable(case.net)

    def loop() -> Result:
        stacked = {name: param.new_empty(count, *param.shape) for name, param in params.items()}
        for index, batch in enumerate(zip(*batches, strict=True)):
            grads = torch.autograd.grad(loss(net, batch), [*params.values()])
            for rows, grad in zip(stacked.values(), grads, strict=True):
                rows[index] = grad
        return stacked

    return Job(loop, partial(dp.client_grads, loss, net, batches), lambda found: found.grads)


def fedavg(case: Case, count: int) -> Job:
    (net, loss, _), batches, initial = case, case.batch(count, STEPS), _trainable(case.net)
    frozen = {id(param): param for param in net.parameters() if not param.requires_grad}
    worker = copy.deepcopy(net, frozen)
    start = {name: t.detach() for name, t in (initial | dict(net.named_buffers())).items()}
    own = {
        name: t.detach() for name, t in (_trainable(worker) | dict(worker.named_buffers())).items()
    }

    def loop() -> Result:
        mean = {name: torch.zeros_like(t) for name, t in own.items() if t.is_floating_point()}
        for client in zip(*batches, strict=True):
            for name, tensor in own.items():
                tensor.copy_(start[name])
            optimizer = torch.optim.SGD(_trainable(worker).values(), LR, MOMENTUM)
            for batch in zip(*client, strict=True):
                loss(worker, batch).backward()
                optimizer.step()
                optimizer.zero_grad()
            for name, total in mean.items():
                total.add_(own[name], alpha=1 / count)
        return mean

    sgd = dp.updaters.SGD(LR, MOMENTUM)
    ours = partial(dp.federated_round, loss, net, sgd, dp.per_step(batches))

    def change(state: Result) -> Result:
        # The loop's own mean rounds a weight by more than a small gradient moves it.
        return {"all": torch.cat([(state[name] - start[name]).flatten() for name in initial])}

    return Job(loop, ours, lambda found: found.model.params, change)


def _without_cudnn_recurrence(net: nn.Module) -> contextlib.AbstractContextManager[None]:
    if any(isinstance(module, nn.RNNBase) for module in net.modules()):
        return torch.backends.cudnn.flags(enabled=False)
    return contextlib.nullcontext()


def meta_gradient(case: Case, count: int, *, keep: bool = False) -> Job:
    """The loop takes each task's backward pass at once; with `keep`, one for all at the end."""
    (net, loss, _), params = case, _trainable(case.net)
    support, query = case.batch(count), case.batch(count)

    def taken() -> Result:
        grads = {name: param.grad for name, param in params.items()}
        net.zero_grad()
        return grads

    def losses() -> Iterator[Tensor]:
        for first, second in zip(zip(*support, strict=True), zip(*query, strict=True), strict=True):
            # Neither the fused attention nor cuDNN's recurrent layers have a second derivative.
            with sdpa_kernel(SDPBackend.MATH), _without_cudnn_recurrence(net):
                grads = torch.autograd.grad(loss(net, first), [*params.values()], create_graph=True)
            adapted = {n: p - LR * g for (n, p), g in zip(params.items(), grads, strict=True)}

            def call(*args: Any, adapted: Result = adapted, **kwargs: Any) -> Any:
                return torch.func.functional_call(net, adapted, args, kwargs)

            yield loss(call, second) / count

    def loop() -> Result:
        for value in [sum(losses())] if keep else losses():
            value.backward()
        return taken()

    def backward(found: dp.Tasks) -> Result:
        found.losses.mean().backward()
        return taken()

    return Job(loop, partial(dp.maml, loss, net, dp.updaters.SGD(LR), support, query), backward)


VERBS = {
    "grads": gradients,
    "round": fedavg,
    "maml": meta_gradient,
    "graph": partial(meta_gradient, keep=True),
}


def workload(job: Job, choices: Sequence[bool | None]) -> Workload:
    """The loop, and our call with each of these values of `vmap`."""
    contenders = {"loop": Contender(lambda: job.loop, read=job.read)}
    for vmap in choices:
        run = partial(lambda vmap: job.finish(job.ours(vmap=vmap)), vmap)
        contenders[f"ours, vmap={vmap}"] = Contender(lambda run=run: run, read=job.read)
    # In a deep network rounding decides some ReLUs another way, and training spreads that.
    return Workload("", contenders, tolerance=0.05)


def _on(device: torch.device, case: Case) -> Case:
    def batch(*leading: int) -> tuple[Tensor, ...]:
        return tuple(tensor.to(device) for tensor in case.batch(*leading))

    return Case(case.net.to(device), case.loss, batch)


def _measure(
    job: Job, choices: Sequence[bool | None], device: torch.device, seconds: float
) -> tuple[list[str], bool]:
    """The cells of a job's line, and whether all our results were right."""
    plan, found = dp.explain(job.ours.func, *job.ours.args), workload(job, choices)
    loop, *ours = harness.measure(found, list(found.contenders), device, seconds)
    cells = [f"chunks of {plan.chunk_size}" if plan.vectorised else "loop"]
    cells.append(f"{loop.peak_bytes / 1e6:.0f}")
    cells.append(f"{(ours[0].peak_bytes or 0) / 1e6:.0f}")
    for row in ours:
        star = "\\*" * (len(row.samples) < 3)
        cells.append(
            f"{loop.speedup(row):.2f}{star}" if row.samples else f"{row.status}: {row.note}"
        )
    return cells, all(row.status == "ok" for row in ours)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line. The status is 1 if a result differs from the plain loop's."""
    known = NAMED | OTHERS
    parser = argparse.ArgumentParser(prog="python -m bench.planner", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=list(NAMED), help=f"patterns of {', '.join(known)}")
    add("--verbs", nargs="+", default=list(VERBS), choices=VERBS)
    add("--clients", type=int, help=f"how many (default: {CLIENTS})")
    add("--both", action="store_true", help="also time vmap=True and vmap=False")
    add("--seconds", type=float, default=5, help="to time each job (default: 5)")
    add("--memory", action="store_true", help="free memory at once: exact peaks, but slow times")
    add("--device", default="cpu", type=torch.device, help="a torch device (default: cpu)")
    options, right = parser.parse_args(argv), True
    device = options.device
    names = [name for name in known if any(fnmatch.fnmatch(name, p) for p in options.models)]
    if not names:
        parser.error(f"there is no such model. Choose from {', '.join(known)}.")
    machine.confine(1, device, tf32=True)
    if options.memory:
        machine.free_at_once()
    choices = [None, True, False] if options.both else [None]
    times = ["our time over the loop's", *(f"with `vmap={vmap}`" for vmap in choices[1:])]
    report.print_table(
        [["model", "job", "plan", "the loop's MB", "our MB", *times]], text_columns=3
    )
    for name in names:
        torch.manual_seed(0)
        case = _on(device, known[name]())
        for verb in options.verbs:
            try:
                job = VERBS[verb](case, options.clients or CLIENTS[verb])
                cells, is_right = _measure(job, choices, device, options.seconds)
            except Exception as error:
                cells, is_right = [f"failed: {type(error).__name__}: {error}"], False
            right &= is_right
            print(f"| {' | '.join([name, verb, *cells])} |", flush=True)
    return int(not right)


if __name__ == "__main__":
    sys.exit(main())
