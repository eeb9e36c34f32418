"""A federated round on two one-thread ranks, against the same round on one.

Run `python -m bench.distributed` on a machine with two idle cores.
"""

from __future__ import annotations

import argparse
import datetime
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

import diffparams as dp
from bench.models import cross_entropy, mlp

RANKS, WIDTHS, STEPS, BATCH = 2, (784, 128, 10), 5, 32
TARGET, BUDGET_SECONDS = 1.7, 45


def seconds(run: Callable[[], Any]) -> tuple[float, float]:
    """Wall time until the slower rank has finished, and this rank's CPU time."""
    dist.barrier()
    wall, cpu = time.perf_counter(), time.process_time()
    run()
    cpu = time.process_time() - cpu
    dist.barrier()
    return time.perf_counter() - wall, cpu


def traffic(run: Callable[[], Any]) -> tuple[int, int]:
    """The bytes that this rank hands to all-reduces, and to all-gathers."""
    with (
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
    ):
        run()
    reduced, gathered = (sum(c.args[-1].nbytes for c in m.call_args_list) for m in (reduce, gather))
    return reduced, gathered


def measure(rank: int, store: str, clients: int, repeats: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, datetime.timedelta(minutes=5), RANKS, rank)
    torch.manual_seed(0)
    net, sgd, world = mlp(*WIDTHS), dp.updaters.SGD(0.05), dist.group.WORLD
    x = torch.randn(clients, STEPS, BATCH, WIDTHS[0])
    y = torch.randint(WIDTHS[-1], x.shape[:-1])

    def round_of(start: int, stop: int, group: Any = None) -> dict[str, torch.Tensor]:
        batches = dp.per_step((x[start:stop], y[start:stop]))
        return dp.federated_round(cross_entropy, net, sgd, batches, group=group).model.params

    def alone(threads: int, stop: int) -> None:
        if rank == 0:
            torch.set_num_threads(threads)
            round_of(0, stop)
            torch.set_num_threads(1)

    own = clients * rank // RANKS, clients * (rank + 1) // RANKS
    runs = {
        "one rank, one thread": lambda: alone(1, clients),
        "two ranks, one thread each": lambda: round_of(*own, world),
        "one rank, two threads": lambda: alone(2, clients),
        "one client, no group": lambda: alone(1, 1),
        "one client on each rank": lambda: round_of(rank, rank + 1, world),
    }
    torch.testing.assert_close(round_of(*own, world), round_of(0, clients))
    reduced, gathered = traffic(runs["two ranks, one thread each"])
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in runs}
    deadline = time.perf_counter() + BUDGET_SECONDS
    for _ in range(repeats):
        for name, run in runs.items():
            times[name].append(seconds(run))
        late = torch.tensor(int(time.perf_counter() > deadline))
        dist.broadcast(late, 0)
        if late:
            break
    if rank == 0:
        report(times, clients, sum(p.numel() for p in net.parameters()), reduced, gathered)
    dist.destroy_process_group()


def report(
    times: dict[str, list[tuple[float, float]]],
    clients: int,
    size: int,
    reduced: int,
    gathered: int,
) -> None:
    one, two, threaded, bare, joined = ([wall for wall, _ in own] for own in times.values())
    print(
        f"{clients} clients, {STEPS} SGD steps of {BATCH} examples, an MLP of {size:,} parameters. "
        f"Median wall time of {len(one)} interleaved runs:"
    )
    for name, walls in zip(times, (one, two, threaded), strict=False):
        ratios = [base / wall for base, wall in zip(one, walls, strict=True)]
        spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"  {name:<28}{statistics.median(walls) * 1e3:8.0f} ms  {spread}")
    cpu = statistics.median(cpu for _, cpu in times["one rank, one thread"])
    extra = statistics.median(joined) - statistics.median(bare)
    print(f"The target for two ranks is {TARGET}x.")
    print(f"Per client: {cpu / clients * 1e3:.2f} ms of CPU time.")
    print(f"Per round, the group adds {extra * 1e3:.1f} ms of checks and collectives.")
    print(f"Per round and rank: {reduced:,} bytes to all-reduce, {gathered:,} to all-gather.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clients", type=int, default=512, help="default: 512")
    parser.add_argument("--repeats", type=int, default=9, help="default: 9")
    options = parser.parse_args()
    if options.clients < RANKS or options.repeats < 1:
        parser.error(f"--clients must be at least {RANKS}, and --repeats at least 1.")
    with tempfile.TemporaryDirectory() as folder:
        setting = Path(folder, "store").as_uri(), options.clients, options.repeats
        torch.multiprocessing.spawn(measure, setting, nprocs=RANKS)


if __name__ == "__main__":
    main()
