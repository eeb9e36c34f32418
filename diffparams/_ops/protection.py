"""Keep the user's code from writing to the model's parameters, which share the module's memory."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import numpy as np
from torch import Tensor

from diffparams._ops.watch import Arguments, Keywords, TorchFunction
from diffparams._torch import faking, functorch
from diffparams._utils import objects

SET_GRAD = vars(Tensor.__base__)["grad"].__set__
SET_DATA = vars(Tensor.__base__)["data"].__set__
SET_REQUIRES_GRAD = vars(Tensor.__base__)["requires_grad"].__set__
SETTERS = frozenset({SET_DATA, SET_REQUIRES_GRAD, Tensor.requires_grad_})
"""On a parameter these are often harmless, as in `net.to(device)`, so their rules decide."""
_DESCRIBING = frozenset(
    vars(Tensor.__base__)[name].__get__
    for name in ("requires_grad", "is_leaf", "shape", "ndim", "dtype", "device")
) | {Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point}
"""These read nothing of a tensor's values."""

_OPERATORS = "add sub mul truediv floordiv pow mod and or xor lshift rshift matmul"
_WRITING_OPERATORS = {"__set__", "__setitem__", *(f"__i{op}__" for op in _OPERATORS.split())}
_METADATA_WRITES = {
    "__set__",
    "requires_grad_",
    "detach_",
    "t_",
    "transpose_",
    "squeeze_",
    "unsqueeze_",
}
_FIRST_ARGUMENT = tuple((0, keyword) for keyword in ("input", "self", "tensor", "x"))
"""The position and the possible keywords of the argument that an in-place op changes."""


@functools.lru_cache(maxsize=4096)
def written_arguments(function: TorchFunction) -> tuple[tuple[int, str], ...]:
    """Return the position and the keyword of each argument that a torch function may change."""
    if faking.is_op(function):
        return faking.written_arguments(function)
    name = getattr(function, "__name__", "")
    if name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__")):
        return _FIRST_ARGUMENT
    return ()


@functools.lru_cache(maxsize=4096)
def writes_first_argument(function: TorchFunction) -> bool:
    """Return whether a torch function changes its first argument."""
    return any(position == 0 for position, _ in written_arguments(function))


def writes_metadata(function: TorchFunction) -> bool:
    """Return whether an in-place function changes a tensor's shape or flags, and no values."""
    return function.__name__.partition(".")[0] in _METADATA_WRITES


def targets(function: TorchFunction, args: Arguments, kwargs: Keywords) -> Sequence[Tensor]:
    """Return the tensors that a call of a torch function changes."""
    places = written_arguments(function)
    if kwargs:
        if kwargs.get("inplace"):
            places = _FIRST_ARGUMENT
        if kwargs.get("out") is not None:
            places = (*places, (len(args), "out"))
    if not places:
        return ()

    values: list[object] = []
    for position, keyword in places:
        value = args[position] if position < len(args) else kwargs.get(keyword)
        if isinstance(value, list | tuple):
            values.extend(value)
        else:
            values.append(value)
    distinct = {id(value): value for value in values if isinstance(value, Tensor)}
    return list(distinct.values())


def refuse_write(what: str, name: str) -> NoReturn:
    """Raise the error for `what`, an op or a description of one, writing to a parameter."""
    raise RuntimeError(
        f"{what} would change the parameter {name!r} in place, and with it your module. "
        "Use the out-of-place op, or a torch.nn.utils.parametrize."
    )


class _LentArray(NamedTuple):
    """A copy of a parameter's memory that the code got from `numpy()`."""

    name: str
    array: np.ndarray
    contents: bytes


