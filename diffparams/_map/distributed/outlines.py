"""A pytree's containers and shapes as JSON, from which another rank builds one like it."""

from __future__ import annotations

import collections
import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._map.distributed.collectives import Json
from diffparams._model import trees
from diffparams._model.model import Model, spec_and_tensors, stacked_flags
from diffparams._utils.pytrees import PyTree


class Outline(NamedTuple):
    """A pytree without the values of its tensors.

    Attributes:
        containers: The nesting, with each tensor's index in its place.
        shapes: Each tensor's shape, in the order of `trees.split`.
        dtypes: The name of each tensor's dtype.
    """

    containers: Json
    shapes: list[list[int]]
    dtypes: list[str]

    def with_rows(self, count: int) -> Outline:
        """Return the outline with this length of every tensor's axis 0."""
        return self._replace(shapes=[[count, *shape[1:]] for shape in self.shapes])

    def zeros(self, device: torch.device, model: Model | None) -> PyTree:
        """Build a tree of zeros. A stack of models takes its shared tensors from `model`."""
        tensors = []
        for shape, dtype in zip(self.shapes, self.dtypes, strict=True):
            tensors.append(torch.zeros(shape, dtype=getattr(torch, dtype), device=device))
        return _decode(self.containers, tensors, model)


def outline_of(tree: PyTree) -> Outline:
    """Return the outline of `tree`."""
    tensors, _ = trees.split(tree)
    # One tensor may be in several places, each of which has an index.
    indices: dict[int, list[int]] = collections.defaultdict(list)
    for index, tensor in enumerate(tensors):
        indices[id(tensor)].append(index)
    return Outline(
        containers=_encode(tree, indices),
        shapes=[list(tensor.shape) for tensor in tensors],
        dtypes=[str(tensor.dtype).removeprefix("torch.") for tensor in tensors],
    )


def _encode(value: object, indices: dict[int, list[int]]) -> Json:
    """Return a plain value as it is, and else a dict whose "kind" says what it stands for."""
    if isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, Tensor) and indices[id(value)]:
        return {"kind": "tensor", "index": indices[id(value)].pop(0)}
    if isinstance(value, Model):
        return _encode_stack(value, indices)
    if isinstance(value, Mapping):
        items = [_encode(item, indices) for item in value.items()]
        return {"kind": "dict", "items": items}
    if _is_record(type(value)):
        return _encode_record(value, indices)
    if isinstance(value, tuple):
        return {"kind": "tuple", "items": [_encode(item, indices) for item in value]}
    if isinstance(value, (list, range)):
        return {"kind": "list", "items": [_encode(item, indices) for item in value]}
    return None


def _encode_stack(stack: Model, indices: dict[int, list[int]]) -> Json:
    module_spec, tensors = spec_and_tensors(stack)
    items = [_encode(tensor, indices) for tensor in tensors]
    return {"kind": "stack", "items": items, "stacked": stacked_flags(module_spec, tensors)}


def _encode_record(record: object, indices: dict[int, list[int]]) -> Json:
    cls = type(record)
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls)]
    else:
        names = list(getattr(cls, "_fields", ()))
    return {
        "kind": "record",
        "module": cls.__module__,
        "class": cls.__name__,
        "names": names,
        "items": [_encode(getattr(record, name), indices) for name in names],
    }


def _decode(node: Json, tensors: Sequence[Tensor], model: Model | None) -> PyTree:
    if not isinstance(node, dict):
        return node
    if node["kind"] == "tensor":
        return tensors[node["index"]]
    items = [_decode(item, tensors, model) for item in node["items"]]
    if node["kind"] == "stack":
        return _decode_stack(items, node["stacked"], model)
    if node["kind"] == "record":
        return _decode_record(node, items)
    containers = {"dict": dict, "tuple": tuple, "list": list}
    return containers[node["kind"]](items)


def _decode_stack(items: list[Tensor], stacked: list[bool], model: Model | None) -> PyTree:
    if model is None:
        return items
    module_spec, shared = spec_and_tensors(model)
    if len(shared) != len(items):
        return items
    tensors = list(shared)
    for index, is_stacked in enumerate(stacked):
        if is_stacked:
            tensors[index] = items[index]
    return Model(module_spec, tensors)


def _decode_record(node: Json, items: list[PyTree]) -> PyTree:
    """Rebuild a record, or give a dict if its class is not at the top of a loaded module."""
    fields = dict(zip(node["names"], items, strict=True))
    cls = getattr(sys.modules.get(node["module"]), node["class"], None)
    if not (isinstance(cls, type) and _is_record(cls)):
        return fields
    if issubclass(cls, tuple):
        return tuple.__new__(cls, items)
    # A `__post_init__` must not transform the fields twice.
    record: object = object.__new__(cls)
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


def _is_record(cls: type) -> bool:
    is_named_tuple = issubclass(cls, tuple) and hasattr(cls, "_fields")
    return is_named_tuple or dataclasses.is_dataclass(cls)
