"""Give an op its rewrite however it is reached: `torch.ops`, an exported graph or TorchScript."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from diffparams._ops import custom_functions, norms
from diffparams._ops.mode import OPERATORS, Rewrite, Rewrites, innermost, rewrites, rule_for
from diffparams._torch import calls, functorch

_OWN = ("aten", "prim", "prims", "profiler", "diffparams", "higher_order")
_LIKE_F = {"scaled_dot_product_attention", "hardsigmoid", "mish", "glu", "bilinear", "one_hot"}
"""The functions of `F` that take their op's arguments, as all native ones in `torch` do."""


@rewrites(OPERATORS)
@functools.lru_cache(maxsize=4096)
def _rule_of(op: Any) -> Rewrite | None:
    if (found := calls.operator_name(op)) is None:
        return None
    namespace, name = found
    if namespace not in _OWN:
        return lambda mode, *args, **kwargs: custom_functions.custom_op(mode, op, *args, **kwargs)
    if found == ("higher_order", "cond"):
        return _cond
    if namespace != "aten" or str(op).endswith("out"):
        return None
    if name in norms.NATIVE:
        return norms.NATIVE[name]
    if name in _LIKE_F:
        return rule_for(getattr(F, name))
    homes = (torch, torch.linalg)[name.startswith("linalg_")]
    function = vars(homes).get(name.removeprefix("linalg_"))
    return rule_for(function) if isinstance(function, type(torch.add)) else None


def _cond(mode: Rewrites, condition: Any, first: Any, second: Any, operands: Any) -> Any:
    """Its own backward pass traces both branches, and would not rewrite them."""
    with mode:
        return (first if condition else second)(*operands)


def _scripted(function: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """No mode sees into TorchScript, so its Python source runs instead."""
    mode = innermost()
    if mode is None or mode.ordinary:
        return run(*args, **kwargs)
    if (source := calls.source_of(function)) is not None:
        return source(*args, **kwargs)
    kinds = str(function.inlined_graph)
    if not mode.exact or not any(op in kinds for op in ("_norm(", "embedding", "linalg_")):
        return run(*args, **kwargs)
    if functorch.transforms_active() or "weight_norm" in kinds or mode.orders > 2:
        raise RuntimeError(
            f"The TorchScript function {function.name} has no Python source, and has an op whose "
            "higher derivatives torch gets wrong here. Call the function that it was made from."
        )
    return run(*args, **kwargs)


calls.handle_scripts(_scripted)
