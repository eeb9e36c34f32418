"""Keep the user's code from writing to the model's parameters, which are the user's own."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from torch import Tensor

from diffparams._torch import faking, functorch

_OPERATORS = "add sub mul truediv floordiv pow mod and or xor lshift rshift matmul"
_WRITING_OPERATORS = {"__set__", "__setitem__", *(f"__i{op}__" for op in _OPERATORS.split())}
_METADATA = {"__set__", "requires_grad_", "detach_", "t_", "transpose_", "squeeze_", "unsqueeze_"}
_FIRST = ("input", "self", "tensor", "x")
SET_GRAD = Tensor.grad.__set__  # type: ignore[union-attr]


@functools.lru_cache(maxsize=4096)
def writes(function: Any) -> bool:
    """Whether a torch function changes its first argument."""
    return any(place == 0 for place, _ in written(function))


@functools.lru_cache(maxsize=4096)
def written(function: Any) -> tuple[tuple[int, str], ...]:
    """The position and the keyword of each argument that a torch function may change."""
    if faking.is_op(function):
        return faking.written_arguments(function)
    name = getattr(function, "__name__", "")
    in_place = name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    return tuple((0, keyword) for keyword in _FIRST) if in_place else ()


def targets(function: Any, args: Any, kwargs: dict[str, Any]) -> Sequence[Tensor]:
    """The tensors that a call changes."""
    places = written(function)
    if kwargs:
        if kwargs.get("inplace"):
            places = written(Tensor.add_)
        if kwargs.get("out") is not None:
            places = (*places, (len(args), "out"))
    if not places:
        return ()
    given = (args[at] if at < len(args) else kwargs.get(name) for at, name in places)
    found = (t for value in given for t in (value if isinstance(value, list | tuple) else [value]))
    return list({id(t): t for t in found if isinstance(t, Tensor)}.values())


def refuse_write(what: str, name: str) -> NoReturn:
    raise RuntimeError(
        f"{what} would change the parameter {name!r} in place, and with it your module. "
        "Use the out-of-place op, or a torch.nn.utils.parametrize."
    )


class Protection:
    """Of `parameters`, of which the first so many are `trainable`, and of all their views."""

    def __init__(self, names: Sequence[str], parameters: Sequence[Tensor], trainable: int) -> None:
        self._parameters, self._trainable = parameters, parameters[:trainable]
        self._names = dict(zip(map(functorch.storage_id, parameters), names, strict=False))
        self._lent: list[tuple[str, np.ndarray, bytes]] = []

    def name_of(self, tensor: Any) -> str | None:
        """The parameter whose memory the tensor has, if any."""
        return self._names.get(functorch.storage_id(tensor)) if isinstance(tensor, Tensor) else None

    def check(self, function: Any, tensors: Sequence[Any]) -> None:
        """Refuse to let `function` change these."""
        for tensor in tensors:
            if (name := self.name_of(tensor)) is None:
                continue
            if function == SET_GRAD and any(tensor is p for p in self._trainable):
                continue
            # A view's shape and flags are its own; only its values are the parameter's.
            what = function.__name__.partition(".")[0]
            if what not in _METADATA or any(tensor is p for p in self._parameters):
                refuse_write(what, name)

    def lend(self, tensor: Tensor, array: np.ndarray) -> np.ndarray:
        """What the code gets in place of an array on the memory of `tensor`."""
        if (name := self.name_of(tensor)) is None:
            return array
        self._lent.append((name, array := array.copy(), array.tobytes()))
        return array

    def check_lent(self) -> None:
        for name, array, before in self._lent:
            if array.tobytes() != before:
                refuse_write("A write through NumPy", name)
