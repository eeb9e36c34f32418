"""Find the tensors that some names stand for, as a module runs."""

from __future__ import annotations

import abc
import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor, nn

from diffparams._model.taps import calls
from diffparams._model.taps.modes import Assignments, ParameterUses
from diffparams._model.taps.names import Names
from diffparams._utils import pytrees
from diffparams._utils.numerics import is_differentiable
from diffparams._utils.pytrees import PyTree

_MAX_OTHER_MARKS = 1000


class CallArguments(NamedTuple):
    """The arguments of one call of a module or an op."""

    args: tuple[PyTree, ...]
    kwargs: dict[str, PyTree]


class Watcher(abc.ABC):
    """Intercepts the calls of `root` that matter, and leaves the recording to a subclass.

    Attributes:
        seen: The names that have turned out to stand for something.
        other_marks: The unwatched names that `tap` was given, for the error about a misspelt name.
        undo: Functions that, together, leave the modules as they were.
    """

    def __init__(self, root: nn.Module | None, names: Names) -> None:
        self.names = names
        self.seen: set[str] = set()
        self.other_marks: set[str] = set()
        self._this_thread = threading.local()

        # These three tables are keyed by the id of a module.
        self._output_names: dict[int, list[str]] = {}
        self._attributes: dict[int, dict[str, str]] = {}
        self._holds_watched_parameter: set[int] = set()
        self._initial_values: dict[str, weakref.ref[Tensor]] = {}
        self._parameters: list[Tensor] = []

        for name, module in names.modules.items():
            self._output_names.setdefault(id(module), []).append(name)
        for name, (module, attribute) in names.attributes.items():
            self._attributes.setdefault(id(module), {})[name] = attribute
            value = getattr(module, attribute, None)
            if isinstance(value, Tensor):
                self._initial_values[name] = weakref.ref(value)

        self.undo: list[Callable[[], None]] = []
        if root is not None:
            self._intercept(root)

    def _intercept(self, root: nn.Module) -> None:
        watched_parameters = set(map(id, self.names.parameters.values()))
        if watched_parameters:
            self._parameters = list(root.parameters())
            # The root alone would not do: a checkpoint or the user may call a submodule.
            for module in root.modules():
                if not watched_parameters.isdisjoint(map(id, module.parameters())):
                    self._holds_watched_parameter.add(id(module))

        wanted = {*self._output_names, *self._attributes, *self._holds_watched_parameter}
        for module in root.modules():
            if id(module) in wanted:
                self.undo.append(calls.intercept(module, self._around_call))

    @abc.abstractmethod
    def is_recording(self) -> bool:
        """Return whether the running code is part of a pass to record."""

    @abc.abstractmethod
    def copy_arguments(self, arguments: CallArguments) -> CallArguments:
        """Return a copy of the arguments that later writes do not reach."""

    @abc.abstractmethod
    def variable(self, tensor: Tensor) -> Tensor:
        """Return `tensor`, or an equal one if autograd would not give its gradient."""

    @abc.abstractmethod
    def prepare_record(
        self, name: str, arguments: CallArguments, value: PyTree
    ) -> Callable[[], None]:
        """Make a record of `value` as it is now, and return the function that adds the record."""

    def _record(self, name: str, arguments: CallArguments, value: PyTree) -> None:
        add_record = self.prepare_record(name, arguments, value)
        add_record()

    def check(self, name: str) -> None:
        """Raise if there are no records of `name` because it is wrong."""
        if name in self.seen:
            return
        if name in self.names.attributes and self._was_assigned(name):
            raise ValueError(
                f"{name!r} was assigned outside a call of its module, where it cannot be "
                "watched. Call the module itself, or mark the tensor with tap()."
            )
        if not self.names.is_expected(name):
            raise self.names.unknown(name, self.other_marks)

    def _was_assigned(self, name: str) -> bool:
        module, attribute = self.names.attributes[name]
        value = getattr(module, attribute, None)
        if not isinstance(value, Tensor) or not value.requires_grad:
            return False
        initial = self._initial_values.get(name)
        return initial is None or value is not initial()

    def mark(self, name: str, value: PyTree) -> PyTree:
        """Record what `tap` was given, if its name is watched. Return the value to go on with."""
        if name not in self.names.marks:
            if len(self.other_marks) < _MAX_OTHER_MARKS:
                self.other_marks.add(name)
            return value
        self.seen.add(name)
        if self.is_recording():
            value = self._with_variables(value)
            self._record(name, CallArguments((), {}), value)
        return value

    def _with_variables(self, value: PyTree) -> PyTree:
        """Apply `variable` to each tensor. The container stays the same if no tensor changes."""
        if isinstance(value, Tensor) and is_differentiable(value):
            return self.variable(value)
        leaves, spec = pytrees.flatten(value)
        variables = [self.variable(leaf) if is_differentiable(leaf) else leaf for leaf in leaves]
        if all(new is old for new, old in zip(variables, leaves, strict=True)):
            return value
        return spec.unflatten(variables)

    def _around_call(
        self,
        call: Callable[[], PyTree],
        module: nn.Module,
        args: tuple[PyTree, ...],
        kwargs: dict[str, PyTree],
    ) -> PyTree:
        output_names = self._output_names.get(id(module), [])
        has_attributes = id(module) in self._attributes
        self.seen.update(output_names)
        if not self.is_recording():
            return call()

        arguments = CallArguments((), {})
        if output_names or has_attributes:
            arguments = self.copy_arguments(CallArguments(args, kwargs))
        with contextlib.ExitStack() as stack:
            if id(module) in self._holds_watched_parameter:
                stack.enter_context(self.recording_uses())
            if has_attributes:
                stack.enter_context(self._recording_assignments(module, arguments))
            value = call()

        if output_names:
            value = self._with_variables(value)
        for name in output_names:
            self._record(name, arguments, value)
        return value

    @contextlib.contextmanager
    def _recording_assignments(self, module: nn.Module, arguments: CallArguments) -> Iterator[None]:
        """Record the last value that the code inside gives to each watched attribute."""
        latest: dict[str, Callable[[], None]] = {}

        def on_assignment(name: str, value: PyTree) -> None:
            leaves, _ = pytrees.flatten(value)
            if any(isinstance(leaf, Tensor) for leaf in leaves):
                self.seen.add(name)
                latest[name] = self.prepare_record(name, arguments, value)

        assignments = Assignments(module, self._attributes[id(module)], on_assignment)
        with assignments.watching():
            yield
        assignments.report_changes()
        for add_record in latest.values():
            add_record()

    @contextlib.contextmanager
    def recording_uses(self) -> Iterator[None]:
        """Record the uses of the watched parameters, unless an enclosing call already does."""
        if not self.names.parameters or getattr(self._this_thread, "records_uses", False):
            yield
            return
        uses = ParameterUses(self.names.parameters, self._parameters, self._on_use)
        self._this_thread.records_uses = True
        try:
            with uses.watching():
                yield
        finally:
            self._this_thread.records_uses = False

    def _on_use(self, name: str, inputs: tuple[Tensor, ...], value: PyTree) -> None:
        self.seen.add(name)
        if self.is_recording():
            self._record(name, self.copy_arguments(CallArguments(inputs, {})), value)
