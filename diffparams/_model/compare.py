"""Say how two pytrees differ in anything but their tensors' values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from diffparams._model.fingerprint import Fingerprint
from diffparams._model.module_spec import ModuleSpec, Part
from diffparams._model.trees import Constant, Opened, TreeSpec
from diffparams._utils import pytrees


def tree_spec_difference(first: TreeSpec, second: TreeSpec, root: str) -> str | None:
    """How the tree `root` changed from `first` to `second`, or None if it did not."""
    if first.spec != second.spec:
        return f"{root} has the structure {_shown(second.spec)} instead of {_shown(first.spec)}"
    for index, (a, b) in enumerate(zip(first.leaves, second.leaves, strict=True)):
        if a is not b and (how := _leaf_difference(a, b)):
            return f"{root}{pytrees.leaf_paths(first.spec)[index]} {how}"
    return None


def tensor_difference(
    first: Sequence[Tensor], second: Sequence[Tensor], tree_spec: TreeSpec, root: str
) -> str | None:
    """The first change of shape, dtype or device between the tensors of two like trees."""
    for index, (a, b) in enumerate(zip(first, second, strict=True)):
        if a.shape != b.shape or a.dtype != b.dtype or a.device != b.device:
            name = next(n for n in ("shape", "dtype", "device") if getattr(a, n) != getattr(b, n))
            old, new = (tuple(t.shape) if name == "shape" else getattr(t, name) for t in (a, b))
            return f"{tree_spec.paths(root)[index]} has {name} {new} instead of {old}"
    return None


def _shown(spec: pytrees.PyTreeSpec) -> str:
    return repr(spec).removeprefix("PyTreeSpec(").removesuffix(")").partition(", namespace=")[0]


def _leaf_difference(a: Opened | Constant | None, b: Opened | Constant | None) -> str | None:
    if isinstance(a, Opened) and isinstance(b, Opened):
        return _module_spec_difference(a.module_spec, b.module_spec)
    if isinstance(a, Constant) and isinstance(b, Constant):
        if a.value is b.value:
            return None
        prints = Fingerprint(), Fingerprint()
        prints[0].add(a.value)
        prints[1].add(b.value)
        if _same(*prints):
            return None
    return f"is {_kind(b)} instead of {_kind(a)}"


def _kind(leaf: Opened | Constant | None) -> str:
    if isinstance(leaf, Constant):
        return (
            "a Python value"
            if leaf.value is ...
            else f"the {type(leaf.value).__name__} {leaf.value!r:.40}"
        )
    return "a tensor" if leaf is None else "a model"


def _same(a: Fingerprint, b: Fingerprint) -> bool:
    pairs = zip(a.tensors, b.tensors, strict=True)
    return a.facts == b.facts and all(x is y or torch.equal(x, y) for x, y in pairs)


def _module_spec_difference(a: ModuleSpec, b: ModuleSpec) -> str | None:
    if a is b or (a.is_plain and a == b):
        return None
    if [(p.path, p.cls.__name__) for p in a.parts] != [(p.path, p.cls.__name__) for p in b.parts]:
        return f"is a {b.class_name} with other submodules than the first {a.class_name}"
    for x, y in zip(a.parts, b.parts, strict=True):
        if x.cls is not y.cls:
            return f"has another class called {x.cls.__name__}; was it defined twice?"
        for name in x.atoms | x.others | y.atoms | y.others:
            if not _same(_attribute(a, x, name), _attribute(b, y, name)):
                return f"differs in the attribute {f'{x.path}.{name}'.lstrip('.')!r}"
    if a.names != b.names or a.params != b.params:
        return f"has the trainable parameters {b.param_names} instead of {a.param_names}"
    for name, old, new in zip(a.names[: a.buffers.stop], a.shapes, b.shapes, strict=False):
        if old != new:
            return f"has {name!r} with shape {tuple(new)} instead of {tuple(old)}"
    return None if a == b else "ties its parameters differently"


def _attribute(module_spec: ModuleSpec, part: Part, name: str) -> Fingerprint:
    values: dict[str, Any] = part.atoms | part.others
    fingerprint = Fingerprint()
    fingerprint.add_attributes(module_spec, {name: values[name]} if name in values else {})
    return fingerprint
