"""The CPU time that `import diffparams` adds to `import torch`, in fresh processes.

python -m bench.import_time
"""

from __future__ import annotations

import compileall
import statistics
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RUNS = 9
PROGRAM = """
import time
start = time.process_time()
import torch
middle = time.process_time()
import diffparams
print(middle - start, time.process_time() - middle)
"""


def main() -> None:
    # As pip does when it installs the package.
    compileall.compile_dir(ROOT / "diffparams", quiet=1)
    command = [sys.executable, "-c", PROGRAM]
    runs = [map(float, subprocess.check_output(command, cwd=ROOT).split()) for _ in range(RUNS)]
    for name, times in zip(("torch", "then diffparams"), zip(*runs, strict=True), strict=True):
        median = statistics.median(times)
        print(f"{name:16}{median:.3f} s ({min(times):.3f} to {max(times):.3f} in {RUNS} runs)")


if __name__ == "__main__":
    main()
