"""Name the cause when the user's code fails on several batches that were passed as one.

A list is a valid batch, so only that failure tells the two apart.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch.utils.data import DataLoader

from diffparams._model import trees
from diffparams._utils.pytrees import PyTree

_MARK = "_diffparams_several_batches"
"""The attribute by which `several_batches_error` knows an error that it has made itself."""


@contextlib.contextmanager
def explaining_lists(batch: PyTree, name: str) -> Iterator[None]:
    """Add advice to an error from the code that gets `batch`, which the verb calls `name`."""
    try:
        yield
    except Exception as error:
        advice = f"To take a step on each of its batches, pass steps({name})."
        explained = several_batches_error(error, batch, name, advice)
        if explained is not None:
            raise explained from error
        raise


def several_batches_error(
    error: BaseException, batch: PyTree, name: str, advice: str
) -> TypeError | None:
    """Return an error with `advice`, if `error` may come from taking several batches for one."""
    # A verb over clients has better advice than the training loop inside it.
    if hasattr(error, _MARK) and error.__cause__ is not None:
        error = error.__cause__
    failed_to_unpack = isinstance(error, ValueError) and "values to unpack" in str(error)
    if not (failed_to_unpack or isinstance(error, (TypeError, AttributeError, IndexError))):
        return None
    if not _looks_like_several(batch):
        return None
    explained = TypeError(
        f"{name} is a {type(batch).__name__}, which counts as one batch, and that raised "
        f"{type(error).__name__}: {error}\n{advice}"
    )
    setattr(explained, _MARK, True)
    return explained


def _looks_like_several(batch: PyTree) -> bool:
    if isinstance(batch, (DataLoader, Iterator)):
        return True
    if type(batch) is not list:
        return False
    structures = set()
    for item in batch:
        tensors, tree_spec = trees.split(item)
        structures.add((tree_spec.spec, *((tensor.ndim, tensor.dtype) for tensor in tensors)))
    return len(structures) == 1
