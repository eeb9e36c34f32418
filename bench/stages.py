"""Run Python in other processes, each until a deadline, and gather their output in one log."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent


class Outcome(NamedTuple):
    """What a process has printed. Its `status` is None if it ran out of time."""

    status: int | None
    output: str = ""
    errors: str = ""

    @property
    def failure(self) -> str:
        """Why the process gave no result, in a few words."""
        if self.status is None:
            return "out of time"
        *_, last_line = ["", *self.errors.strip().splitlines()]
        return f"exit status {self.status}: {last_line[:200]}"


class Runner:
    """Starts the processes. Threads may share it.

    Args:
        log: A file that is emptied now, and gets each process's output when that has ended.
        variables: Added to the environment of every process.
    """

    def __init__(self, log: Path, variables: Mapping[str, str]) -> None:
        log.write_text("")
        self._log = log
        self._variables = variables
        self._lock = threading.Lock()

    def run(self, arguments: Sequence[str], deadline: float, **variables: str) -> Outcome:
        """Run Python. At the `deadline` of `time.monotonic`, kill it and all that it started."""
        start = time.monotonic()
        outcome = Outcome(status=None)
        if start < deadline:
            outcome = _run(arguments, deadline, os.environ | self._variables | variables)
        title = f"python {' '.join(arguments)}"
        ending = f"status {outcome.status}, {time.monotonic() - start:.0f} s"
        with self._lock, self._log.open("a") as log:
            log.write(f"===== {title} ({ending})\n{outcome.output}\n{outcome.errors}\n")
        return outcome


def _run(arguments: Sequence[str], deadline: float, environment: Mapping[str, str]) -> Outcome:
    # A pipe would stay open for as long as any process that it started lives.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            stdout=output,
            stderr=errors,
            cwd=ROOT,
            env=environment,
            start_new_session=True,
        )
        try:
            status = process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        errors.seek(0)
        return Outcome(status, *(file.read().decode(errors="replace") for file in (output, errors)))
