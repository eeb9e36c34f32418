"""Refuse bad arguments before any work, by name."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from diffparams._model import trees
from diffparams._model.batches.per_step import PerStep
from diffparams._model.model import Model, spec_of
from diffparams._model.trees import Constant, TreeSpec
from diffparams._utils import objects, pytrees
from diffparams._utils.pytrees import PyTree

TRAINING_STEP = "the training step"
"""What messages call a verb's step, which holds the user's loss and updater."""


def check_callable(fn: object, name: str, signature: str) -> None:
    if isinstance(fn, Model) or not callable(fn):
        raise TypeError(f"{name} must be a function {signature}, not {type(fn).__name__}.")


def check_count(value: object, name: str, *, least: int) -> None:
    """Refuse a value that is neither None nor a whole number of at least `least`."""
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")


def check_flags(**flags: object) -> None:
    """Refuse a flag that is not a bool or None. A string such as "no" would count as True."""
    for name, value in flags.items():
        if value in (True, False, None):
            continue
        choices = "True or False"
        if name == "compile":
            choices += ', or "background"'
        raise TypeError(f"{name} must be {choices}, not {value!r}.")


def check_compile(compile: object) -> bool:
    """Return a verb's `compile` option as a bool. `@verb` has already read "background"."""
    check_flags(compile=compile)
    return bool(compile)


def check_args(args: object, name: str = "args") -> tuple[PyTree, ...]:
    """Return `args` as a tuple, or raise if it is neither a tuple nor a list."""
    if not isinstance(args, (tuple, list)):
        raise TypeError(
            f"{name} must be a tuple, not {type(args).__name__}. Write {name}=(value,)."
        )
    return tuple(args)


def check_loss(loss: object, model: Model) -> None:
    """Refuse a `loss` that cannot be one, and a `model` with nothing to differentiate by."""
    check_callable(loss, "loss", "(net, batch) -> scalar")
    is_functional = vars(torch.nn.functional).get(getattr(loss, "__name__", "")) is loss
    if is_functional or type(loss).__module__ == "torch.nn.modules.loss":
        raise TypeError(
            "loss is called as loss(net, batch), not on outputs and targets. Wrap the criterion: "
            "lambda net, batch: criterion(net(batch[0]), batch[1])."
        )
    module_spec = spec_of(model)
    if not module_spec.param_names:
        raise ValueError(
            f"model ({module_spec.class_name}) has no parameter that requires grad. "
            "Unfreeze one with requires_grad_()."
        )


ONE_BATCH = (
    "Where nothing is trained, as in evaluate(), each client needs one plain batch, such as "
    "default_collate(list(loader.dataset)) from torch.utils.data."
)


def how_to_pass(value: object) -> str:
    """Return advice for an object that stands in a batch where a tensor should."""
    if isinstance(value, (DataLoader, Dataset, Iterator)):
        return f"To train with one step per batch, pass steps(loader) in its place. {ONE_BATCH}"
    return "Convert it to a tensor, or pass it in args."


def list_hint(spec: pytrees.PyTreeSpec) -> str:
    """Return what to add to an error about a tree that looks like a list of batches."""
    if spec.type is PerStep:
        spec = spec.child(0)
    if spec.type is not list or any(child.is_leaf() for child in spec.children()):
        return ""
    return " A list counts as one batch: pass steps(batches), or join them with stack()."


def axis_length(
    tensors: Sequence[Tensor],
    tree_spec: TreeSpec,
    name: str,
    unit: str,
    *,
    axis: int = 0,
    expected: tuple[int, str] | None = None,
) -> int:
    """Return the length of `axis`, on which every tensor of a tree must agree.

    Args:
        tensors, tree_spec: The tree, split.
        name: What messages call the tree.
        unit: What the axis counts, such as "clients" or "steps".
        expected: A length that is known from elsewhere, with the name of its source.
    """
    _check_splittable(tree_spec, name, unit)
    indices = [index for index, is_mapped in enumerate(tree_spec.mapped(tensors)) if is_mapped]
    length = None
    if expected is not None:
        length, _ = expected

    for index in indices:
        shape = tensors[index].shape
        if len(shape) <= axis:
            raise ValueError(
                f"{tree_spec.paths(name)[index]} has shape {tuple(shape)}, with no axis "
                f"{axis} for the {unit}. Pass what they all share in args."
            )
        if length is None:
            length = shape[axis]
        elif shape[axis] != length:
            paths = tree_spec.paths(name)
            if expected is None:
                source = paths[indices[0]]
            else:
                _, source = expected
            raise ValueError(
                f"{paths[index]} has {shape[axis]} {unit} along axis {axis} but {source} has "
                f"{length}.{_unequal_lengths_hint(tensors, tree_spec, name, unit)}"
            )
    if length is None:
        raise ValueError(f"{name} holds no tensor, so it has no {unit}.")
    return length


def _check_splittable(tree_spec: TreeSpec, name: str, unit: str) -> None:
    """Refuse a leaf that may hold data of its own, and is not a tensor."""
    for index, leaf in enumerate(tree_spec.leaves):
        if not isinstance(leaf, Constant) or objects.is_atom(leaf.value) or callable(leaf.value):
            continue
        advice = how_to_pass(leaf.value)
        if tree_spec.spec.type is list and unit != "steps":
            advice += f" For a list with an item for each of the {unit}, pass clients({name})."
        raise TypeError(
            f"{name}{pytrees.leaf_paths(tree_spec.spec)[index]} is a "
            f"{type(leaf.value).__name__}, which cannot be split into {unit}. {advice}"
        )


def _unequal_lengths_hint(
    tensors: Sequence[Tensor], tree_spec: TreeSpec, name: str, unit: str
) -> str:
    hint = list_hint(tree_spec.spec)
    are_alike = len({(tensor.ndim, tensor.dtype) for tensor in tensors}) == 1
    if tree_spec.spec.type is list and unit != "steps" and (hint or are_alike):
        return f" If each item of the list is one of the {unit}, pass clients({name})."
    return hint


def check_devices(**named: PyTree) -> None:
    """Refuse trees whose tensors are on several devices. Scalars on the CPU do not count."""
    tensors = trees.tensors_in(tuple(named.values()))
    if len({tensor.device for tensor in tensors}) < 2:
        return
    first: dict[torch.device, str] = {}
    for name, tree in named.items():
        tensors, tree_spec = trees.split(tree, keep_factors=True)
        for tensor, path in zip(tensors, tree_spec.paths(name), strict=True):
            if tensor.ndim or not tensor.is_cpu:
                first.setdefault(tensor.device, path)
    if len(first) > 1:
        (device, path), (other_device, other_path), *_ = first.items()
        raise ValueError(
            f"{other_path} is on device {other_device} but {path} is on {device}. "
            "Move them to one device with to()."
        )


def capture_error(name: str, runner: str) -> RuntimeError:
    """Return the error for code `name` that closes over a tensor that `runner` cannot reach."""
    advice = "Pass the tensor or its module in, as in args=(lr,), or detach it."
    if name == TRAINING_STEP:
        advice = (
            "If the loss reads it, pass the tensor or its module in args=, or detach it. If a "
            "schedule reads it, as in lr=lambda t: table[t], args cannot reach that: make the "
            "schedule an nn.Module that holds the tensor, and whose forward(t) returns "
            "self.table[t]."
        )
    return RuntimeError(
        f"{name} uses a tensor that requires grad but is not among its arguments, so {runner} "
        f"would lose its gradient. {advice}"
    )
