"""Function modes that only look on: every op runs as it would without them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from diffparams._torch import functorch, internals
from diffparams._utils import pytrees


def inside_attention(mode: TorchFunctionMode, func: Any, args: Any, kwargs: Any) -> Any:
    """Show `mode` the projections that the attention function hides, or return NotImplemented."""
    if func is not F.multi_head_attention_forward:
        return NotImplemented
    with mode:
        return internals.see_through(func)(*args, **kwargs)


class Assignments(TorchFunctionMode):
    """Notices a new value of a module's attribute before any op can write to it.

    Args:
        attributes: The attribute for each name.
        assigned: Gets the name and the value.
    """

    def __init__(
        self, module: nn.Module, attributes: Mapping[str, str], assigned: Callable[[str, Any], None]
    ) -> None:
        self._module, self._attributes, self._assigned = module, attributes, assigned
        self._values = {name: getattr(module, own, None) for name, own in attributes.items()}

    def look(self) -> None:
        for name, own in self._attributes.items():
            if (value := getattr(self._module, own, None)) is not self._values[name]:
                self._values[name] = value
                self._assigned(name, value)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.look()
        return func(*args, **(kwargs or {}))


class ParameterUses(TorchFunctionMode):
    """Reports each op that computes something from a watched parameter, or from a view of it.

    Args:
        watched: The parameters by name.
        parameters: All of the module's, none of which counts as an input.
        used: Gets a name, the op's other tensors and its result.
    """

    def __init__(
        self,
        watched: Mapping[str, Tensor],
        parameters: Iterable[Tensor],
        used: Callable[[str, tuple[Tensor, ...], Any], None],
    ) -> None:
        self._used = used
        # Each entry holds its tensor, whose id could otherwise pass to another.
        self._known: dict[int, tuple[Tensor, list[str]]] = {id(p): (p, []) for p in parameters}
        for name, parameter in watched.items():
            self._known.setdefault(id(parameter), (parameter, []))[1].append(name)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (result := inside_attention(self, func, args, kwargs)) is not NotImplemented:
            return result
        result = func(*args, **kwargs)
        operands = _tensors([*args, *kwargs.values()])
        found = [self._known[id(t)] for t in operands if id(t) in self._known]
        if not found or not (outputs := _tensors([result])):
            return result
        source, names = found[0]
        if all(functorch.storage_id(t) == functorch.storage_id(source) for t in outputs):
            self._known |= {id(t): (t, names) for t in outputs if t.requires_grad}
        elif any(t.requires_grad for t in outputs):
            inputs = tuple(t for t in operands if id(t) not in self._known)
            for name in dict.fromkeys(name for _, names in found for name in names):
                self._used(name, inputs, result)
        return result


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    if any(isinstance(value, (list, tuple)) for value in values):
        values = pytrees.flatten(values)[0]
    return [value for value in values if isinstance(value, Tensor)]
