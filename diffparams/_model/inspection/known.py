"""The losses and models that need no check on first use, because all that they do is known."""

from __future__ import annotations

import dis
import math
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from diffparams._model.module_spec import ModuleSpec
from diffparams._torch import internals
from diffparams._utils import objects, pytrees

_ATTRIBUTES = frozenset(
    name
    for group in (
        "nn functional weight bias parameters named_parameters items values shape size T t mT",
        "view reshape flatten squeeze unsqueeze transpose permute cat stack float double long",
        "sum mean square pow abs sqrt exp log sin cos tanh sigmoid relu softmax log_softmax pi",
        "argmax matmul mm linear mse_loss l1_loss cross_entropy nll_loss huber_loss smooth_l1_loss",
        "binary_cross_entropy binary_cross_entropy_with_logits ones_like zeros_like",
    )
    for name in group.split()
)
_BUILTINS = {"sum", "len", "zip", "range", "enumerate"}
_UNKNOWN_STEPS = ("STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "IS_OP", "CONTAINS_OP", "IMPORT")


def is_known(loss: Any, module_spec: ModuleSpec, args: tuple[Any, ...]) -> bool:
    """Whether the model is made of torch's layers alone, and the loss of a few plain ops."""
    return (
        module_spec.is_plain
        and not (module_spec.has_history or module_spec.has_marks)
        and all(map(_is_layer, module_spec.classes))
        and not any(internals.global_module_hooks())
        and all(isinstance(x, Tensor) or objects.is_atom(x) for x in pytrees.flatten(args)[0])
        and _is_plain(loss, set())
    )


def _is_layer(cls: type) -> bool:
    return cls.__module__.startswith("torch.nn.modules.")


def _is_plain(value: Any, seen: set[int]) -> bool:
    if id(value) in seen or any(value is module for module in (torch, torch.nn, F, math)):
        return True
    seen.add(id(value))
    if isinstance(value, Tensor):
        return not value.requires_grad
    if isinstance(value, torch.nn.Module):
        return type(value).__module__ == "torch.nn.modules.loss"
    if objects.is_atom(value):
        return not callable(value) or getattr(value, "__name__", "") in _ATTRIBUTES
    if not isinstance(value, types.FunctionType) or value.__kwdefaults__:
        return False
    held = [*map(objects.cell_value, value.__closure__ or ()), *(value.__defaults__ or ())]
    return _has_plain_code(value.__code__, value.__globals__, seen) and all(
        _is_plain(item, seen) for item in held
    )


def _has_plain_code(code: types.CodeType, scope: dict[str, Any], seen: set[int]) -> bool:
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            fine = step.argval in _ATTRIBUTES
        elif step.opname == "LOAD_GLOBAL":
            name = step.argval
            fine = _is_plain(scope[name], seen) if name in scope else name in _BUILTINS
        elif isinstance(step.argval, types.CodeType):
            fine = _has_plain_code(step.argval, scope, seen)
        else:
            in_place = step.opname == "BINARY_OP" and step.argrepr.endswith("=")
            fine = not (in_place or step.opname.startswith(_UNKNOWN_STEPS))
        if not fine:
            return False
    return True
