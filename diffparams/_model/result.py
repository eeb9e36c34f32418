"""What the verbs' results have in common: `to`, `state_dict`, and the rows of some clients."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from diffparams._model import sharing, trees
from diffparams._model.batches import indexing
from diffparams._model.model import Model
from diffparams._model.named_grads import inherit_unused
from diffparams._torch import functorch
from diffparams._utils.cells.leaves import fields
from diffparams._utils.cells.shown import Shown
from diffparams._utils.numerics import converted
from diffparams._utils.pytrees import PyTree

_PLAIN_VALUES = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)


class Result(Shown):
    """The base of the records that verbs return."""

    def __bool__(self) -> bool:
        return True

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Return the result moved or cast as by `nn.Module.to`. It keeps the graph."""
        tensors, tree_spec = trees.split(self, keep_factors=True)
        moved = [converted(tensor, *args, **kwargs) for tensor in tensors]
        inherit_unused(moved, tensors)
        result: Self = tree_spec.fill(moved)
        return result

    def state_dict(self) -> dict[str, Any]:
        """Return the fields that are not None, as detached tensors in dicts, lists and tuples.

        `torch.load` opens it with `weights_only=True`. A Model becomes its own `state_dict()`, and
        any other record, such as a `LowRank`, a dict of its fields.
        """
        tensors, _ = trees.split(self, keep_factors=True)
        state: dict[str, Any] = _as_plain(self, type(self).__name__, _filled_storages(tensors))
        return state


class ClientResult(Result):
    """The base of the results that have a row for each client, task or member.

    Every field has the clients along axis 0, unless a class attribute lists it.

    Attributes:
        _totals: The fields that add up all clients, and say nothing about some of them.
        _settings: The fields that hold for any clients.
        _pairs: The fields that have the clients along axis 1 too.
        _loss_axes: How many axes one client's `losses` have.
    """

    losses: Tensor
    _totals: ClassVar[tuple[str, ...]] = ()
    _settings: ClassVar[tuple[str, ...]] = ()
    _pairs: ClassVar[tuple[str, ...]] = ()
    _loss_axes: ClassVar[int] = 0

    def __len__(self) -> int:
        if not has_client_axis(self):
            raise TypeError(
                f"This {type(self).__name__} has no single axis of clients, so it has no length "
                "and cannot be indexed. Read its fields, such as .losses."
            )
        return len(self.losses)

    def __iter__(self) -> Iterator[Self]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, ids: int | slice | Sequence[int] | Tensor) -> Self:
        """Return one client's result without the client axis, or those of several with it."""
        count = len(self)
        index = indexing.check_index(ids, count)
        changes: dict[str, PyTree] = dict.fromkeys(self._totals)
        for name, value in client_fields(self).items():
            _check_rows(value, name, count)
            changes[name] = indexing.pick(value, index)
            if name in self._pairs and value is not None:
                changes[name] = changes[name][..., index]
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


def has_client_axis(result: ClientResult) -> bool:
    """Return whether the result has one client axis: `result[0]` has none, and `vmap` adds one."""
    return isinstance(result.losses, Tensor) and result.losses.ndim == result._loss_axes + 1


def client_fields(result: ClientResult) -> dict[str, PyTree]:
    """Return the fields that have the clients along axis 0, if the result has that axis."""
    others = (*result._totals, *result._settings)
    return {name: value for name, value in fields(result).items() if name not in others}


def _check_rows(tree: PyTree, name: str, count: int) -> None:
    tensors, tree_spec = trees.split(tree, keep_factors=True)
    for tensor, is_mapped in zip(tensors, tree_spec.mapped(tensors), strict=True):
        if is_mapped and tensor.shape[:1] != (count,):
            raise ValueError(
                f"This result has {count} clients, but its {name} has a tensor of shape "
                f"{tuple(tensor.shape)}. With group=, some fields cover one rank's clients alone. "
                "Index the fields that you need, as in result.losses[ids]."
            )


def _filled_storages(tensors: list[Tensor]) -> set[int]:
    """Return the storages that the `tensors` fill together, as the columns of one matrix do."""
    used: collections.Counter[int] = collections.Counter()
    filled = set()
    for tensor in tensors:
        if tensor.layout == torch.strided:
            storage = functorch.storage_id(tensor)
            used[storage] += tensor.nbytes
            if used[storage] >= tensor.untyped_storage().nbytes():
                filled.add(storage)
    return filled


def _as_plain(value: object, path: str, filled: set[int]) -> PyTree:
    """Return `value`, which messages call `path`, in containers that `torch.load` trusts.

    `torch.save` writes a view's whole storage, so a view is copied unless that is `filled`.
    """
    if isinstance(value, Tensor):
        if value.layout == torch.strided and functorch.storage_id(value) in filled:
            return value.detach()
        return sharing.compact(value.detach())
    if type(value) in _PLAIN_VALUES:
        return value
    if isinstance(value, Model):
        return value.state_dict()
    if isinstance(value, Mapping):
        return {
            _as_plain(key, f"a key of {path}", filled): _as_plain(item, f"{path}[{key!r}]", filled)
            for key, item in value.items()
        }
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return _as_plain(value._asdict(), path, filled)
    if isinstance(value, list | tuple):
        items = [_as_plain(item, f"{path}[{index}]", filled) for index, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    if dataclasses.is_dataclass(type(value)):
        present = {name: item for name, item in fields(value).items() if item is not None}
        return {name: _as_plain(item, f"{path}.{name}", filled) for name, item in present.items()}
    raise TypeError(
        f"state_dict() holds only tensors, numbers, strings and their containers, but {path} is a "
        f"{type(value).__name__}. Leave it out, as with dataclasses.replace(result, aux=None)."
    )
