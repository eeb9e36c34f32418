"""Give an op its rewrite however it is reached: `torch.ops`, an exported graph or TorchScript."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from diffparams._ops import custom_functions, norms
from diffparams._ops.mode import OPERATORS, Rewrite, Rewrites, innermost, rewrites, rule_for
from diffparams._ops.watch import Arguments, Keywords, TorchFunction
from diffparams._torch import calls, functorch

_TRUSTED_NAMESPACES = ("aten", "prim", "prims", "profiler", "diffparams", "higher_order")
_SAME_ARGUMENTS_IN_F = {
    "scaled_dot_product_attention",
    "hardsigmoid",
    "mish",
    "glu",
    "bilinear",
    "one_hot",
}
"""The functions of `F` that take their op's arguments, as all native ones in `torch` do."""
_FAULTY_IN_SCRIPTS = ("_norm(", "embedding", "linalg_")
"""Parts of the names of ops whose higher derivatives need a rewrite."""


@rewrites(OPERATORS)
@functools.lru_cache(maxsize=4096)
def _rule_for_operator(op: TorchFunction) -> Rewrite | None:
    """Return the rule for anything in `torch.ops`, which is that of its public function."""
    qualified_name = calls.operator_name(op)
    if qualified_name is None:
        return None
    namespace, name = qualified_name
    if namespace not in _TRUSTED_NAMESPACES:
        return functools.partial(custom_functions.custom_op, op)
    if qualified_name == ("higher_order", "cond"):
        return _cond
    if namespace != "aten" or str(op).endswith("out"):
        return None
    if name in norms.EXPORTED_BATCH_NORMS:
        return norms.EXPORTED_BATCH_NORMS[name]
    if name in _SAME_ARGUMENTS_IN_F:
        return rule_for(getattr(F, name))
    if name.startswith("linalg_"):
        function = vars(torch.linalg).get(name.removeprefix("linalg_"))
    else:
        function = vars(torch).get(name)
    is_native = isinstance(function, type(torch.add))
    if not is_native:
        return None
    return rule_for(function)


def _cond(
    mode: Rewrites,
    pred: Tensor | bool,
    true_fn: Callable[..., object],
    false_fn: Callable[..., object],
    operands: Sequence[object],
) -> object:
    """Branch in Python. The op's backward pass traces both branches, and would not rewrite them."""
    branch = true_fn if pred else false_fn
    with mode:
        return branch(*operands)


def _call_scripted(
    function: Any, run_script: Callable[..., object], args: Arguments, kwargs: Keywords
) -> object:
    """Run a TorchScript function by its Python source, since no mode sees into the script."""
    mode = innermost()
    if mode is None or mode.ordinary:
        return run_script(*args, **kwargs)
    source = calls.source_of(function)
    if source is not None:
        return source(*args, **kwargs)

    graph = str(function.inlined_graph)
    may_be_wrong = mode.beyond_one_backward and any(name in graph for name in _FAULTY_IN_SCRIPTS)
    is_plain_second_order = not functorch.transforms_active() and mode.orders <= 2
    if may_be_wrong and (not is_plain_second_order or "weight_norm" in graph):
        raise RuntimeError(
            f"The TorchScript function {function.name} has no Python source, and has an op whose "
            "higher derivatives torch gets wrong here. Call the function that it was made from."
        )
    return run_script(*args, **kwargs)


calls.handle_scripts(_call_scripted)
