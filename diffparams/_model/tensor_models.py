"""A tensor or a pytree of tensors as the model of `adapt` and `maml`.

The verb puts the tensors into a module of ours, and so runs as it does for any other. Only the loss
and the result see the pytree.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from diffparams._model import member_axes
from diffparams._model.gradient import Loss
from diffparams._model.model import Model, functional, spec_and_tensors, spec_of
from diffparams._torch import modules as torch_modules
from diffparams._utils import pytrees
from diffparams._utils.numerics import is_differentiable
from diffparams._utils.pytrees import PyTree


class Tensors(nn.Module):
    """The module whose parameters are the tensors of a pytree. Those of integers are frozen.

    Attributes:
        tree: The pytree. In a copy of the module it holds the copy's tensors, as any list does.
    """

    def __init__(self, tree: PyTree, params: dict[str, nn.Parameter]) -> None:
        super().__init__()
        # Assigning a lone Parameter would register it.
        vars(self)["tree"] = tree
        self._names = tuple(params)
        # A key may be any string, and an attribute may not, so the slots are numbered.
        for number, param in enumerate(params.values()):
            self.register_parameter(str(number), param)

    def named_parameters(self, *_: object, **__: object) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield the tensors with their key paths."""
        return zip(self._names, vars(self)[torch_modules.PARAMETERS].values(), strict=True)


@dataclasses.dataclass(frozen=True)
class _LossOfTree:
    """Calls a loss with the pytree. As a dataclass, it shows the tensors of a loss that has any."""

    loss: Loss

    def __call__(self, net: Tensors, /, *args: PyTree) -> PyTree:
        return self.loss(net.tree, *args)


def as_model(model: PyTree) -> Model:
    """Return the `Model` of a module, or of a tensor or a pytree of tensors."""
    if isinstance(model, Model | nn.Module):
        return functional(model)
    leaves, structure = pytrees.flatten(model)
    tensors = _named_tensors(model, leaves, _key_paths(structure))

    # The spec outlives the call in caches, so it is made from tensors that have no memory.
    blanks = {name: _blank(tensor) for name, tensor in tensors.items()}
    unplaced = iter(blanks.values())
    blank_leaves = [next(unplaced) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    spec = spec_of(functional(Tensors(structure.unflatten(blank_leaves), blanks)))
    paths = list(tensors)
    if len(spec.names) > len(paths):
        raise TypeError(
            "model holds a tensor inside an object that is no pytree. Put it in a dict, a list or "
            "a dataclass."
        )
    names = [paths[int(slot)] for slot in spec.names]
    values = [tensors[name] for name in names]
    if member_axes.are_marked(values):
        # The `params` of a stack are one model here, so no updater may take them for members.
        values = [tensor.view_as(tensor) for tensor in values]
    return Model(dataclasses.replace(spec, names=names, sources=()), values)


def loss_of(model: Model, loss: Loss) -> Loss:
    """Return the loss to call with the model's module, so that the user's gets what it expects."""
    if not _holds_a_tree(model):
        return loss
    return _LossOfTree(loss)


def as_given(model: Model) -> PyTree:
    """Undo `as_model`: return a Model as it is, and the pytree of one that holds a pytree."""
    if not _holds_a_tree(model):
        return model
    spec, tensors = spec_and_tensors(model)
    members = model.batch_shape
    if members:
        pairs = zip(tensors, spec.shapes, strict=True)
        tensors = [tensor.expand(*members, *shape) for tensor, shape in pairs]
    return spec.build(tensors)[0].tree


def _blank(tensor: Tensor) -> nn.Parameter:
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(empty, requires_grad=is_differentiable(tensor))


def _holds_a_tree(model: Model) -> bool:
    return spec_of(model).parts[0].cls is Tensors


def _key_paths(structure: pytrees.PyTreeSpec) -> list[str]:
    """Name each leaf as a module would, such as `"layers.0.weight"`."""
    paths = []
    for accessor in structure.accessors():
        # Only a named tuple's entry has a field.
        keys = [getattr(step, "field", step.entry) for step in accessor]
        paths.append(".".join(map(str, keys)))
    return paths


def _named_tensors(tree: PyTree, leaves: list[PyTree], paths: list[str]) -> dict[str, Tensor]:
    """Return the tensors among the `leaves` of `tree` by their `paths`, if it can be a model."""
    if any(isinstance(leaf, Model | nn.Module) for leaf in leaves):
        raise TypeError(
            f"model is a {type(tree).__name__} that holds a module. To train several apart, pass "
            "stack(modules); to train them together, an nn.ModuleDict; and pass in args a module "
            "that is not trained."
        )
    named = [pair for pair in zip(paths, leaves, strict=True) if isinstance(pair[1], Tensor)]
    if not any(is_differentiable(tensor) for _, tensor in named):
        raise TypeError(
            "model must be an nn.Module or a Model, or a floating-point tensor or a pytree of "
            f"such, not {type(tree).__name__}."
        )
    ((path, count),) = collections.Counter(path for path, _ in named).most_common(1)
    if count > 1:
        raise ValueError(f"model has {count} tensors with the key path {path!r}. Rename a key.")
    return dict(named)
