"""The keys under which inspections are cached."""

from __future__ import annotations

import functools
import types

from diffparams._utils import objects

_DEEPEST = 3
"""How many closures deep two functions are told apart."""


def kind_of(value: object, depth: int = _DEEPEST) -> object:
    """Return a key that is equal for values that are made alike, such as a lambda in a loop.

    A function counts by its code and by the kinds in its closure. A number counts by whether it is
    zero, so a schedule costs no trial per call. A branch on anything finer shows in the run's ops.
    """
    if type(value) is types.FunctionType:
        if value.__closure__ is None or depth == 0:
            return value.__code__
        cells = [kind_of(objects.cell_value(cell), depth - 1) for cell in value.__closure__]
        return (value.__code__, *cells)
    if type(value) in (bool, str):
        return value
    if type(value) in (int, float):
        return (type(value), value == 0)
    if type(value) is types.MethodType:
        return (value.__func__, type(value.__self__))
    if type(value) is functools.partial:
        parts = (value.func, *value.args, *value.keywords.values())
        return tuple(kind_of(part, max(depth - 1, 0)) for part in parts)
    if depth == _DEEPEST and callable(value) and objects.is_plain_instance(value):
        functions = filter(callable, objects.attributes_of(value).values())
        return (type(value), *(kind_of(function, depth - 1) for function in functions))
    return type(value)
