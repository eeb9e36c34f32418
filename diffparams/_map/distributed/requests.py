"""Sort the inputs of a verb into those that all ranks share and those of one rank."""

from __future__ import annotations

import typing
from collections.abc import Iterator
from typing import TypeVar

from diffparams._map.distributed.call import JointCall
from diffparams._map.distributed.fields import Placement, placements
from diffparams._model.gradient import Objective
from diffparams._model.model import Model
from diffparams._utils.pytrees import PyTree

Request = TypeVar("Request")

_FREE_OPTIONS = frozenset({"chunk_size", "compile", "out", "progress", "vmap"})
"""The options that change no value, and so may differ between the ranks."""


def replicate(
    call: JointCall, model: Model, objective: Objective, request: Request
) -> tuple[Model, Objective, Request]:
    """Declare the `Local` fields of `request`, and return all else in its replicated form."""
    shared: dict[str, PyTree] = {"model": model}
    for record in (objective, request):
        for name, value in _shared_fields(call, record):
            _add_once(shared, name, value)
    method = shared.pop("method", None)
    replicated = call.replicate(shared)
    if method is not None:
        call.agree(method=_describe_method(method))

    by_identity = {id(value): replicated[name] for name, value in shared.items()}
    return (
        replicated["model"],
        _substitute(objective, by_identity),
        _substitute(request, by_identity),
    )


def _fields(record: object) -> dict[str, PyTree]:
    """Return the fields of a named tuple. A request that is None has no fields."""
    return {name: getattr(record, name) for name in getattr(record, "_fields", ())}


def _is_nested(value: object) -> bool:
    """Return whether `value` is one of the library's records of settings, and no user's pytree."""
    return hasattr(type(value), "_fields") and type(value).__module__.startswith("diffparams.")


def _shared_fields(call: JointCall, record: object) -> Iterator[tuple[str, PyTree]]:
    """Yield the names and values of the shared fields, also of nested records."""
    record_type: type = type(record)
    placed = placements(record_type)
    for name, value in _fields(record).items():
        if placed.get(name) is Placement.LOCAL:
            call.declare_local(value)
        elif _is_nested(value):
            yield from _shared_fields(call, value)
        elif name not in _FREE_OPTIONS:
            yield name, value


def _add_once(shared: dict[str, PyTree], name: str, value: PyTree) -> None:
    """Add a value under its name, which errors use, or under another if that is taken."""
    while name in shared and shared[name] is not value:
        name = f"the other {name}"
    shared[name] = value


def _describe_method(method: object) -> tuple[str, dict[str, object]]:
    # Each rank may keep its states in a place of its own.
    settings = {name: value for name, value in vars(method).items() if name != "store"}
    return type(method).__name__, settings


def _substitute(record: Request, by_identity: dict[int, PyTree]) -> Request:
    """Return `record` with each shared value, which is known by its identity, replaced."""
    if not _is_nested(record):
        return typing.cast(Request, by_identity.get(id(record), record))
    fields = {name: _substitute(value, by_identity) for name, value in _fields(record).items()}
    return type(record)(**fields)
