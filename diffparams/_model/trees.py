"""Any pytree as a flat list of tensors and a `TreeSpec`, with Models and modules opened up."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from diffparams._model import binding
from diffparams._model.model import (
    Model,
    functional,
    spec_and_tensors,
    spec_of,
    stacked_flags,
    unformed,
)
from diffparams._model.module_spec import ModuleSpec
from diffparams._model.take_apart import take_apart
from diffparams._utils import pytrees
from diffparams._utils.pytrees import PyTree


class Factors(NamedTuple):
    """A Model's changes without their tensors.

    Attributes:
        tree_spec: That of the dict from slots to changes.
        ndims: For each tensor of the changes, how many axes it has in one model.
    """

    tree_spec: TreeSpec
    ndims: tuple[int, ...]


class Opened(NamedTuple):
    """A leaf that is a Model or a module, and stands for `size` tensors. Any `factors` are last."""

    module_spec: ModuleSpec
    size: int
    is_model: bool
    factors: Factors | None = None

    @property
    def own_size(self) -> int:
        """How many of the tensors are the module's, and no factors."""
        if self.factors is None:
            return self.size
        return self.size - len(self.factors.ndims)

    def fill(self, tensors: Sequence[Tensor]) -> Model | nn.Module:
        """Return the Model, or a private copy of the module, that holds `tensors`."""
        if self.factors is not None:
            changes = self.factors.tree_spec.fill(tensors[self.own_size :])
            return Model(self.module_spec, tensors[: self.own_size], changes)
        if self.is_model:
            return Model(self.module_spec, tensors)
        return binding.private_copy(self.module_spec, tensors)

    def mapped(self, tensors: Sequence[Tensor]) -> list[bool]:
        """Return for each of the leaf's tensors whether it has the client axis."""
        if self.factors is None:
            return stacked_flags(self.module_spec, tensors)
        pairs = zip(tensors[self.own_size :], self.factors.ndims, strict=True)
        factor_flags = [tensor.ndim > ndim for tensor, ndim in pairs]
        return stacked_flags(self.module_spec, tensors[: self.own_size]) + factor_flags

    def names(self) -> list[str]:
        """Return what errors call each of the leaf's tensors."""
        names = self.module_spec.names[: self.own_size]
        if self.factors is None:
            return names
        slots = self.factors.tree_spec.spec.entries()
        for slot, count in zip(slots, self.factors.tree_spec.sizes(), strict=True):
            names += [f"{self.module_spec.names[slot]}'s factor {n}" for n in range(count)]
        return names


class Constant(NamedTuple):
    """A leaf that is no tensor: a number, a string, a function or any other object."""

    value: Any


Leaf = Opened | Constant | None
"""What a `TreeSpec` keeps of a leaf. Of a tensor, it keeps None."""


_ANY_VALUE = Constant(...)


def _tensor_count(leaf: Leaf) -> int:
    if leaf is None:
        return 1
    if isinstance(leaf, Opened):
        return leaf.size
    return 0


class TreeSpec(NamedTuple):
    """A pytree without its tensors.

    Attributes:
        spec: The structure of its containers.
        leaves: What it has at each leaf of that structure.
    """

    spec: pytrees.PyTreeSpec
    leaves: tuple[Leaf, ...]

    def _with_starts(self) -> Iterator[tuple[Leaf, int]]:
        """Yield each leaf, with the index of its first tensor in the flat list."""
        start = 0
        for leaf in self.leaves:
            yield leaf, start
            start += _tensor_count(leaf)

    def fill(self, tensors: Sequence[Any]) -> PyTree:
        """Return the tree around `tensors`. Its modules are private copies, buffers included."""
        if not any(self.leaves):
            return self.spec.unflatten(tensors)
        values = []
        start = 0
        for leaf in self.leaves:
            if leaf is None:
                values.append(tensors[start])
                start += 1
            elif isinstance(leaf, Constant):
                values.append(leaf.value)
            else:
                values.append(leaf.fill(tensors[start : start + leaf.size]))
                start += leaf.size
        return self.spec.unflatten(values)

    def like_gradients(self, values: Sequence[object]) -> PyTree:
        """Return the tree with a value for each tensor, a dict for each Model, and else None."""
        filled: list[object] = []
        for leaf, start in self._with_starts():
            if leaf is None:
                filled.append(values[start])
            elif isinstance(leaf, Opened):
                filled.append(dict(zip(leaf.module_spec.param_names, values[start:], strict=False)))
            else:
                filled.append(None)
        return self.spec.unflatten(filled)

    def paths(self, root: str) -> list[str]:
        """Return the name of each tensor, for errors, in a tree that is called `root`."""
        paths = []
        for path, leaf in zip(pytrees.leaf_paths(self.spec), self.leaves, strict=True):
            if leaf is None:
                paths.append(root + path)
            elif isinstance(leaf, Opened):
                paths += [f"{root}{path}.{name}" for name in leaf.names()]
        return paths

    def mapped(self, tensors: Sequence[Tensor], *, outside: bool = True) -> list[bool]:
        """Return for each tensor whether it has the client axis.

        A model's tensors show that by their shapes. For any other tensor the answer is `outside`.
        """
        if not any(self.leaves):
            return [outside] * len(self.leaves)
        flags: list[bool] = []
        for leaf in self.leaves:
            if leaf is None:
                flags.append(outside)
            elif isinstance(leaf, Opened):
                start = len(flags)
                flags += leaf.mapped(tensors[start : start + leaf.size])
        return flags

    def in_group(
        self, group: Literal["params", "frozen", "buffers", "attributes"], *, outside: bool
    ) -> list[bool]:
        """Return for each tensor whether its model has it in `group`, or else `outside`."""
        flags = []
        for leaf in self.leaves:
            if leaf is None:
                flags.append(outside)
            elif isinstance(leaf, Opened):
                members = range(leaf.size)[getattr(leaf.module_spec, group)]
                flags += [index in members for index in range(leaf.size)]
        return flags

    def without_python_values(self) -> TreeSpec:
        """Return the spec with one placeholder for all Python values, to compare all the rest."""
        if not any(self.leaves):
            return self
        leaves = [_ANY_VALUE if isinstance(leaf, Constant) else leaf for leaf in self.leaves]
        return self._replace(leaves=tuple(leaves))

    def sizes(self) -> list[int]:
        """Return how many tensors each child of the root holds."""
        sizes = []
        start = 0
        for child in self.spec.children():
            stop = start + child.num_leaves
            sizes.append(sum(map(_tensor_count, self.leaves[start:stop])))
            start = stop
        return sizes

    @property
    def has_modules(self) -> bool:
        """Whether the tree holds a module, as opposed to a Model."""
        return any(isinstance(leaf, Opened) and not leaf.is_model for leaf in self.leaves)


