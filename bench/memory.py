"""The peak memory that meta-gradients add, beside that of ordinary training or of a plain loop.

With `--time` it checks every result and takes the times instead, and leaves malloc as it is.
"""

from __future__ import annotations

import argparse
import ctypes
import fnmatch
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import diffparams as dp
from bench import architectures, data_weights, harness, machine, maml, models, peers, report
from bench.workload import Contender, Result, Workload

_M_MMAP_THRESHOLD = -3


def resnet12(tasks: int) -> Workload:
    net, loss, batch = architectures.resnet12()
    job = maml.Job(loss, net, batch(tasks), batch(tasks), steps=1, lr=0.01)

    def in_chunks() -> Result:
        dp.maml(loss, net, dp.updaters.SGD(job.lr), job.support, job.query, backward=True)
        return peers.take_grads(net)

    contenders = {
        "loop": Contender(partial(maml.loop, job)),
        "ours": Contender(lambda: in_chunks),
        "ours-at-once": Contender(partial(maml.ours, job), note="without backward=True"),
    }
    # Rounding decides a few of the ReLUs and maxima, and each one moves the gradient by a step.
    return Workload(f"MAML, ResNet-12, {tasks} tasks, 5-way 1-shot", contenders, tolerance=3e-2)


def long_text() -> Workload:
    job = data_weights.llama_job(2, 1, 1, 1, 2048)
    ids, weights = job.data[0], torch.ones(1, 1)

    def loop() -> Result:
        job.loss(job.net, (ids[0], weights[0])).backward()
        return peers.take_grads(job.net)

    def ours(vmap: bool | None) -> Result:
        grads = dp.client_grads(job.loss, job.net, (ids, weights), vmap=vmap).grads
        return {name: grad[0] for name, grad in grads.items()}

    contenders = {
        "loop": Contender(lambda: loop),
        "ours": Contender(lambda: partial(ours, None)),
        "ours-vmap": Contender(lambda: partial(ours, True)),
    }
    return Workload("client_grads, Llama, 2 layers of 128, one text of 2048 tokens", contenders)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "llama": partial(data_weights.llama, 6, 4, 1, 2, 512),
    "llama-pieces": partial(data_weights.llama, 6, 4, 8, 1, 512),
    "llama-2048": partial(data_weights.llama, 2, 2, 1, 1, 2048),
    "long-text": long_text,
    "wide-slot": partial(data_weights.wide, 1),
    "wide-disk": partial(data_weights.wide, None),
    "distilgpt2": data_weights.distilgpt2,
    "resnet12-4": partial(resnet12, 4),
    "resnet12-16": partial(resnet12, 16),
}


class _Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += "convolution" in func.name()
        return func(*args, **kwargs or {})


def conv4_launches(tasks: int, width: int = 64) -> int:
    """The calls of a convolution's forward or backward kernel in one vectorised MAML gradient.

    It takes two steps, since the tasks share their weights in the first. It runs on the meta
    device, which is treated as an accelerator is.
    """
    layers: list[nn.Module] = []
    for channels in (1, width, width, width):
        norm = nn.BatchNorm2d(width, track_running_stats=False)
        layers += [nn.Conv2d(channels, width, 3, padding=1), norm, nn.ReLU(), nn.MaxPool2d(2)]
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(width, 5)).to("meta")
    images = torch.empty(tasks, 5, 1, 28, 28, device="meta")
    batches = images, torch.empty(tasks, 5, dtype=torch.int64, device="meta")
    run = maml.ours(maml.Job(models.cross_entropy, net, batches, batches, 2, 0.01), vmap=True)
    # The first call also surveys the model.
    run()
    with _Launches() as launches:
        run()
    return launches.count


def _weigh(workload: Workload, names: list[str], calls: int) -> None:
    """The last call counts, as the first also loads torch's kernels."""
    peaks, results = {}, {}
    for name in names:
        contender = workload.contenders[name]
        try:
            run = contender.build()
        except ModuleNotFoundError as error:
            print(f"  {name}: skipped, as {error.name} is not installed")
            continue
        for _ in range(calls):
            results.pop(name, None)
            results[name], peaks[name] = machine.with_peak_bytes(run, torch.device("cpu"))
        line = f"  {name}: {peaks[name] / 1e6:.0f} MB"
        if name != workload.baseline and workload.baseline in peaks:
            line += f", {peaks[name] / peaks[workload.baseline]:.2f} x {workload.baseline}"
        if name != workload.reference and workload.reference in results:
            error = harness.relative_error(
                results[name], contender.expect(results[workload.reference])
            )
            line += f", {error:.0e} from {workload.reference}"
        print(line, flush=True)


def main(workloads: dict[str, Callable[[], Workload]] = WORKLOADS, name: str = "memory") -> None:
    """The command line of the module with this name."""
    known = [*workloads, *["conv4"] * (workloads is WORKLOADS)]
    parser = argparse.ArgumentParser(prog=f"python -m bench.{name}", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="workload", help=f"{', '.join(known)} (default: all)")
    add("--only", default="*", metavar="NAMES", help="contenders to run, such as 'training,ours*'")
    add("--calls", type=int, default=2, help="of each contender, for its memory (default: 2)")
    add("--time", type=float, metavar="SECONDS", help="time each workload for about so long")
    options = parser.parse_args()
    if unknown := [name for name in options.workloads if name not in known]:
        parser.error(f"there is no workload {unknown[0]!r}. Choose from {', '.join(known)}.")
    torch.set_num_threads(1)
    if options.time is None:
        # As MALLOC_MMAP_THRESHOLD_=65536: a freed tensor's pages go back to the system at once.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**16)
    else:
        machine.confine(1, torch.device("cpu"))
    for name in options.workloads or known:
        torch.manual_seed(0)
        if name == "conv4":
            counts = (f"{conv4_launches(tasks)} for {tasks}" for tasks in (1, 8, 32))
            print(f"conv4: convolutions launched by the number of tasks: {', '.join(counts)}")
            continue
        workload, patterns = workloads[name](), options.only.split(",")
        names = [n for n in workload.contenders if any(fnmatch.fnmatch(n, p) for p in patterns)]
        if options.time is None:
            print(f"{name}: {workload.description}", flush=True)
            _weigh(workload, names, options.calls)
        elif names:
            rows = harness.measure(workload, names, torch.device("cpu"), options.time)
            print(report.table(name, report.summary(workload, rows)), flush=True)


if __name__ == "__main__":
    main()
