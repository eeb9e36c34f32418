"""Name the cause when the user's code fails on several batches that were passed as one.

A list is a valid batch, so only that failure tells the two apart.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from diffparams._model import trees

_AS_ONE = "which counts as one batch"


@contextlib.contextmanager
def explaining_lists(batch: Any, name: str) -> Iterator[None]:
    """Encloses the code that gets `batch`, which the verb calls `name`."""
    try:
        yield
    except Exception as error:
        advice = f"To take a step on each of its batches, pass steps({name})."
        if better := of_several(error, batch, name, advice):
            raise better from error
        raise


def of_several(error: BaseException, batch: Any, name: str, advice: str) -> TypeError | None:
    """An error with `advice`, if `error` may have come from taking several batches for one."""
    if _AS_ONE in str(error) and error.__cause__:
        error = error.__cause__
    unpacks = isinstance(error, ValueError) and "values to unpack" in str(error)
    if not (unpacks or isinstance(error, (TypeError, AttributeError, IndexError))):
        return None
    if not _is_several(batch):
        return None
    return TypeError(
        f"{name} is a {type(batch).__name__}, {_AS_ONE}, and that raised "
        f"{type(error).__name__}: {error}\n{advice}"
    )


def _is_several(batch: Any) -> bool:
    if isinstance(batch, (DataLoader, Iterator)):
        return True
    if type(batch) is not list:
        return False
    found = map(trees.split, batch)
    forms = {(own.spec, tuple((t.ndim, t.dtype) for t in tensors)) for tensors, own in found}
    return len(forms) == 1
