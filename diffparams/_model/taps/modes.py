"""Notice assignments to a module's attributes, and uses of its parameters, as its ops run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from diffparams._ops.watch import Arguments, Keywords, TorchFunction, Watch
from diffparams._torch import functorch
from diffparams._utils import pytrees
from diffparams._utils.pytrees import PyTree


class Assignments:
    """Notices a new value of a module's attribute before any op can write to it.

    Args:
        attributes: The attribute that each watched name stands for.
        on_assignment: Is called with the name and the new value.
    """

    def __init__(
        self,
        module: nn.Module,
        attributes: Mapping[str, str],
        on_assignment: Callable[[str, PyTree], None],
    ) -> None:
        self._module = module
        self._attributes = attributes
        self._on_assignment = on_assignment
        self._values = {name: self._read(name) for name in attributes}

    def _read(self, name: str) -> PyTree:
        return getattr(self._module, self._attributes[name], None)

    def report_changes(self) -> None:
        """Report each attribute whose value is another than when this was last called."""
        for name in self._attributes:
            value = self._read(name)
            if value is not self._values[name]:
                self._values[name] = value
                self._on_assignment(name, value)

    def watching(self) -> Watch:
        """Return a context in which the changes are reported before each op."""
        return Watch(before=lambda *_: self.report_changes())


class _Weight(NamedTuple):
    """A parameter or a view of one, and the names under which it is watched."""

    tensor: Tensor
    """It is held because its id could otherwise pass to another tensor."""
    names: list[str]


class ParameterUses:
    """Reports each op that computes something from a watched parameter, or from a view of it.

    Args:
        watched: The parameters by name.
        parameters: All parameters of the module. None of them counts as an op's input.
        on_use: Is called with a name, the op's other tensors and its result.
    """

    def __init__(
        self,
        watched: Mapping[str, Tensor],
        parameters: Iterable[Tensor],
        on_use: Callable[[str, tuple[Tensor, ...], PyTree], None],
    ) -> None:
        self._on_use = on_use
        self._weights = {id(parameter): _Weight(parameter, []) for parameter in parameters}
        for name, parameter in watched.items():
            weight = self._weights.setdefault(id(parameter), _Weight(parameter, []))
            weight.names.append(name)

    def watching(self) -> Watch:
        """Return a context in which the uses are reported."""
        return Watch(after=self._after_op, inside_attention=True)

    def _after_op(
        self, func: TorchFunction, args: Arguments, kwargs: Keywords, result: PyTree
    ) -> None:
        operands = _tensors([*args, *kwargs.values()])
        weights = [self._weights[id(tensor)] for tensor in operands if id(tensor) in self._weights]
        if not weights:
            return
        outputs = _tensors([result])

        storage = functorch.storage_id(weights[0].tensor)
        if all(functorch.storage_id(output) == storage for output in outputs):
            for view in outputs:
                if view.requires_grad:
                    self._weights[id(view)] = _Weight(view, weights[0].names)
        elif any(output.requires_grad for output in outputs):
            inputs = tuple(tensor for tensor in operands if id(tensor) not in self._weights)
            for name in dict.fromkeys(name for weight in weights for name in weight.names):
                self._on_use(name, inputs, result)


def _tensors(values: Sequence[PyTree]) -> list[Tensor]:
    if any(isinstance(value, (list, tuple)) for value in values):
        values = pytrees.flatten(values)[0]
    return [value for value in values if isinstance(value, Tensor)]
