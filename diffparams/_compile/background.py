"""`compile="background"`: another process fills the cache on disk, while traced ops run here.

A thread would not do: torch's compiler patches classes for the whole process while it works.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Final, Literal

import torch
from torch import Tensor, fx

NAME: Final = "background"
Compile = bool | Literal["background"]
_IDLE_SECONDS = 5
"""After so long without a graph, the other process ends."""

_jobs: queue.SimpleQueue[tuple[str, threading.Event]] = queue.SimpleQueue()
_tickets: dict[str, threading.Event] = {}
_feeder: list[threading.Thread] = []
_lock = threading.Lock()


def ticket(graph: fx.GraphModule, inputs: Sequence[Tensor], results: int) -> threading.Event:
    """It is set once the other process is done with the graph, whether or not that went well."""
    job = {
        "code": graph.code,
        "inputs": [(t.shape, t.stride(), str(t.dtype), str(t.device)) for t in inputs],
        "results": results,
        "is_backward": graph.meta.get("is_backward"),
        "threads": torch.get_num_threads(),
        "dtype": str(torch.get_default_dtype()),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }
    with _lock:
        if (line := json.dumps(job)) not in _tickets:
            _tickets[line] = threading.Event()
            _jobs.put((line, _tickets[line]))
            _start_feeder()
        return _tickets[line]


def _start_feeder() -> None:
    if not (_feeder and _feeder[0].is_alive()):
        _feeder[:] = [threading.Thread(target=_feed, name="diffparams-compile", daemon=True)]
        _feeder[0].start()


def _feed() -> None:
    """If the other process fails or cannot start, a job's caller compiles the graph after all."""
    line, done = _jobs.get()
    try:
        with contextlib.suppress(OSError, queue.Empty), _worker() as process:
            while True:
                print(line, file=process.stdin, flush=True)
                if not process.stdout.readline():
                    break
                done.set()
                line, done = _jobs.get(timeout=_IDLE_SECONDS)
    finally:
        done.set()
        with _lock:
            _feeder.clear()
            if not _jobs.empty():
                _start_feeder()


@contextlib.contextmanager
def _worker() -> Iterator[Any]:
    """It has a session of its own, out of reach of Ctrl-C, and is killed when this process ends."""
    command = [sys.executable, "-m", "diffparams._compile.worker"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=env, text=True, start_new_session=True, **pipes) as process:

        def kill() -> None:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()

        atexit.register(kill)
        try:
            yield process
        finally:
            atexit.unregister(kill)
