"""`compile="background"`: another process fills the cache on disk, while traced ops run here.

A thread would not do: torch's compiler patches classes for the whole process while it works.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Final, Literal, NamedTuple

from diffparams._compile import cache_folder
from diffparams._compile.build_request import BuildRequest, TorchSettings
from diffparams._utils.cache import Cache

NAME: Final = "background"
Compile = bool | Literal["background"]
"""The values of a verb's `compile` option."""

_IDLE_SECONDS = 5
"""After so long without a graph, the other process ends."""


class _Submission(NamedTuple):
    """A line for the other process to read, and the event to set when it has answered."""

    line: str
    done: threading.Event


class _Feeder:
    """Hands graphs to the other process one at a time, on a thread that ends with that process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: queue.SimpleQueue[_Submission] = queue.SimpleQueue()
        self._events: Cache[threading.Event] = Cache(maxsize=512)
        self._thread: threading.Thread | None = None

    def submit(self, line: str) -> threading.Event:
        """Queue `line` unless that has been done, and return its event."""
        with self._lock:
            done = self._events.get(line)
            if done is None:
                done = threading.Event()
                self._events[line] = done
                self._queue.put(_Submission(line=line, done=done))
                self._start_thread()
            return done

    def _start_thread(self) -> None:
        if self._thread is None or not self._thread.is_alive():
            self._thread = threading.Thread(target=self._feed, name="diffparams", daemon=True)
            self._thread.start()

    def _feed(self) -> None:
        submission = self._queue.get()
        try:
            with contextlib.suppress(OSError, queue.Empty), _worker_process() as process:
                while _ask(process, submission.line):
                    submission.done.set()
                    submission = self._queue.get(timeout=_IDLE_SECONDS)
        finally:
            # If the process failed or could not start, the caller compiles the graph after all.
            submission.done.set()
            with self._lock:
                self._thread = None
                if not self._queue.empty():
                    self._start_thread()


_feeder = _Feeder()


def submit(request: BuildRequest) -> threading.Event:
    """Have the other process build a graph.

    Returns:
        An event that is set once it is done with the graph, whether or not that went well.
    """
    folder = cache_folder.trusted()
    message = {
        "request": request.to_json(),
        "settings": dataclasses.asdict(TorchSettings.capture()),
        "folder": None if folder is None else str(folder),
    }
    return _feeder.submit(json.dumps(message))


def _ask(process: subprocess.Popen[str], line: str) -> bool:
    """Send one line, and return whether the process lived to answer it."""
    assert process.stdout is not None
    print(line, file=process.stdin, flush=True)
    return bool(process.stdout.readline())


@contextlib.contextmanager
def _worker_process() -> Iterator[subprocess.Popen[str]]:
    """Start `worker.py` out of reach of Ctrl-C, and kill it if this process ends first."""
    # Without -P, any file in the working directory could pass for a module that it imports.
    command = [sys.executable, "-P", "-m", "diffparams._compile.worker"]
    with subprocess.Popen(
        command,
        env={**os.environ, "PYTHONPATH": _import_path()},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,
    ) as process:

        def kill() -> None:
            with contextlib.suppress(OSError):
                if os.name == "posix":
                    os.killpg(process.pid, signal.SIGKILL)
                else:
                    process.kill()

        atexit.register(kill)
        try:
            yield process
        finally:
            atexit.unregister(kill)


def _import_path() -> str:
    """Return `sys.path` without the entries that follow the working directory."""
    folders = [entry for entry in sys.path if os.path.isabs(entry)]
    # This library may have been found through one of those.
    folders.append(str(Path(__file__).absolute().parents[2]))
    return os.pathsep.join(map(str, folders))
