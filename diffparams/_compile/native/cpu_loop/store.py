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
import logging
import os
import platform
import re
import shutil
import stat
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import torch

from diffparams._torch import inductor

MOST_BYTES = 2**29
"""Past this, the entries that were used longest ago are removed."""
_PACKAGE = Path(__file__).parents[3]
_GENERATORS = ("__init__.py", "_compile/native/cpu_*/*.*", "_compile/*.py", "_torch/*.py")
"""The files of ours that decide what code a graph becomes."""


def key(*facts: Any) -> str:
    """For a program that depends on these, and on the versions, the CPU and the flags."""
    chosen = ("CXX", "ATEN_CPU_CAPABILITY")
    flags = [os.environ.get(name) for name in chosen], inductor.settings()
    return _digest(repr((facts, flags, _versions_and_cpu())).encode())


@functools.cache
def _versions_and_cpu() -> tuple[Any, ...]:
    files = sorted(path for pattern in _GENERATORS for path in _PACKAGE.glob(pattern))
    ours = _digest(b"".join(map(Path.read_bytes, files)))
    info = Path("/proc/cpuinfo")
    lines = r"(?m)^(?:model name|flags|Features|CPU part)\s*:.*"
    cpu = sorted(set(re.findall(lines, info.read_text()))) if info.exists() else platform.node()
    return (
        torch.__version__,
        torch.version.git_version,
        ours,
        platform.machine(),
        platform.libc_ver(),
        sysconfig.get_config_var("SOABI"),
        cpu,
    )


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def folder() -> Path | None:
    """None if it cannot be made, or if another user could put code there."""
    try:
        (path := Path(inductor.cache_folder(), "diffparams")).mkdir(0o700, exist_ok=True)
        path = path.resolve()
        if _is_ours(path) and all(map(_is_safe_above, path.parents)):
            return path
    except OSError:
        return None
    _say_once(f"diffparams: others can write to {path} or above it, so no program is kept there.")
    return None


_say_once = functools.cache(logging.getLogger("diffparams").warning)


def _is_ours(path: Path) -> bool:
    facts = path.lstat()
    return facts.st_uid == os.getuid() and not facts.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _is_safe_above(path: Path) -> bool:
    """In a sticky folder such as /tmp nobody can rename what is ours. A group may be our own."""
    facts, user = path.stat(), os.getuid()
    shared = facts.st_mode & (stat.S_IWOTH | stat.S_IWGRP * (facts.st_gid != user))
    return facts.st_uid in (0, user) and (not shared or bool(facts.st_mode & stat.S_ISVTX))


def load(name: str) -> tuple[list[ctypes.CDLL], Any] | None:
    """An entry's libraries and description. One that is damaged or not ours is removed."""
    if (root := folder()) is None or not (entry := root / name).exists():
        return None
    try:
        text = (entry / "entry.json").read_text()
        (stored_key, digests, description), checksum = json.loads(text)
        files = [entry / f"{index}.so" for index in range(len(digests))]
        whole = checksum == _checksum([stored_key, digests, description]) and stored_key == name
        whole = whole and digests == [_digest(file.read_bytes()) for file in files]
        if whole and all(map(_is_ours, [entry, *entry.iterdir()])):
            os.utime(entry)
            return [ctypes.CDLL(str(file)) for file in files], description
    except (OSError, ValueError, TypeError):
        pass
    shutil.rmtree(entry, ignore_errors=True)
    return None


def _checksum(content: Any) -> str:
    return _digest(json.dumps(content).encode())


def save(name: str, libraries: list[ctypes.CDLL], description: Any) -> None:
    """With a full disk, or if another process was quicker, nothing is saved."""
    if (root := folder()) is None:
        return
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=root) as scratch:
        (entry := Path(scratch, name)).mkdir(0o700)
        files = {f"{i}.so": inductor.file_of(own).read_bytes() for i, own in enumerate(libraries)}
        content = [name, list(map(_digest, files.values())), description]
        files["entry.json"] = json.dumps([content, _checksum(content)]).encode()
        for file, data in files.items():
            (entry / file).touch(0o600)
            (entry / file).write_bytes(data)
        entry.rename(root / name)
        _trim(root)


def _trim(root: Path) -> None:
    total = 0
    for entry in sorted(root.iterdir(), key=lambda path: -path.stat().st_mtime):
        total += sum(file.stat().st_size for file in entry.iterdir())
        if total > MOST_BYTES:
            shutil.rmtree(entry, ignore_errors=True)
