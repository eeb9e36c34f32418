"""Find the tensors that some names stand for, as a module runs."""

from __future__ import annotations

import abc
import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from diffparams._model.taps import calls
from diffparams._model.taps.modes import Assignments, ParameterUses
from diffparams._model.taps.names import Names
from diffparams._utils import pytrees
from diffparams._utils.numerics import is_differentiable

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_MAX_OTHER_MARKS = 1000


class Watcher(abc.ABC):
    """Intercepts the calls of `root` that matter, and leaves the recording to a subclass.

    Attributes:
        seen: The names that have turned out to stand for something.
        other_marks: What `tap` was given besides, for the error about a misspelt name.
    """

    def __init__(self, root: nn.Module | None, names: Names) -> None:
        self.names = names
        self.seen: set[str] = set()
        self.other_marks: set[str] = set()
        self._outputs: dict[int, list[str]] = {}
        self._attributes: dict[int, dict[str, str]] = {}
        self._reading = threading.local()
        self._parameters = (
            list(root.parameters()) if root is not None and self.names.parameters else []
        )
        for name, module in self.names.modules.items():
            self._outputs.setdefault(id(module), []).append(name)
        self._first: dict[str, Callable[[], Any]] = {}
        for name, (module, own) in self.names.attributes.items():
            first = getattr(module, own, None)
            self._first[name] = weakref.ref(first) if isinstance(first, Tensor) else type(None)
            self._attributes.setdefault(id(module), {})[name] = own
        watched = set(map(id, self.names.parameters.values()))
        modules = list(root.modules()) if root is not None else []
        # A checkpoint or the user may call a submodule on its own.
        self._users = {
            id(m) for m in modules if watched and not watched.isdisjoint(map(id, m.parameters()))
        }
        wanted = {*self._outputs, *self._attributes, *self._users}
        self.undo = [calls.intercept(m, self._around) for m in modules if id(m) in wanted]

    @abc.abstractmethod
    def is_recording(self) -> bool:
        """Whether the running code is part of a pass to record."""

    @abc.abstractmethod
    def copy_arguments(self, arguments: Arguments) -> Arguments:
        """A copy that later writes do not reach."""

    @abc.abstractmethod
    def variable(self, tensor: Tensor) -> Tensor:
        """`tensor`, or an equal one if autograd would not give its gradient."""

    @abc.abstractmethod
    def begin(self, name: str, arguments: Arguments, value: Any) -> Callable[[], None]:
        """Prepare a record of `value` as it is now. It counts once the result is called."""

    def check(self, name: str) -> None:
        """Raise if there are no records of `name` because it is wrong."""
        if name in self.seen:
            return
        if name in self._first:
            now = getattr(*self.names.attributes[name], None)
            if isinstance(now, Tensor) and now.requires_grad and now is not self._first[name]():
                raise ValueError(
                    f"{name!r} was assigned outside a call of its module, where it cannot be "
                    "watched. Call the module itself, or mark the tensor with tap()."
                )
        if not self.names.is_expected(name):
            raise self.names.unknown(name, self.other_marks)

    def mark(self, name: str, value: Any) -> Any:
        """What `tap` does."""
        if name not in self.names.marks:
            if len(self.other_marks) < _MAX_OTHER_MARKS:
                self.other_marks.add(name)
            return value
        self.seen.add(name)
        if self.is_recording():
            value = self._with_variables(value)
            self.begin(name, ((), {}), value)()
        return value

    def _with_variables(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.variable(value) if is_differentiable(value) else value
        leaves, spec = pytrees.flatten(value)
        new = [self.variable(leaf) if is_differentiable(leaf) else leaf for leaf in leaves]
        return (
            value if all(a is b for a, b in zip(leaves, new, strict=True)) else spec.unflatten(new)
        )

    def _around(self, call: Callable[[], Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        outputs, attributes = self._outputs.get(id(module), ()), self._attributes.get(id(module))
        self.seen.update(outputs)
        if not self.is_recording():
            return call()
        arguments = self.copy_arguments((args, kwargs)) if outputs or attributes else ((), {})
        if attributes or id(module) in self._users:
            with self._reads(module), self._assignments(module, attributes, arguments):
                value = call()
        else:
            value = call()
        if outputs:
            value = self._with_variables(value)
        for name in outputs:
            self.begin(name, arguments, value)()
        return value

    @contextlib.contextmanager
    def _assignments(
        self, module: nn.Module, attributes: Any, arguments: Arguments
    ) -> Iterator[None]:
        """Record the last value that this call gives to each attribute."""
        if not attributes:
            yield
            return
        last: dict[str, Callable[[], None]] = {}

        def assigned(name: str, value: Any) -> None:
            if any(isinstance(leaf, Tensor) for leaf in pytrees.flatten(value)[0]):
                self.seen.add(name)
                last[name] = self.begin(name, arguments, value)

        mode = Assignments(module, attributes, assigned)
        with mode:
            yield
        mode.look()
        for finish in last.values():
            finish()

    def _reads(self, module: nn.Module) -> contextlib.AbstractContextManager[Any]:
        return self.reading() if id(module) in self._users else contextlib.nullcontext()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Record the uses of the watched parameters, unless an enclosing call already does."""
        if not self.names.parameters or getattr(self._reading, "active", False):
            yield
            return
        self._reading.active = True
        try:
            with ParameterUses(self.names.parameters, self._parameters, self._used):
                yield
        finally:
            self._reading.active = False

    def _used(self, name: str, inputs: tuple[Tensor, ...], value: Any) -> None:
        self.seen.add(name)
        if self.is_recording():
            self.begin(name, self.copy_arguments((inputs, {})), value)()
