"""Describe what every rank must have alike, in words that the ranks can compare."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from diffparams._model import trees
from diffparams._model.module_spec import ModuleSpec
from diffparams._model.trees import Constant, Opened
from diffparams._utils import pytrees

Facts = dict[str, str]
"""By the name of a thing, such as `model.fc.weight`, what it is."""

_WORDS = 2**20
"""A checksum takes this many numbers at a time, which bounds its memory."""
_WORD_TYPES = {1: torch.uint8, 2: torch.int16}
_OF_THE_PROCESS = ("rank", "device")
"""A module's attribute with one of these in its name may well differ between replicas."""


def describe(**named: Any) -> Facts:
    """The tensors, bit for bit, and the plain values of the named trees.

    Of a stack of models, which is a rank's own, only the shapes of one model count.
    """
    facts: Facts = {}
    sums: dict[str, Tensor] = {}
    for name, tree in named.items():
        tensors, tree_spec = trees.split(tree)
        flags = tree_spec.mapped(tensors, outside=False)
        for path, tensor, is_stacked in zip(tree_spec.paths(name), tensors, flags, strict=True):
            if is_stacked:
                facts[path] = f"a stack of {tensor.dtype} of shape {tuple(tensor.shape[1:])}"
                continue
            graph = " that requires grad" * (tensor.requires_grad and torch.is_grad_enabled())
            facts[path] = f"a {tensor.dtype} of shape {tuple(tensor.shape)}{graph}"
            sums[path] = _checksum(tensor)
        for path, leaf in zip(pytrees.leaf_paths(tree_spec.spec), tree_spec.leaves, strict=True):
            if isinstance(leaf, Opened):
                facts.update(_settings(name + path, leaf.module_spec))
            elif isinstance(leaf, Constant) and (text := _plain(leaf.value)):
                facts[name + path] = text
    for device in {total.device for total in sums.values()}:
        own = {path: total for path, total in sums.items() if total.device == device}
        for path, total in zip(own, torch.stack(list(own.values())).tolist(), strict=True):
            facts[path] += f" with the checksum {total % 2**64:x}"
    return facts


def _checksum(tensor: Tensor) -> Tensor:
    """Taken on the tensor's device. Whole numbers add up the same in any order."""
    flat = tensor.detach().to_dense().resolve_conj().resolve_neg().contiguous().view(-1)
    total = torch.zeros((), dtype=torch.int64, device=flat.device)
    if len(flat):
        words = flat.as_strided(flat.shape, (1,)).view(_WORD_TYPES.get(flat.itemsize, torch.int32))
        for part in words.split(_WORDS):
            places = torch.arange(1, len(part) + 1, device=flat.device)
            total = 31 * total + places.mul_(part).sum()
    return total


def _settings(root: str, module_spec: ModuleSpec) -> Iterator[tuple[str, str]]:
    """What is frozen; each module's class, its train/eval mode, and numbers such as a momentum."""
    for name in module_spec.names[module_spec.frozen]:
        yield f"{root}.{name}.requires_grad", "False"
    for part in module_spec.parts:
        path = f"{root}.{part.path}".rstrip(".")
        if issubclass(part.cls, nn.SyncBatchNorm) and part.atoms["training"]:
            raise TypeError(
                f"{path} is a SyncBatchNorm, whose own collectives would mix the clients of "
                "different ranks, or hang. With group=, use BatchNorm."
            )
        yield path, f"a {part.cls.__name__}"
        for name, value in sorted(part.atoms.items()):
            own = isinstance(value, str) or any(word in name for word in _OF_THE_PROCESS)
            if not own and (text := _plain(value)):
                yield f"{path}.{name}", text


def _plain(value: Any) -> str | None:
    """None for an object, such as a function, that cannot be compared between processes."""
    if isinstance(value, (bool, str)):
        return repr(value)
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if isinstance(value, numbers.Real):
        return repr(float(value)).removesuffix(".0")
    if isinstance(value, tuple):
        return f"({', '.join(_plain(item) or '...' for item in value)})"
    return None


def difference(everyone: Sequence[Facts], ranks: Sequence[int]) -> str:
    """The first thing in which the facts of some rank differ from the first rank's."""
    first = everyone[0]
    for rank, facts in zip(ranks, everyone, strict=True):
        for path in filter(None, chain(*zip_longest(first, facts))):
            if first.get(path) != facts.get(path):
                one, other = (own.get(path, "None or absent") for own in (first, facts))
                return f"{path} is {one} on rank {ranks[0]}, but {other} on rank {rank}"
    pairs = (pair for facts in everyone for pair in zip(first, facts, strict=True))
    one, other = next((one, other) for one, other in pairs if one != other)
    return f"{one} and {other} come in different orders"
