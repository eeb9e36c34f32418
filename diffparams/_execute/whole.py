"""Compile a verb whole, checks and plan included, where its plan is one compiled call anyway.

Checking and planning take as long as a small compiled job does. The trace's guards cover all that
they read, so a later call that passes the guards can do without them. For a small model on a CPU,
the verb is compiled for one client, and an accelerator runs that program for each.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from diffparams._batches.cohorts import Cohort
from diffparams._compile import cache
from diffparams._execute import executor
from diffparams._model import trees
from diffparams._model.model import functional
from diffparams._model.trees import Constant
from diffparams._plan import planner
from diffparams._plan.job import Job
from diffparams._runtime import scope
from diffparams._runtime.accelerators import CPU_LOOP
from diffparams._tree import objects

_OUTSIDE = {"group", "progress", "out", "backward"}
"""The options that act on more than the call's result."""


def call(
    verb: Any, arguments: dict[str, Any], name: str, fn: Callable[..., Any] | None = None
) -> Any:
    """`verb(**arguments)` as one program, or `fn` of that result; None if the verb must run."""
    if (given := _given(verb, arguments)) is None:
        return None
    tensors, skeleton = trees.split(({}, verb, fn, given))
    found = _find(tensors, skeleton, name, lambda: verb(**arguments), planner.is_one_program)
    try:
        return found and found.program(tensors, found.constants)
    except (RuntimeError, IndexError) as error:
        failure = error
    return _uncompiled(failure, verb, fn, arguments)


def for_each(
    verb: Any,
    arguments: dict[str, Any],
    own: tuple[str, ...],
    name: str,
    fn: Callable[..., Any] | None = None,
) -> Any:
    """The same, by a program for one client. The arguments named in `own` have the client axis."""
    if (given := _given(verb, arguments)) is None:
        return None
    data = {key: given.pop(key) for key in own if key in given}
    tensors, skeleton = trees.split((data, verb, fn, given))
    stacked = skeleton.spec.child(0).num_leaves
    if any(skeleton.leaves[:stacked]) or not (stacked and tensors[0].ndim and tensors[0].is_cpu):
        return None
    if not planner.can_run_each():
        return None
    count, plain = tensors[0].shape[:1], tensors[:stacked]
    if not count[0] or any(t.shape[:1] != count or t.layout != torch.strided for t in plain):
        return None
    firsts = [tensor[:1] for tensor in plain]
    like = firsts + tensors[stacked:]
    found = _find(like, skeleton, name, lambda: verb(**arguments), planner.runs_each)
    try:
        return found and (fast := CPU_LOOP.get()) and fast.for_each(found, tensors, firsts)
    except (RuntimeError, IndexError, MemoryError) as error:
        failure = error
    return _uncompiled(failure, verb, fn, arguments)


def _uncompiled(error: Exception, verb: Any, fn: Any, arguments: dict[str, Any]) -> Any:
    """The verb raises the error again in torch's words, or the loss has its own way to go on."""
    with scope.Scope() as running:
        result = _apply({}, verb, fn, arguments | {"compile": False})
        running.note(scope.Setback(error), "uncompiled")
    return result


def _given(verb: Any, arguments: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments that are not the defaults, unless the verb must run."""
    defaults = verb.__kwdefaults__ | {"compile": arguments["compile"]}
    given = {key: value for key, value in arguments.items() if value is not defaults.get(key, ...)}
    watched = executor.listener.get() or torch.is_anomaly_enabled()
    if watched or given.keys() & _OUTSIDE or not cache.can_run_compiled():
        return None
    given["model"] = functional(given["model"])
    return given


def _find(
    tensors: list[Tensor],
    skeleton: trees.Skeleton,
    name: str,
    run: Callable[[], Any],
    suits: Callable[[Job, list[Cohort]], bool],
) -> cache.Found | None:
    constants = (leaf.value for leaf in skeleton.leaves if type(leaf) is Constant)
    if not all(callable(value) or objects.is_atom(value) for value in constants):
        return None
    return cache.find(
        _apply, tensors, skeleton, name, lambda: bool(executor.before_work(run, suits))
    )


def _apply(data: dict[str, Any], verb: Any, fn: Any, arguments: dict[str, Any]) -> Any:
    result = verb(**data, **arguments)
    return result if fn is None else fn(result)
