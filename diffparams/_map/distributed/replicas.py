"""Describe the inputs that every rank must have alike, in words that the ranks can compare."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from diffparams._model import trees
from diffparams._model.module_spec import ModuleSpec
from diffparams._model.trees import Constant, Opened, TreeSpec
from diffparams._utils import pytrees
from diffparams._utils.pytrees import PyTree

Facts = dict[str, str]
"""A description of each input, under a name such as `model.fc.weight`."""

_WORDS_AT_ONCE = 2**20
"""A checksum takes this many numbers at a time, which bounds its memory."""
_WORD_DTYPES = {1: torch.uint8, 2: torch.int16}
_PROCESS_WORDS = ("rank", "device")
"""A module's attribute with one of these words in its name may well differ between replicas."""


def describe(inputs: Mapping[str, PyTree]) -> Facts:
    """Describe the tensors of the named `inputs` bit for bit, and their plain values.

    Each rank has a stack of models to itself, so of a stack only one member's shapes count.
    """
    facts: Facts = {}
    checksums: dict[str, Tensor] = {}
    for name, tree in inputs.items():
        tensors, tree_spec = trees.split(tree, keep_factors=True)
        stacked = tree_spec.mapped(tensors, outside=False)
        for path, tensor, is_stacked in zip(tree_spec.paths(name), tensors, stacked, strict=True):
            if is_stacked:
                facts[path] = f"a stack of {tensor.dtype} of shape {tuple(tensor.shape[1:])}"
            else:
                facts[path] = _describe_tensor(tensor)
                checksums[path] = _checksum(tensor)
        facts |= _describe_other_leaves(name, tree_spec)

    for path, checksum in _to_host(checksums).items():
        facts[path] += f" with the checksum {checksum % 2**64:x}"
    return facts


def first_difference(all_facts: Sequence[Facts], ranks: Sequence[int]) -> str:
    """Name the first fact in which one of the `ranks` differs from the first of them."""
    expected = all_facts[0]
    for rank, facts in zip(ranks, all_facts, strict=True):
        for paths in itertools.zip_longest(expected, facts):
            for path in paths:
                first = expected.get(path, "None or absent")
                other = facts.get(path, "None or absent")
                if first != other:
                    return f"{path} is {first} on rank {ranks[0]}, but {other} on rank {rank}"

    for facts in all_facts:
        for expected_path, path in zip(expected, facts, strict=True):
            if path != expected_path:
                return f"{expected_path} and {path} come in different orders"
    raise AssertionError("The facts are the same on every rank.")


def _describe_tensor(tensor: Tensor) -> str:
    text = f"a {tensor.dtype} of shape {tuple(tensor.shape)}"
    if tensor.requires_grad and torch.is_grad_enabled():
        text += " that requires grad"
    return text


def _checksum(tensor: Tensor) -> Tensor:
    """Hash the bits of `tensor` on its device. Integers add up the same in any order."""
    flat = tensor.detach().to_dense().resolve_conj().resolve_neg().contiguous().view(-1)
    total = torch.zeros((), dtype=torch.int64, device=flat.device)
    if flat.numel() == 0:
        return total
    word_dtype = _WORD_DTYPES.get(flat.itemsize, torch.int32)
    # A tensor of one entry counts as contiguous with any stride, but `view` needs a stride of 1.
    words = flat.as_strided(flat.shape, (1,)).view(word_dtype)
    for piece in words.split(_WORDS_AT_ONCE):
        places = torch.arange(1, len(piece) + 1, device=flat.device)
        total = 31 * total + places.mul_(piece).sum()
    return total


def _to_host(scalars: dict[str, Tensor]) -> dict[str, int]:
    """Read the integers, and wait only once for each device."""
    values: dict[str, int] = {}
    for device in {scalar.device for scalar in scalars.values()}:
        paths = [path for path, scalar in scalars.items() if scalar.device == device]
        stacked = torch.stack([scalars[path] for path in paths])
        values.update(zip(paths, stacked.tolist(), strict=True))
    return values


def _describe_other_leaves(name: str, tree_spec: TreeSpec) -> Facts:
    facts: Facts = {}
    for path, leaf in zip(pytrees.leaf_paths(tree_spec.spec), tree_spec.leaves, strict=True):
        if isinstance(leaf, Opened):
            facts |= _describe_module(name + path, leaf.module_spec)
        elif isinstance(leaf, Constant):
            text = _describe_value(leaf.value)
            if text is not None:
                facts[name + path] = text
    return facts


def _describe_module(root: str, module_spec: ModuleSpec) -> Facts:
    """Describe what is frozen, and each submodule's class, mode and numbers such as a momentum."""
    frozen = module_spec.names[module_spec.frozen]
    facts = {f"{root}.{name}.requires_grad": "False" for name in frozen}
    for part in module_spec.parts:
        path = f"{root}.{part.path}".rstrip(".")
        if issubclass(part.cls, nn.SyncBatchNorm) and part.atoms["training"]:
            raise TypeError(
                f"{path} is a SyncBatchNorm, whose own collectives would mix the clients of "
                "different ranks, or hang. With group=, use BatchNorm."
            )
        facts[path] = f"a {part.cls.__name__}"
        for name, value in sorted(part.atoms.items()):
            if isinstance(value, str) or any(word in name for word in _PROCESS_WORDS):
                continue
            text = _describe_value(value)
            if text is not None:
                facts[f"{path}.{name}"] = text
    return facts


def _describe_value(value: object) -> str | None:
    """Return None for an object, such as a function, that processes cannot compare."""
    if isinstance(value, (bool, str)):
        return repr(value)
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if isinstance(value, numbers.Real):
        return repr(float(value)).removesuffix(".0")
    if isinstance(value, tuple):
        items = [_describe_value(item) or "..." for item in value]
        return f"({', '.join(items)})"
    return None
