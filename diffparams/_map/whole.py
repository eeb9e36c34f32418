"""Compile a verb whole, checks and plan included, where its plan is one compiled call anyway.

Checking and planning take as long as a small compiled job does. The trace's guards cover all that
they read, so a later call that passes the guards can do without them. For a small model on a CPU,
the verb is compiled for one client, and an accelerator runs that program for each.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffparams._compile import cache
from diffparams._compile.accelerator import CPU_LOOP
from diffparams._map import executor, planner, sizes
from diffparams._map.groups import ClientGroup
from diffparams._map.job import Job
from diffparams._model import trees
from diffparams._model.batches import rows
from diffparams._model.model import functional
from diffparams._model.trees import Constant
from diffparams._utils import copies, objects, scope

_OUTSIDE = {"group", "progress", "out", "backward"}
"""The options that act on more than the call's result."""


class _Given(NamedTuple):
    """A call. The `clients` are counted only if they differ in nothing but the first tensors."""

    tensors: list[Tensor]
    tree_spec: trees.TreeSpec
    stacked: int = 0
    clients: int = 0


def call(
    verb: Any,
    arguments: dict[str, Any],
    own: tuple[str, ...],
    name: str,
    fn: Callable[..., Any] | None = None,
) -> Any:
    """`verb(**arguments)` as one program, or `fn` of that result; None if the verb must run.

    The arguments named in `own` have the client axis, which is filled up to a round size.
    """
    if (given := _given(verb, arguments, own, fn)) is None:
        return None
    tensors, tree_spec, stacked, count = given
    if added := count and sizes.rounded(count) - count:
        tensors[:stacked] = rows.select(tensors[:stacked], rows.with_copies(count, added))
    suits = functools.partial(planner.is_one_program, added=added)
    try:
        with copies.in_graph(added > 0 and torch.is_grad_enabled()):
            found = _find(tensors, tree_spec, name, lambda: verb(**arguments), suits)
    except copies.Unfit:
        return None
    try:
        result = found and found.program(tensors, found.constants)
        return rows.select(result, range(count)) if added else result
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
    """The same, by a program for one client."""
    if (given := _given(verb, arguments, own, fn)) is None:
        return None
    tensors, tree_spec, stacked, count = given
    if not (count and tensors[0].is_cpu and planner.can_run_each()):
        return None
    firsts = [tensor[:1] for tensor in tensors[:stacked]]
    like = firsts + tensors[stacked:]
    found = _find(like, tree_spec, name, lambda: verb(**arguments), planner.runs_each)
    try:
        return found and (fast := CPU_LOOP.get()) and fast.for_each_client(found, tensors, firsts)
    except (RuntimeError, IndexError, MemoryError) as error:
        failure = error
    return _uncompiled(failure, verb, fn, arguments)


def _uncompiled(error: Exception, verb: Any, fn: Any, arguments: dict[str, Any]) -> Any:
    """The verb raises the error again in torch's words, or the loss has its own way to go on."""
    with scope.Scope() as running:
        result = _apply({}, verb, fn, arguments | {"compile": False})
        running.note(scope.FallbackReason(error), "uncompiled")
    return result


def _given(verb: Any, arguments: dict[str, Any], own: tuple[str, ...], fn: Any) -> _Given | None:
    """The arguments that are not the defaults, unless the verb must run."""
    defaults = verb.__wrapped__.__kwdefaults__ | {"compile": arguments["compile"]}
    given = {key: value for key, value in arguments.items() if value is not defaults.get(key, ...)}
    watched = executor.listener.get() or torch.is_anomaly_enabled()
    if watched or given.keys() & _OUTSIDE or not cache.can_run_compiled():
        return None
    model = given["model"] = functional(given["model"])
    data = {key: given.pop(key) for key in own if key in given}
    tensors, tree_spec = trees.split((data, verb, fn, given))
    stacked = tree_spec.spec.child(0).num_leaves
    if not stacked or any(tree_spec.leaves[:stacked]) or model.batch_shape:
        return _Given(tensors, tree_spec)
    axis = tensors[0].shape[:1]
    if not axis or any(t.shape[:1] != axis or t.layout != torch.strided for t in tensors[:stacked]):
        return _Given(tensors, tree_spec)
    return _Given(tensors, tree_spec, stacked, axis[0])


def _find(
    tensors: list[Tensor],
    tree_spec: trees.TreeSpec,
    name: str,
    run: Callable[[], Any],
    suits: Callable[[Job, list[ClientGroup]], bool],
) -> cache.Found | None:
    constants = (leaf.value for leaf in tree_spec.leaves if type(leaf) is Constant)
    if not all(callable(value) or objects.is_atom(value) for value in constants):
        return None
    return cache.find(
        _apply, tensors, tree_spec, name, lambda: bool(executor.before_work(run, suits))
    )


def _apply(data: dict[str, Any], verb: Any, fn: Any, arguments: dict[str, Any]) -> Any:
    result = verb(**data, **arguments)
    return result if fn is None else fn(result)
