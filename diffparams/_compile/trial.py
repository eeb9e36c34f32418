"""Run a traced function once without its trace, if it holds a loss that is new and not known."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from diffparams._compile.program import Program
from diffparams._model import trees
from diffparams._model.trees import TreeSpec
from diffparams._utils import generators, scope
from diffparams._utils.numerics import epsilon, is_differentiable

is_running = contextvars.ContextVar("diffparams.trial", default=False)
"""A verb that is compiled whole must then run as written."""


def objection(
    fn: Callable[..., Any],
    tensors: list[Tensor],
    tree_spec: TreeSpec,
    program: Program,
    constants: list[Tensor],
) -> scope.FallbackReason | None:
    """Why the function must run uncompiled, if it must. The run checks its losses on first use."""
    device = max(tensors, key=Tensor.numel).device if tensors else torch.device("cpu")
    with scope.Scope(differentiable=True) as call, generators.forked(device):
        earlier, token = set(call.notes), is_running.set(True)
        try:
            expected = [t.detach() for t in trees.split(fn(*tree_spec.fill(tensors)))[0]]
            found = program.traced_results(tensors, constants)
        except (torch.OutOfMemoryError, MemoryError):
            return None
        except Exception as error:
            scope.raise_interruption(error)
            return scope.FallbackReason(error)
        finally:
            is_running.reset(token)
        for fallback_reason in call.notes.keys() - earlier:
            return fallback_reason
    if found is None or [t.shape for t in found] != [t.shape for t in expected]:
        # A factored pass may give its terms in another form.
        return None
    pairs = [pair for pair in zip(found, expected, strict=True) if is_differentiable(pair[1])]
    gap: float = sum(float((a.detach() - b).abs().cpu().double().square().sum()) for a, b in pairs)
    size = sum(float(b.abs().cpu().double().square().sum()) for _, b in pairs)
    # Over all results, since Adam turns the rounding of a zero gradient into a whole step.
    share = max([0.05, *(4 * epsilon(b) ** 0.5 for _, b in pairs)])
    if gap**0.5 > share * size**0.5 + 1e-4:
        return scope.FallbackReason(RuntimeError("on first use, its trace gave other results."))
    return None
