"""Execute the notebooks, each from an empty compile cache.

python -m tools.notebooks [--write] [NOTEBOOK...]

Without `--write`, the variable `SHORT_RUN` is set, by which a long notebook knows to train less.
"""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from traitlets.config import Config

ROOT = Path(__file__).resolve().parent.parent
CELL_TIMEOUT = 300


def execute(path: Path, *, short: bool = False) -> nbformat.NotebookNode:
    """The notebook with new outputs, and with no metadata that differs between machines."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        cache = str(Path(folder, "cache"))
        env = os.environ | {"PYTHONPATH": str(ROOT), "TORCHINDUCTOR_CACHE_DIR": cache}
        env.pop("MPLBACKEND", None)
        if short:
            env["SHORT_RUN"] = "1"
        sockets = Config(KernelManager={"transport": "ipc", "ip": str(Path(folder, "kernel"))})
        client = NotebookClient(
            notebook,
            timeout=CELL_TIMEOUT if short else None,
            record_timing=False,
            coalesce_streams=True,
            config=sockets,
        )
        client.execute(cwd=folder, env=env)
    notebook.metadata.language_info = {"name": "python"}
    return notebook


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="*", type=Path, metavar="NOTEBOOK", help="default: all")
    parser.add_argument("--write", action="store_true", help="save the new outputs")
    options = parser.parse_args()
    for path in options.paths or sorted(ROOT.glob("notebooks/*.ipynb")):
        start, before = time.perf_counter(), os.times()
        notebook = execute(path, short=not options.write)
        wall, cpu = time.perf_counter() - start, sum(os.times()[2:4]) - sum(before[2:4])
        print(f"{path.name}: {wall:.0f} s, {cpu:.0f} s of CPU time", flush=True)
        if options.write:
            nbformat.write(notebook, path)


if __name__ == "__main__":
    main()
