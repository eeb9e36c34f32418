"""The wall time of a whole process that takes one compiled meta-gradient of the README's example.

    python -m bench.first_call

Our times leave out a process that only imports torch. JAX's is its whole process.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OURS = """
import torch
import diffparams as dp

def loss(net, batch):
    return torch.nn.functional.cross_entropy(net(batch[0]), batch[1])

net = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))
sets = [(torch.randn({tasks}, 16, 64), torch.randint(10, ({tasks}, 16))) for _ in range(2)]
found = dp.maml(loss, net, dp.updaters.SGD(0.1), *sets, steps=3, compile={compile!r})
found.losses.mean().backward()
"""
JAX = """
import jax
import numpy as np

def loss(params, x, y):
    a, b, c, d = params
    logits = jax.nn.log_softmax(jax.nn.relu(x @ a + b) @ c + d)
    return -jax.numpy.take_along_axis(logits, y[:, None], 1).mean()

def task(params, support, query):
    for _ in range(3):
        params = [p - 0.1 * g for p, g in zip(params, jax.grad(loss)(params, *support))]
    return loss(params, *query)

rng = np.random.default_rng(0)
params = [rng.standard_normal(shape, "float32") / 8 for shape in [(64, 32), 32, (32, 10), 10]]
sets = zip(rng.standard_normal((2, 25, 16, 64), "float32"), rng.integers(10, size=(2, 25, 16)))
mean = lambda *args: jax.vmap(task, (None, 0, 0))(*args).mean()
jax.block_until_ready(jax.jit(jax.grad(mean))(params, *sets))
"""


def seconds(program: str, folder: str, runs: int = 3) -> float:
    """With `folder` as Inductor's cache, and as the temporary folder that holds its headers."""
    env, times = os.environ | {"TORCHINDUCTOR_CACHE_DIR": folder, "TMPDIR": folder}, []
    for _ in range(runs):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=env, check=True)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as other:
        base, jax = seconds("import torch", cache), seconds(JAX, cache)
        print("| case | s | over JAX's time |\n|---|---:|---:|")
        print(f"| `import torch` | {base:.1f} | |\n| JAX, with its import | {jax:.1f} | 1 |")
        for name, tasks, option, folder, runs in [
            ("empty cache", 25, True, cache, 1),
            ("warm cache", 25, True, cache, 3),
            ("warm cache, another number of tasks", 24, True, cache, 1),
            ("in the background, empty cache", 25, "background", other, 1),
        ]:
            own = seconds(OURS.format(tasks=tasks, compile=option), folder, runs) - base
            print(f"| {name} | {own:.1f} | {own / jax:.1f} |", flush=True)


if __name__ == "__main__":
    main()
