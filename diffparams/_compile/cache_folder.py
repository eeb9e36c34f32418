"""Keep compiled code where no other user can replace it, since it is loaded and run from there."""

from __future__ import annotations

import atexit
import contextlib
import functools
import logging
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from diffparams._torch import inductor

_logger = logging.getLogger("diffparams")


def trusted() -> Path | None:
    """Return Inductor's cache folder if it is private, or else one that ends with this process.

    The result is None if no private folder can be had.
    """
    try:
        configured = inductor.cache_folder().resolve()
        if is_private(configured):
            return configured
        _report_shared(configured)
        temporary = _temporary_folder()
        return temporary if is_private(temporary) else None
    except OSError:
        return None


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    """Have Inductor read and write only private folders.

    Raises:
        PermissionError: If there is none.
    """
    folder = trusted()
    if folder is None:
        raise PermissionError(
            "no folder was found that we can write to and other users cannot. Name one in "
            "TORCHINDUCTOR_CACHE_DIR."
        )
    with contextlib.ExitStack() as stack:
        stack.callback(inductor.set_cache_folder, inductor.cache_folder())
        inductor.set_cache_folder(folder)
        if not make_private(inductor.header_folder()):
            stack.enter_context(inductor.without_precompiled_headers())
        yield


def make_private(folder: Path) -> bool:
    """Make `folder` if it does not exist, and return whether it is private."""
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        return is_private(folder.resolve())
    except OSError:
        return False


def is_private(path: Path) -> bool:
    """Return whether no other user can change the file or folder, or put another in its place."""
    if os.name != "posix":
        return True
    if _others_can_write(path.lstat()):
        return False
    for parent in path.parents:
        status = parent.stat()
        # In a sticky folder such as /tmp, only the owner of an entry can rename it.
        is_sticky = status.st_mode & stat.S_ISVTX and _has_trusted_owner(status)
        if _others_can_write(status) and not is_sticky:
            return False
    return True


def _others_can_write(status: os.stat_result) -> bool:
    if not _has_trusted_owner(status) or status.st_mode & stat.S_IWOTH:
        return True
    # Many systems give each user a group with the same number and no other member.
    return bool(status.st_mode & stat.S_IWGRP) and status.st_gid != os.getuid()


def _has_trusted_owner(status: os.stat_result) -> bool:
    return status.st_uid in (0, os.getuid())


@functools.cache
def _report_shared(folder: Path) -> None:
    _logger.warning(
        "diffparams: other users can write to %s or above it, so compiled code is not kept for "
        "later processes. Name a private folder in TORCHINDUCTOR_CACHE_DIR.",
        folder,
    )


@functools.cache
def _temporary_folder() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="diffparams-")).resolve()
    atexit.register(_remove, folder, owner=os.getpid())
    return folder


def _remove(folder: Path, *, owner: int) -> None:
    # A forked child inherits the exit handlers, and its parent may still need the folder.
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
