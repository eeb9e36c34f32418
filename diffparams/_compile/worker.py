"""The process behind `compile="background"`. It reads a graph per line, and answers when done."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from pathlib import Path

import torch

from diffparams._compile import backends
from diffparams._compile.build_request import BuildRequest, TorchSettings
from diffparams._torch import inductor


def _build(line: str) -> None:
    message = json.loads(line)
    if message["folder"] is None:
        return
    inductor.set_cache_folder(Path(message["folder"]))
    TorchSettings(**message["settings"]).apply()
    with backends.using_compiler(), torch.no_grad():
        backends.build(BuildRequest.from_json(message["request"]))


def main() -> None:
    """Build each graph that arrives on the standard input, for the sake of the cache on disk."""
    # Whatever a library prints must not pass for an answer.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        # After a failure the caller compiles the graph itself, and reports what goes wrong.
        with contextlib.suppress(Exception):
            _build(line)
        print(file=answers, flush=True)


if __name__ == "__main__":
    main()
