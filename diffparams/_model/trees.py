"""Any pytree as a flat list of tensors, and a skeleton that takes new tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor, nn

from diffparams._model import binding
from diffparams._model.model import Model, functional, parts, stacked_flags
from diffparams._model.module_spec import ModuleSpec, take_apart
from diffparams._utils import pytrees


class Opened(NamedTuple):
    """A leaf that stands for `count` tensors: a Model, or a module."""

    module_spec: ModuleSpec
    size: int
    is_model: bool


class Constant(NamedTuple):
    """A leaf that is no tensor: a number, a string, a function or any other object."""

    value: Any


class TreeSpec(NamedTuple):
    """A pytree without its tensors. Each leaf is None where a tensor was."""

    spec: pytrees.PyTreeSpec
    leaves: tuple[Opened | Constant | None, ...]

    def fill(self, tensors: Sequence[Any]) -> Any:
        """The tree around `tensors`. Its modules are private copies, with their own buffers."""
        if not any(self.leaves):
            return self.spec.unflatten(tensors)
        leaves, at = [], 0
        for leaf in self.leaves:
            if leaf is None:
                leaves.append(tensors[at])
                at += 1
            elif isinstance(leaf, Constant):
                leaves.append(leaf.value)
            else:
                make = Model if leaf.is_model else binding.private_copy
                leaves.append(make(leaf.module_spec, tensors[at : at + leaf.size]))
                at += leaf.size
        return self.spec.unflatten(leaves)

    def like_gradients(self, values: Sequence[Any]) -> Any:
        """The tree with a value per tensor, a dict per Model, and None for every other leaf."""
        leaves, at = [], 0
        for leaf in self.leaves:
            if leaf is None:
                leaves.append(values[at])
                at += 1
            elif isinstance(leaf, Opened):
                leaves.append(dict(zip(leaf.module_spec.param_names, values[at:], strict=False)))
                at += leaf.size
            else:
                leaves.append(None)
        return self.spec.unflatten(leaves)

    def paths(self, root: str) -> list[str]:
        """The name of each tensor, for errors, in a tree called `root`."""
        paths = []
        for path, leaf in zip(pytrees.leaf_paths(self.spec), self.leaves, strict=True):
            if leaf is None:
                paths.append(root + path)
            elif isinstance(leaf, Opened):
                paths += [f"{root}{path}.{name}" for name in leaf.module_spec.names[: leaf.size]]
        return paths

    def mapped(self, tensors: Sequence[Tensor], *, outside: bool = True) -> list[bool]:
        """Which tensors have the client axis: those that models stack, and `outside` models."""
        flags: list[bool] = []
        for leaf in self.leaves:
            if leaf is None:
                flags.append(outside)
            elif isinstance(leaf, Opened):
                flags += stacked_flags(
                    leaf.module_spec, tensors[len(flags) : len(flags) + leaf.size]
                )
        return flags

    def in_group(self, group: str, *, outside: bool) -> list[bool]:
        """For each tensor, whether its blueprint has it in `group`; `outside` if it has none."""
        flags = []
        for leaf in self.leaves:
            if leaf is None:
                flags.append(outside)
            elif isinstance(leaf, Opened):
                members = range(leaf.size)[getattr(leaf.module_spec, group)]
                flags += [index in members for index in range(leaf.size)]
        return flags

    def sizes(self) -> list[int]:
        """How many tensors each child of the root holds."""
        counts = (1 if leaf is None else getattr(leaf, "size", 0) for leaf in self.leaves)
        return [sum(islice(counts, child.num_leaves)) for child in self.spec.children()]

    @property
    def has_modules(self) -> bool:
        return any(isinstance(leaf, Opened) and not leaf.is_model for leaf in self.leaves)


_TENSOR, _NOTHING = TreeSpec(pytrees.flatten(0)[1], (None,)), TreeSpec(pytrees.flatten(None)[1], ())
"""The commonest trees, which a scalar step would otherwise spend its time on."""


def split(tree: Any, *, as_models: bool = False) -> tuple[list[Tensor], TreeSpec]:
    """The tensors of `tree`, those in Models and modules included, and the rest.

    With `as_models`, the skeleton gives back a Model for each module.
    """
    if type(tree) is Tensor:
        return [tree], _TENSOR
    return ([], _NOTHING) if tree is None else _split(*pytrees.flatten(tree), as_models)


def split_like(
    tree: Any, spec: pytrees.PyTreeSpec, *, as_models: bool = False
) -> tuple[list[Tensor], TreeSpec]:
    """`split`, with dict items in the order of `spec` if that is all the difference."""
    leaves, own = pytrees.flatten(tree)
    if own != spec and own.is_prefix(spec) and spec.is_prefix(own):
        leaves, own = spec.flatten_up_to(tree), spec
    return _split(leaves, own, as_models)


def _split(leaves: list[Any], spec: Any, as_models: bool) -> tuple[list[Tensor], TreeSpec]:
    tensors: list[Tensor] = []
    kinds: list[Opened | Constant | None] = []
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            tensors.append(leaf)
            kinds.append(None)
        elif isinstance(leaf, (Model, nn.Module)):
            is_model = as_models or isinstance(leaf, Model)
            module_spec, own = parts(functional(leaf)) if is_model else take_apart(leaf)  # type: ignore[arg-type]
            tensors += own
            kinds.append(Opened(module_spec, len(own), is_model))
        else:
            kinds.append(Constant(leaf))
    return tensors, TreeSpec(spec, tuple(kinds))


def map_tensors(fn: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """`tree` with `fn` applied to every tensor."""
    tensors, tree_spec = split(tree)
    return tree_spec.fill([fn(tensor) for tensor in tensors])


def isolated(tree: Any) -> Any:
    """`tree` with private copies in place of its modules."""
    tensors, tree_spec = split(tree)
    return tree_spec.fill(tensors) if tree_spec.has_modules else tree


def put(tensors: Sequence[Tensor], places: Iterable[int], new: Iterable[Tensor]) -> list[Tensor]:
    """A copy of the list, with the `new` tensors at these places."""
    found = list(tensors)
    for place, tensor in zip(places, new, strict=True):
        found[place] = tensor
    return found
