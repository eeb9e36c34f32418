"""Real processes, joined by gloo on the loopback interface, that run functions together."""

import datetime
import importlib
import multiprocessing
import multiprocessing.connection
import os
import socket
import tempfile
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

PATIENCE = 300
"""Seconds, enough for a loaded machine. Nothing that passes waits this long."""
LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))

# The ranks are forks of one fresh process, so that torch is imported only once.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["diffparams", "torch._inductor.decomposition", "pytest", "hypothesis"]
)


class Pool:
    def __init__(self, size):
        self.size, self._processes = size, []

    def run(self, function, *, dying=(), **kwargs):
        """Call `function(group=WORLD, **kwargs)` on every rank. No answer is due from `dying`."""
        if not self._processes:
            self._start()
        try:
            for pipe in self._pipes:
                pipe.send((function.__module__, function.__name__, kwargs))
            waiting = {pipe: rank for rank, pipe in enumerate(self._pipes) if rank not in dying}
            while waiting:
                ready = multiprocessing.connection.wait(list(waiting), PATIENCE)
                assert ready, f"the ranks {list(waiting.values())} hang"
                for pipe in ready:
                    rank, failure = waiting.pop(pipe), pipe.recv()
                    assert failure is None, f"on rank {rank}:\n{failure}"
        except BaseException:
            self.close()
            raise

    def _start(self):
        self._folder, self._pipes = tempfile.TemporaryDirectory(), []
        for rank in range(self.size):
            ours, theirs = _context.Pipe()
            setting = (rank, self.size, Path(self._folder.name, "store"), theirs)
            self._processes.append(_context.Process(target=_serve, args=setting, daemon=True))
            self._processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def close(self):
        if self._processes:
            for process, pipe in zip(self._processes, self._pipes, strict=True):
                process.kill()
                process.join()
                pipe.close()
            self._processes = []
            self._folder.cleanup()


def _serve(rank, size, store, pipe):
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, DIFFPARAMS_BACKEND="trace")
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    timeout = datetime.timedelta(seconds=PATIENCE)
    dist.init_process_group("gloo", store.as_uri(), timeout, size, rank)
    warnings.simplefilter("error")
    for category in (DeprecationWarning, FutureWarning):
        warnings.simplefilter("ignore", category)
    while True:
        module, name, kwargs = pipe.recv()
        try:
            function = getattr(importlib.import_module(module), name)
            torch.manual_seed(0)
            function(group=dist.group.WORLD, **kwargs)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())
