"""Which types are containers: the one place that touches optree.

There are two namespaces. Users see a `Model` as a container of its tensors in `"diffparams"`. Our
own code works in a private one, where a `Model` is a leaf that `trees.split` opens itself, and
where dataclasses, mappings and other containers are registered when first met.
"""

from __future__ import annotations

import copy
import dataclasses
import importlib
import threading
from collections.abc import Callable, MutableMapping, Sequence
from types import MappingProxyType, SimpleNamespace
from typing import Any, TypeAlias, TypeVar, dataclass_transform

import optree
from torch import Tensor
from torch.nn import Module

from diffparams._torch import internals
from diffparams._utils import objects

PyTreeSpec = optree.PyTreeSpec
PyTree: TypeAlias = Any
"""A tensor, or any nesting of containers around tensors and other values that a user passes."""
T = TypeVar("T")

_PUBLIC = "diffparams"
_PRIVATE = "diffparams.own"

# optree sorts dict keys and torch does not. These stay entered for good, and affect no one else.
_INSERTION_ORDER = [optree.dict_insertion_ordered(True, namespace=n) for n in (_PUBLIC, _PRIVATE)]
for _setting in _INSERTION_ORDER:
    _setting.__enter__()

_examined: set[type] = set()
_lock = threading.Lock()


def flatten(tree: PyTree) -> tuple[list[PyTree], PyTreeSpec]:
    """Return the leaves of `tree` and its structure."""
    leaves, spec = optree.tree_flatten(tree, namespace=_PRIVATE)
    if _examined.issuperset(map(type, leaves)):
        return leaves, spec
    # A parametrized module has a class of its own, which would keep it alive.
    new = [cls for cls in set(map(type, leaves)) if cls.__module__ != "torch.nn.utils.parametrize"]
    if _examined.issuperset(new):
        return leaves, spec
    with _lock:
        for cls in set(new) - _examined:
            _register_if_container(cls)
            _examined.add(cls)
    return flatten(tree)


def nodes_of_type(tree: PyTree, cls: type[T]) -> list[T]:
    """Return the instances of `cls` in `tree` that are not inside another one."""
    parts, _ = _flatten_down_to(tree, cls)
    return [part for part in parts if isinstance(part, cls)]


def map_nodes(fn: Callable[[T], PyTree], tree: PyTree, cls: type[T]) -> PyTree:
    """Return `tree` with `fn(node)` in place of its `nodes_of_type`, or itself if it has none."""
    parts, spec = _flatten_down_to(tree, cls)
    if not any(isinstance(part, cls) for part in parts):
        return tree
    return spec.unflatten([fn(part) if isinstance(part, cls) else part for part in parts])


def _flatten_down_to(tree: PyTree, cls: type) -> tuple[list[PyTree], PyTreeSpec]:
    # This registers any container that has not been met before.
    flatten(tree)
    return optree.tree_flatten(tree, lambda node: isinstance(node, cls), namespace=_PRIVATE)


def leaf_paths(spec: PyTreeSpec) -> list[str]:
    """Return each leaf's position as Python code, such as `[0]['x']`."""
    return [accessor.codify("") for accessor in spec.accessors()]


def register(
    cls: type,
    flatten: Callable[[Any], tuple[Any, Any]],
    unflatten: Callable[[Any, Any], Any],
    names: Callable[[Any], Sequence[str]] = lambda meta: meta,
    *,
    by_attribute: bool = True,
) -> None:
    """Make `cls` a container for users of optree and of `torch.func`.

    Args:
        flatten: Returns the children of an instance, and its metadata.
        unflatten: Makes an instance from the metadata and the children.
        names: Returns the children's names, for key paths, from the metadata.
        by_attribute: Whether those names are attributes, and not keys.
    """

    def named(value: Any) -> tuple[Any, Any, Any]:
        children, meta = flatten(value)
        return children, meta, names(meta)

    entry = optree.GetAttrEntry if by_attribute else optree.MappingEntry
    optree.register_pytree_node(cls, named, unflatten, path_entry_type=entry, namespace=_PUBLIC)
    internals.register_torch_pytree(
        cls, flatten, lambda children, meta: unflatten(meta, children), names, by_attribute
    )


@dataclass_transform(frozen_default=True, eq_default=False)
def record(cls: type[T]) -> type[T]:
    """Turn a class with annotated fields into a frozen dataclass that is a pytree.

    It gets no `repr`: the class defines one, or derives from `Shown`.
    """
    made: Any = dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
    fields = [field.name for field in dataclasses.fields(made)]

    def flatten(value: T) -> tuple[list[PyTree], tuple[str, ...]]:
        # torch.func takes None for a leaf, and refuses to return one.
        names = tuple(name for name in fields if getattr(value, name) is not None)
        return [getattr(value, name) for name in names], names

    def unflatten(names: tuple[str, ...], children: Sequence[PyTree]) -> T:
        return made(**dict.fromkeys(fields) | dict(zip(names, children, strict=True)))

    register(made, flatten, unflatten)
    return made


def _register_if_container(cls: type) -> None:
    if issubclass(cls, Module):
        return
    if hasattr(cls, "stores") and hasattr(cls, "__copy__"):
        _register_graph(cls)
    elif issubclass(cls, MutableMapping) and hasattr(cls, "batch_dims"):
        _register_tensor_dict(cls)
    elif issubclass(cls, MutableMapping | MappingProxyType):
        _register_mapping(cls)
    elif issubclass(cls, list | tuple) and cls.__module__ != "torch":
        _register_sequence(cls)
    elif dataclasses.is_dataclass(cls) or issubclass(cls, SimpleNamespace):
        _register_attributes(cls)


