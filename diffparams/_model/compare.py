"""Say how two pytrees differ in anything but the values of their tensors."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffparams._model.fingerprint import Fingerprint
from diffparams._model.module_spec import ModuleSpec, Part
from diffparams._model.trees import Constant, Leaf, Opened, TreeSpec
from diffparams._utils import pytrees


class Form(NamedTuple):
    """All that is compared of a tensor."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def difference_from(self, old: Form) -> str | None:
        """Describe the first difference, or return None if there is none."""
        if self.shape != old.shape:
            return f"shape {tuple(self.shape)} instead of {tuple(old.shape)}"
        if self.dtype != old.dtype:
            return f"dtype {self.dtype} instead of {old.dtype}"
        if self.device != old.device:
            return f"device {self.device} instead of {old.device}"
        return None


_fields_of_form = operator.attrgetter(*Form._fields)


def forms(tensors: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    """Return the fields of each tensor's `Form` as a plain tuple, which is quicker to make."""
    return list(map(_fields_of_form, tensors))


def tree_spec_difference(old: TreeSpec, new: TreeSpec, root: str) -> str | None:
    """Describe how the tree called `root` has changed, or return None if it has not."""
    if old.spec != new.spec:
        return f"{root} has the structure {_structure(new)} instead of {_structure(old)}"
    if not any(old.leaves) and not any(new.leaves):
        return None
    for index, (old_leaf, new_leaf) in enumerate(zip(old.leaves, new.leaves, strict=True)):
        if old_leaf is new_leaf:
            continue
        difference = _leaf_difference(old_leaf, new_leaf)
        if difference is not None:
            path = pytrees.leaf_paths(old.spec)[index]
            return f"{root}{path} {difference}"
    return None


def tensor_difference(
    old: Sequence[Tensor], new: Sequence[Tensor], tree_spec: TreeSpec, root: str
) -> str | None:
    """Describe the first change of shape, dtype or device among the tensors of the tree `root`."""
    old_forms, new_forms = forms(old), forms(new)
    if old_forms == new_forms:
        return None
    for index, (before, after) in enumerate(zip(old_forms, new_forms, strict=True)):
        difference = Form(*after).difference_from(Form(*before))
        if difference is not None:
            return f"{tree_spec.paths(root)[index]} has {difference}"
    return None


def _structure(tree_spec: TreeSpec) -> str:
    """Show the containers of a tree, with a star for each leaf."""
    text = repr(tree_spec.spec).removeprefix("PyTreeSpec(").removesuffix(")")
    structure, _, _ = text.partition(", namespace=")
    return structure


def _leaf_difference(old: Leaf, new: Leaf) -> str | None:
    if isinstance(old, Opened) and isinstance(new, Opened):
        return _module_difference(old.module_spec, new.module_spec)
    if isinstance(old, Constant) and isinstance(new, Constant) and _is_same_constant(old, new):
        return None
    return f"is {_describe(new)} instead of {_describe(old)}"


def _is_same_constant(old: Constant, new: Constant) -> bool:
    return old.value is new.value or _are_equal(_of_value(old.value), _of_value(new.value))


def _describe(leaf: Leaf) -> str:
    if leaf is None:
        return "a tensor"
    if isinstance(leaf, Opened):
        return "a model"
    if leaf.value is ...:
        return "a Python value"
    return f"the {type(leaf.value).__name__} {leaf.value!r:.40}"


def _module_difference(old: ModuleSpec, new: ModuleSpec) -> str | None:
    if old is new or (old.is_plain and old == new):
        return None
    if _submodules(old) != _submodules(new):
        return f"is a {new.class_name} with other submodules than the first {old.class_name}"

    for old_part, new_part in zip(old.parts, new.parts, strict=True):
        if old_part.cls is not new_part.cls:
            return f"has another class called {old_part.cls.__name__}; was it defined twice?"
        for name in old_part.atoms | old_part.others | new_part.atoms | new_part.others:
            before = _of_attribute(old, old_part, name)
            after = _of_attribute(new, new_part, name)
            if not _are_equal(before, after):
                path = f"{old_part.path}.{name}".lstrip(".")
                return f"differs in the attribute {path!r}"

    if old.names != new.names or old.params != new.params:
        return f"has the trainable parameters {new.param_names} instead of {old.param_names}"
    for index in range(old.buffers.stop):
        old_shape = tuple(old.shapes[index])
        new_shape = tuple(new.shapes[index])
        if old_shape != new_shape:
            return f"has {old.names[index]!r} with shape {new_shape} instead of {old_shape}"
    if old != new:
        return "ties its parameters differently"
    return None


def _submodules(spec: ModuleSpec) -> list[tuple[str, str]]:
    return [(part.path, part.cls.__name__) for part in spec.parts]


def _of_value(value: object) -> Fingerprint:
    fingerprint = Fingerprint()
    fingerprint.add(value)
    return fingerprint


def _of_attribute(spec: ModuleSpec, part: Part, name: str) -> Fingerprint:
    """Return the fingerprint of one attribute of a module, which the module may lack."""
    attributes = part.atoms | part.others
    fingerprint = Fingerprint()
    if name in attributes:
        fingerprint.add_attributes(spec, {name: attributes[name]})
    return fingerprint


def _are_equal(first: Fingerprint, second: Fingerprint) -> bool:
    if first.facts != second.facts:
        return False
    pairs = zip(first.tensors, second.tensors, strict=True)
    return all(one is other or torch.equal(one, other) for one, other in pairs)
