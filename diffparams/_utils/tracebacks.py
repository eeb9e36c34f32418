"""Point at the user's code: in a traceback, and in a message."""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any

from diffparams._utils import objects

_HANDLERS_OF_OPS = ("__torch_function__", "__torch_dispatch__")


def hide_our_frames(error: BaseException) -> None:
    """Take the library's frames out of the tracebacks of `error` and of the errors that led to it.

    What is left is what a plain loop would show. `DIFFPARAMS_TRACEBACK=full` keeps every frame.
    """
    if os.environ.get("DIFFPARAMS_TRACEBACK") == "full":
        return
    for linked in _chain(error):
        shown = None
        for entry in reversed(_worth_showing(list(_entries(linked.__traceback__)))):
            shown = TracebackType(shown, entry.tb_frame, entry.tb_lasti, entry.tb_lineno or 0)
        linked.with_traceback(shown)


def came_from_users_code(error: BaseException) -> bool:
    """Return whether the traceback has a frame that is not ours, torch's or Python's."""
    return not all(_is_plumbing(entry.tb_frame) for entry in _entries(error.__traceback__))


def _chain(error: BaseException) -> list[Exception]:
    """Return `error`, its causes and its contexts, each once. Ctrl-C keeps its whole traceback."""
    chain: list[Exception] = []
    waiting: list[BaseException | None] = [error]
    while waiting:
        linked = waiting.pop()
        if isinstance(linked, Exception) and not any(linked is seen for seen in chain):
            chain.append(linked)
            waiting += [linked.__cause__, linked.__context__]
    return chain


def _entries(entry: TracebackType | None) -> Iterator[TracebackType]:
    while entry is not None:
        yield entry
        entry = entry.tb_next


def _worth_showing(entries: list[TracebackType]) -> list[TracebackType]:
    """Leave out our frames, and those of torch's through which we reach the user's code."""
    kept = []
    hidden: list[TracebackType] = []
    for entry in entries:
        if _is_ours(entry.tb_frame) or (hidden and _is_plumbing(entry.tb_frame)):
            hidden.append(entry)
        else:
            kept.append(entry)
            hidden.clear()

    # The line that raised stays, unless it only ran an op of the user's.
    in_op = any(entry.tb_frame.f_code.co_name in _HANDLERS_OF_OPS for entry in hidden)
    if not in_op or _is_our_refusal(hidden[-1]):
        kept += hidden[-1:]
    return kept


def _is_our_refusal(entry: TracebackType) -> bool:
    line = linecache.getline(entry.tb_frame.f_code.co_filename, entry.tb_lineno)
    return _is_ours(entry.tb_frame) and line.lstrip().startswith("raise ")


def _is_ours(frame: FrameType) -> bool:
    package, _, _ = str(frame.f_globals.get("__name__")).partition(".")
    return package == "diffparams"


def _is_plumbing(frame: FrameType) -> bool:
    """Return whether a frame is Python's or torch's, and not that of a layer."""
    module = frame.f_globals.get("__name__")
    is_layer = str(module).startswith("torch.nn.modules") and frame.f_code.co_name == "forward"
    return objects.is_library(module) and not is_layer


def running_shell() -> Any:
    """Return IPython's shell, or None outside IPython."""
    if "IPython" not in sys.modules:
        return None
    return sys.modules["IPython"].get_ipython()


def place(file: str, line: int) -> str:
    """Return "train.py:12" for a line of a file, and "Cell In[3], line 12" for one of a cell."""
    shell = running_shell()
    cell = shell and shell.compile.format_code_name(file)
    if cell:
        return f"{' '.join(cell)}, line {line}"
    return f"{file}:{line}"