class Protection:
    """Guards some parameters, and all views of them, during one call.

    Args:
        names: The names of the parameters. Further names may follow.
        parameters: The parameters, the trainable ones first.
        trainable_count: How many of them are trainable.

    Attributes:
        frozen_by_code: By id, the trainable parameters on which the code has called
            `requires_grad_(False)`, and has not undone that yet.
        set_aside: The ids of those among them whose flag could not really be changed. That does
            no harm for as long as no op reads them, as with an adapter that is turned off.
    """

    def __init__(
        self, names: Sequence[str] = (), parameters: Sequence[Tensor] = (), trainable_count: int = 0
    ) -> None:
        self.parameters = parameters
        self.trainable_ids = frozenset(map(id, parameters[:trainable_count]))
        self.frozen_by_code: dict[int, Tensor] = {}
        self.set_aside: set[int] = set()
        self._names = names
        self._lent: list[_LentArray] = []
        self._unlinked: dict[int, Tensor] = {}

    @functools.cached_property
    def _names_by_storage(self) -> dict[int, str]:
        return dict(zip(map(functorch.storage_id, self.parameters), self._names, strict=False))

    def name_of(self, tensor: object) -> str | None:
        """Return the name of the parameter whose memory `tensor` has, if there is one."""
        if not isinstance(tensor, Tensor):
            return None
        return self._names_by_storage.get(functorch.storage_id(tensor))

    def is_parameter(self, tensor: object) -> bool:
        """Return whether `tensor` is one of the parameters itself, and not just a view of one."""
        return any(tensor is parameter for parameter in self.parameters)

    def check(self, function: TorchFunction, tensors: Sequence[object]) -> None:
        """Raise if `function`, which writes to `tensors`, would change a parameter.

        It also raises for a write that would have gone through a view, but for `copied_view`.
        """
        for tensor in tensors:
            if self._unlinked and self._is_unlinked(tensor) and not writes_metadata(function):
                raise RuntimeError("it writes to a view or its base, and vmap can only copy that.")
            name = self.name_of(tensor)
            if name is None:
                continue
            if function == SET_GRAD and id(tensor) in self.trainable_ids:
                continue
            # A view shares only its values with the parameter, and not its shape or flags.
            if self.is_parameter(tensor) or not writes_metadata(function):
                refuse_write(function.__name__.partition(".")[0], name)

    def check_not_set_aside(
        self, function: TorchFunction, args: Arguments, kwargs: Keywords
    ) -> None:
        """Raise if an op reads a parameter that the code has frozen."""
        if function in SETTERS or function in _DESCRIBING:
            return
        for value in objects.nested([args, kwargs], set()):
            if id(value) in self.set_aside:
                raise RuntimeError(
                    f"The code uses the parameter {self.name_of(value)!r} after freezing it, which "
                    "works only for a first derivative of plain autograd. Use detach(), or "
                    "torch.autograd.grad with inputs."
                )

    def copied_view(self, base: Tensor, copy: Tensor) -> Tensor:
        """Return `copy`, which plain torch gives as a view of `base`, and forbid writes to both."""
        for tensor in (base, copy):
            # The reference keeps the id from being used again.
            self._unlinked[functorch.storage_id(tensor)] = tensor
        return copy

    def _is_unlinked(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor) and functorch.storage_id(tensor) in self._unlinked

    def lend(self, tensor: Tensor, array: np.ndarray) -> np.ndarray:
        """Return what the code gets in place of `array`, which has the memory of `tensor`."""
        name = self.name_of(tensor)
        if name is None:
            return array
        copy = array.copy()
        self._lent.append(_LentArray(name=name, array=copy, contents=copy.tobytes()))
        return copy

    def check_at_end(self) -> None:
        """Raise if the code has left behind a change that could not be refused when it was made."""
        for lent in self._lent:
            if lent.array.tobytes() != lent.contents:
                refuse_write("A write through NumPy", lent.name)
        for parameter in self.frozen_by_code.values():
            raise RuntimeError(
                f"The code leaves the parameter {self.name_of(parameter)!r} frozen, but it runs on "
                "a copy of your module. Call requires_grad_(True) before it returns, or freeze the "
                "parameter before the call."
            )