# The commonest trees, on which a scalar step would otherwise spend its time.
_TENSOR_CLASSES = frozenset({Tensor, nn.Parameter})
_OPENED_CLASSES = (Model, nn.Module)
_ONE_TENSOR = TreeSpec(spec=pytrees.flatten(0)[1], leaves=(None,))
_NOTHING = TreeSpec(spec=pytrees.flatten(None)[1], leaves=())


def split(
    tree: PyTree, *, as_models: bool = False, keep_factors: bool = False
) -> tuple[list[Tensor], TreeSpec]:
    """Return the tensors of `tree`, those in Models and modules included, and the rest of it.

    Args:
        as_models: Filling the rest gives a Model in place of each module.
        keep_factors: A weight that a Model holds as a base and factors comes as those, and is not
            formed. That suits whatever looks at, copies or picks clients from the tensors, but not
            arithmetic on them.
    """
    if type(tree) is Tensor:
        return [tree], _ONE_TENSOR
    if tree is None:
        return [], _NOTHING
    values, spec = pytrees.flatten(tree)
    return _split_leaves(values, spec, as_models=as_models, keep_factors=keep_factors)


def split_like(
    tree: PyTree, spec: pytrees.PyTreeSpec, *, as_models: bool = False
) -> tuple[list[Tensor], TreeSpec]:
    """Split `tree`, with its dicts' items in the order of `spec` if that is the only difference."""
    values, actual = pytrees.flatten(tree)
    if actual != spec and actual.is_prefix(spec) and spec.is_prefix(actual):
        return _split_leaves(spec.flatten_up_to(tree), spec, as_models=as_models)
    return _split_leaves(values, actual, as_models=as_models)


def _split_leaves(
    values: list[Any], spec: pytrees.PyTreeSpec, *, as_models: bool, keep_factors: bool = False
) -> tuple[list[Tensor], TreeSpec]:
    if _TENSOR_CLASSES.issuperset(map(type, values)):
        return values, TreeSpec(spec, (None,) * len(values))
    tensors: list[Tensor] = []
    leaves: list[Leaf] = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
            leaves.append(None)
        elif not isinstance(value, _OPENED_CLASSES):
            leaves.append(Constant(value))
        elif isinstance(value, Model) or as_models:
            held, leaf = _split_model(functional(value), keep_factors=keep_factors)
            tensors += held
            leaves.append(leaf)
        else:
            module_spec, held = take_apart(value)
            tensors += held
            leaves.append(Opened(module_spec, size=len(held), is_model=False))
    return tensors, TreeSpec(spec, tuple(leaves))


def _split_model(model: Model, *, keep_factors: bool) -> tuple[Sequence[Tensor], Opened]:
    bases, changes = unformed(model)
    if not (changes and keep_factors):
        module_spec, tensors = spec_and_tensors(model)
        return tensors, Opened(module_spec, size=len(tensors), is_model=True)

    factors, tree_spec = split(dict(changes))
    client_axes: list[int] = []
    for change, count in zip(changes.values(), tree_spec.sizes(), strict=True):
        client_axes += [len(change.batch_shape)] * count
    ndims = tuple(factor.ndim - axes for factor, axes in zip(factors, client_axes, strict=True))
    tensors = [*bases, *factors]
    layout = Factors(tree_spec=tree_spec, ndims=ndims)
    return tensors, Opened(spec_of(model), size=len(tensors), is_model=True, factors=layout)


def tensors_in(tree: PyTree) -> list[Tensor]:
    """Return the tensors of `tree`, with those in Models and modules, whose factors stay apart."""
    tensors, _ = split(tree, keep_factors=True)
    return tensors


def map_tensors(
    fn: Callable[[Tensor], Tensor], tree: PyTree, *, keep_factors: bool = False
) -> PyTree:
    """Return `tree` with `fn` applied to every tensor. `keep_factors` is as in `split`."""
    tensors, tree_spec = split(tree, keep_factors=keep_factors)
    return tree_spec.fill([fn(tensor) for tensor in tensors])


def isolated(tree: PyTree) -> PyTree:
    """Return `tree` with private copies in place of its modules."""
    values, spec = pytrees.flatten(tree)
    if not any(map(isinstance, values, itertools.repeat(nn.Module))):
        return tree
    tensors, tree_spec = _split_leaves(values, spec, as_models=False, keep_factors=True)
    return tree_spec.fill(tensors)


def put(tensors: Sequence[Tensor], places: Iterable[int], new: Iterable[Tensor]) -> list[Tensor]:
    """Return a copy of the list `tensors` that has the `new` ones at the indices `places`."""
    result = list(tensors)
    for place, tensor in zip(places, new, strict=True):
        result[place] = tensor
    return result
