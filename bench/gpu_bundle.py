"""Download the wheels that the GPU's report needs beside torch, for a machine with no network."""

from __future__ import annotations

import argparse
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

WHEELS = Path(__file__).parent.parent / "build" / "gpu-wheels"
PACKAGES = {
    "optree": "optree",
    "tqdm": "tqdm",
    "pytest": "pytest",
    "hypothesis": "hypothesis",
    "xdist": "pytest-xdist",
}
"""For each module that the report needs, the package that has it."""
PEERS = {"higher": "higher"}
"""Likewise. These need only torch, and are taken without their dependencies."""
PYTHONS = ("3.11", "3.12", "3.13", "3.14")


def download(folder: Path, pythons: Sequence[str], machine: str) -> None:
    """Fetch the wheels for Linux and these versions of Python, and a pip to install them with."""
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", str(folder)]
    command += ["--only-binary", ":all:"]
    for tag in ("manylinux2014", "manylinux_2_28"):
        command += ["--platform", f"{tag}_{machine}"]
    subprocess.run([*command, "--no-deps", "pip", *PEERS.values()], check=True)
    for python in pythons:
        subprocess.run([*command, "--python-version", python, *PACKAGES.values()], check=True)


def install_commands(modules: Sequence[str], folder: Path, target: Path) -> list[list[str]]:
    """Return Python's arguments for installing these modules from a bundle into `target`.

    Each has a command of its own, so that a wheel that is missing costs only its module.
    """
    pips = sorted(folder.glob("pip-*.whl"))
    if not pips:
        return []
    install = [str(pips[-1] / "pip"), "install", "--quiet", "--disable-pip-version-check"]
    install += ["--no-index", "--find-links", str(folder), "--target", str(target)]
    commands = [[*install, PACKAGES[module]] for module in modules if module in PACKAGES]
    return commands + [[*install, "--no-deps", PEERS[name]] for name in modules if name in PEERS]


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command line."""
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_bundle", description=__doc__)
    add = parser.add_argument
    add("--pythons", nargs="+", default=PYTHONS, help=f"(default: {' '.join(PYTHONS)})")
    add("--machine", default="x86_64", choices=["x86_64", "aarch64"], help="(default: x86_64)")
    options = parser.parse_args(argv)
    download(WHEELS, options.pythons, options.machine)
    megabytes = sum(wheel.stat().st_size for wheel in WHEELS.iterdir()) / 1e6
    print(f"{WHEELS} holds {megabytes:.0f} MB. Copy it to the GPU's machine with this checkout.")


if __name__ == "__main__":
    main()
