"""Refuse bad arguments before any work, by name."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from diffparams._model import trees
from diffparams._model.batches.per_step import PerStep
from diffparams._model.model import Model, parts
from diffparams._model.trees import Constant, TreeSpec
from diffparams._utils import objects, pytrees

TRAINING_STEP = "the training step"
"""What messages call a verb's step, which holds the user's loss and updater."""


def check_callable(fn: Any, name: str, signature: str) -> None:
    if isinstance(fn, Model) or not callable(fn):
        raise TypeError(f"{name} must be a function {signature}, not {type(fn).__name__}.")


def check_count(value: Any, name: str, *, least: int) -> None:
    """`value` is None or a whole number."""
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")


def check_flags(**flags: Any) -> None:
    """A string such as "no" would count as True."""
    for name, value in flags.items():
        if value not in (True, False, None):
            more = ', or "background"' * (name == "compile")
            raise TypeError(f"{name} must be True or False{more}, not {value!r}.")


def check_compile(compile: object) -> bool:
    """Return a verb's `compile` option as a bool. `@verb` has already read "background"."""
    check_flags(compile=compile)
    return bool(compile)


def check_args(args: Any, name: str = "args") -> tuple[Any, ...]:
    if not isinstance(args, (tuple, list)):
        raise TypeError(
            f"{name} must be a tuple, not {type(args).__name__}. Write {name}=(value,)."
        )
    return tuple(args)


def check_loss(loss: Any, model: Model) -> None:
    """`loss` can be called, and `model` has something to differentiate by."""
    check_callable(loss, "loss", "(net, batch) -> scalar")
    is_functional = vars(torch.nn.functional).get(getattr(loss, "__name__", "")) is loss
    if is_functional or type(loss).__module__ == "torch.nn.modules.loss":
        raise TypeError(
            "loss is called as loss(net, batch), not on outputs and targets. Wrap the criterion: "
            "lambda net, batch: criterion(net(batch[0]), batch[1])."
        )
    module_spec, _ = parts(model)
    if not module_spec.param_names:
        raise ValueError(
            f"model ({module_spec.class_name}) has no parameter that requires grad. "
            "Unfreeze one with requires_grad_()."
        )


ONE_BATCH = (
    "Where nothing is trained, as in evaluate(), each client needs one plain batch, such as "
    "default_collate(list(loader.dataset)) from torch.utils.data."
)


def how_to_pass(value: Any) -> str:
    """The way out for an object that stands in a batch where a tensor should."""
    if isinstance(value, (DataLoader, Dataset, Iterator)):
        return f"To train with one step per batch, pass steps(loader) in its place. {ONE_BATCH}"
    return "Convert it to a tensor, or pass it in args."


def list_hint(spec: pytrees.PyTreeSpec) -> str:
    """What to add to an error about a tree that looks like a list of batches."""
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
    """The length of `axis`, on which every tensor of the tree `name` must agree.

    `expected` is a length known from elsewhere, with the name of its source.
    """
    for index, leaf in enumerate(tree_spec.leaves):
        if isinstance(leaf, Constant) and not (objects.is_atom(leaf.value) or callable(leaf.value)):
            raise TypeError(
                f"{name}{pytrees.leaf_paths(tree_spec.spec)[index]} is a "
                f"{type(leaf.value).__name__}, which cannot be split into {unit}. "
                f"{how_to_pass(leaf.value)}"
                + f" For a list with an item for each of the {unit}, pass clients({name})."
                * (tree_spec.spec.type is list and unit != "steps")
            )
    length, source = expected or (None, None)
    for index, (tensor, mapped) in enumerate(zip(tensors, tree_spec.mapped(tensors), strict=True)):
        if not mapped:
            continue
        if tensor.ndim <= axis:
            raise ValueError(
                f"{tree_spec.paths(name)[index]} has shape {tuple(tensor.shape)}, with no axis "
                f"{axis} for the {unit}. Pass what they all share in args."
            )
        if length is None:
            length, first = tensor.shape[axis], index
        elif tensor.shape[axis] != length:
            paths = tree_spec.paths(name)
            hint = list_hint(tree_spec.spec)
            alike = hint or len({(t.ndim, t.dtype) for t in tensors}) == 1
            if alike and tree_spec.spec.type is list and unit != "steps":
                hint = f" If each item of the list is one of the {unit}, pass clients({name})."
            raise ValueError(
                f"{paths[index]} has {tensor.shape[axis]} {unit} along axis {axis} "
                f"but {source or paths[first]} has {length}.{hint}"
            )
    if length is None:
        raise ValueError(f"{name} holds no tensor, so it has no {unit}.")
    return length


def check_devices(**named: Any) -> None:
    """All tensors of the named trees share a device, apart from scalars on the CPU."""
    tensors, _ = trees.split(tuple(named.values()))
    if len({tensor.device for tensor in tensors}) < 2:
        return
    first: dict[torch.device, str] = {}
    for name, tree in named.items():
        tensors, tree_spec = trees.split(tree)
        for tensor, path in zip(tensors, tree_spec.paths(name), strict=True):
            if tensor.ndim or not tensor.is_cpu:
                first.setdefault(tensor.device, path)
    if len(first) > 1:
        (device, path), (other_device, other_path), *_ = first.items()
        raise ValueError(
            f"{other_path} is on device {other_device} but {path} is on {device}. "
            "Move them to one device with to()."
        )


def capture_error(name: str, loser: str) -> RuntimeError:
    """The code called `name` has closed over a tensor, whose gradient `loser` cannot give."""
    advice = "Pass the tensor or its module in, as in args=(lr,), or detach it."
    if name == TRAINING_STEP:
        advice = (
            "If the loss reads it, pass the tensor or its module in args=, or detach it. If a "
            "schedule reads it, as in lr=lambda t: table[t], args cannot reach that: make the "
            "schedule an nn.Module that holds the tensor, and whose forward(t) returns "
            "self.table[t]."
        )
    return RuntimeError(
        f"{name} uses a tensor that requires grad but is not among its arguments, so {loser} would "
        f"lose its gradient. {advice}"
    )