def _register_private(cls: type, flatten: Any, unflatten: Any, **options: Any) -> None:
    optree.register_pytree_node(cls, flatten, unflatten, namespace=_PRIVATE, **options)


@dataclasses.dataclass(frozen=True)
class _MappingShape:
    keys: tuple[Any, ...]
    empty: Any = dataclasses.field(compare=False)


def _register_mapping(cls: type) -> None:
    """Register a mapping, such as a tokenizer's output. Their constructors agree on nothing."""

    def flatten(mapping: Any) -> tuple[Any, ...]:
        keys = tuple(mapping)
        # A `ModelOutput` is also a dataclass, and forbids removing its items.
        by_keywords = dataclasses.is_dataclass(cls) or cls is MappingProxyType
        empty = None
        if not by_keywords:
            empty = _with_items(mapping, {})
        return [mapping[key] for key in keys], _MappingShape(keys, empty), keys

    def unflatten(shape: _MappingShape, values: Any) -> Any:
        items = dict(zip(shape.keys, values, strict=True))
        if cls is MappingProxyType:
            return cls(items)
        if shape.empty is None:
            return cls(**items)
        return _with_items(shape.empty, items)

    _register_private(cls, flatten, unflatten, path_entry_type=optree.MappingEntry)


def _with_items(mapping: Any, items: dict[Any, Any]) -> Any:
    if not isinstance(mapping, dict):
        new = copy.copy(mapping)
        new.clear()
        new.update(items)
        return new
    # It may be read-only, and may keep each item as an attribute too.
    new = objects.emptied(mapping)
    objects.fill(new, items.items())
    attributes = dict(objects.attributes_of(mapping))
    for name in attributes:
        if name in items or name in mapping:
            attributes[name] = items.get(name)
    objects.set_attributes(new, attributes)
    return new


def _register_sequence(cls: Any) -> None:
    """Register a kind of list or tuple. Its constructor may take anything, so it is not used."""

    def flatten(value: Any) -> tuple[Any, ...]:
        attributes = objects.attributes_of(value)
        return [*value, *attributes.values()], tuple(attributes)

    def unflatten(names: tuple[str, ...], children: Sequence[PyTree]) -> Any:
        items = children[: len(children) - len(names)]
        if issubclass(cls, tuple):
            new = objects.made_of(cls, items)
        else:
            new = list.__new__(cls)
            objects.fill(new, items)
        objects.set_attributes(new, dict(zip(names, children[len(items) :], strict=True)))
        return new

    _register_private(cls, flatten, unflatten)


def _register_graph(cls: type) -> None:
    """Register a graph of torch_geometric, which keeps its data in mappings called `stores`."""

    def flatten(graph: Any) -> tuple[Any, ...]:
        empty = copy.copy(graph)
        for store in empty.stores:
            store.clear()
        keys = tuple(getattr(store, "_key", None) for store in graph.stores)
        return [dict(store) for store in graph.stores], _MappingShape(keys, empty)

    def unflatten(shape: _MappingShape, tables: Any) -> Any:
        graph = copy.copy(shape.empty)
        for store, table in zip(graph.stores, tables, strict=True):
            store.update(table)
        return graph

    _register_private(cls, flatten, unflatten)


def _register_tensor_dict(cls: type) -> None:
    """Register a `TensorDict`, whose `batch_size` must follow when its tensors lose or gain axes.

    Its structure holds, for each entry that is batched, how many axes follow the batch's.
    """
    tensor_dict = importlib.import_module("tensordict").TensorDict

    def flatten(table: Any) -> tuple[Any, ...]:
        keys = tuple(table.keys())
        values = [table[key] for key in keys]
        feature_dims = []
        for value in values:
            is_batched = isinstance(value, Tensor | tensor_dict)
            feature_dims.append(value.ndim - table.batch_dims if is_batched else None)
        return values, (keys, tuple(feature_dims)), keys

    def unflatten(meta: tuple[tuple[str, ...], tuple[int | None, ...]], values: Any) -> Any:
        keys, feature_dims = meta
        items = dict(zip(keys, values, strict=True))
        batch_sizes = set()
        for value, dims in zip(values, feature_dims, strict=True):
            if dims is None:
                continue
            if not isinstance(value, Tensor | tensor_dict):
                # Other values have been put in the tensors' places.
                return items
            batch_sizes.add(value.shape[: max(value.ndim - dims, 0)])
        batch_size = batch_sizes.pop() if len(batch_sizes) == 1 else ()
        return tensor_dict(items, batch_size=batch_size)

    _register_private(cls, flatten, unflatten, path_entry_type=optree.MappingEntry)


def _register_attributes(cls: type) -> None:
    """Register a dataclass or a namespace. Its `__post_init__` must not run a second time."""

    def flatten(value: Any) -> tuple[Any, ...]:
        names = tuple(getattr(value, "__dict__", None) or getattr(cls, "__dataclass_fields__", ()))
        return [getattr(value, name) for name in names], names, names

    def unflatten(names: tuple[str, ...], children: Sequence[PyTree]) -> Any:
        value = cls.__new__(cls)  # type: ignore[call-overload]
        for name, child in zip(names, children, strict=True):
            object.__setattr__(value, name, child)
        return value

    _register_private(cls, flatten, unflatten, path_entry_type=optree.GetAttrEntry)
