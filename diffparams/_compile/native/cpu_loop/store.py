"""Finished programs on disk, so that a later process needs neither Inductor nor a compiler.

An entry is a folder with shared libraries and `entry.json`, which holds the entry's key, each
library's SHA-256 and a description. It appears by one rename, so no process sees half of it.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import json
import os
import platform
import re
import shutil
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from diffparams._compile import cache_folder
from diffparams._torch import inductor

MAX_BYTES = 2**29
"""Past this, the entries that were used longest ago are removed."""

_MANIFEST = "entry.json"
_PACKAGE = Path(__file__).parents[3]
_GENERATORS = (
    "__init__.py",
    "_compile/*.py",
    "_compile/native/cpu_*/*.*",
    "_torch/faking.py",
    "_torch/inductor.py",
)
"""The files of this library that decide what code a graph becomes."""


class StoredBuild(NamedTuple):
    """Loaded libraries, and a text that says how to call them."""

    libraries: list[ctypes.CDLL]
    description: str


def key(facts: object) -> str:
    """Return the key of a program that depends on `facts`, the versions, the CPU and the flags."""
    variables = [os.environ.get(name) for name in ("CXX", "ATEN_CPU_CAPABILITY")]
    everything = (facts, variables, inductor.settings(), _installation())
    return _digest(repr(everything).encode())


def folder() -> Path | None:
    """Return the folder of the entries, or None if none can be had that is private."""
    parent = cache_folder.trusted()
    if parent is None:
        return None
    path = parent / "diffparams"
    return path if cache_folder.make_private(path) else None


def has(name: str) -> bool:
    """Return whether there is an entry under the key `name`."""
    root = folder()
    return root is not None and (root / name).exists()


def load(name: str) -> StoredBuild | None:
    """Return the entry under the key `name`. One that is damaged or not private is removed."""
    root = folder()
    if root is None or not (root / name).exists():
        return None
    try:
        return _read(root / name)
    except (OSError, ValueError, TypeError, KeyError):
        shutil.rmtree(root / name, ignore_errors=True)
        return None


def save(name: str, entry: StoredBuild) -> None:
    """Keep `entry` under the key `name`, unless the disk is full or another process was quicker."""
    root = folder()
    if root is None:
        return
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=root) as scratch:
        draft = Path(scratch, name)
        _write(draft, entry)
        draft.rename(root / name)
        _trim(root)


def _read(path: Path) -> StoredBuild:
    if not all(map(cache_folder.is_private, [path, *path.iterdir()])):
        raise PermissionError(path)
    manifest = json.loads((path / _MANIFEST).read_text())
    description = manifest["description"]
    files = [path / f"{index}.so" for index in range(len(manifest["digests"]))]
    if manifest != _manifest(path.name, [file.read_bytes() for file in files], description):
        raise ValueError(f"{path} is damaged")

    # The time of its last use decides which entry `_trim` removes.
    os.utime(path)
    return StoredBuild(
        libraries=[ctypes.CDLL(str(file)) for file in files], description=description
    )


def _write(path: Path, entry: StoredBuild) -> None:
    binaries = [inductor.file_of(library).read_bytes() for library in entry.libraries]
    files = {f"{index}.so": binary for index, binary in enumerate(binaries)}
    files[_MANIFEST] = json.dumps(_manifest(path.name, binaries, entry.description)).encode()
    path.mkdir(mode=0o700)
    for name, content in files.items():
        (path / name).touch(mode=0o600)
        (path / name).write_bytes(content)


def _manifest(name: str, binaries: list[bytes], description: str) -> dict[str, object]:
    content = {"key": name, "digests": list(map(_digest, binaries)), "description": description}
    return {**content, "checksum": _digest(json.dumps(content).encode())}


def _trim(root: Path) -> None:
    newest_first = sorted(root.iterdir(), key=os.path.getmtime, reverse=True)
    total = 0
    for path in newest_first:
        total += sum(file.stat().st_size for file in path.iterdir())
        if total > MAX_BYTES:
            shutil.rmtree(path, ignore_errors=True)


@functools.cache
def _installation() -> tuple[object, ...]:
    """Describe this library, torch, Python and the machine."""
    files = sorted(path for pattern in _GENERATORS for path in _PACKAGE.glob(pattern))
    return (
        _digest(b"".join(map(Path.read_bytes, files))),
        torch.__version__,
        torch.version.git_version,
        sysconfig.get_config_var("SOABI"),
        platform.machine(),
        platform.libc_ver(),
        _cpu(),
    )


def _cpu() -> list[str]:
    """Name the CPU and its instructions, or else the machine."""
    info = Path("/proc/cpuinfo")
    if not info.exists():
        return [platform.node()]
    lines = re.findall(r"(?m)^(?:model name|flags|Features|CPU part)\s*:.*", info.read_text())
    return sorted(set(lines))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
