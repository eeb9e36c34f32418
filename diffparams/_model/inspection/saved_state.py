"""A copy of the Python state that some code can reach, to put back after a trial run."""

from __future__ import annotations

import argparse
import io
import types
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from diffparams._model.fingerprint import StateReader
from diffparams._model.fingerprint.reader import MISSING
from diffparams._model.inspection.writes import PossibleWrites
from diffparams._utils import objects, random_state

_MUTABLE_CONTAINERS = tuple(cls for cls in objects.CONTAINERS if cls is not tuple)
_LIBRARY_HOLDERS = (nn.Module, types.SimpleNamespace, argparse.Namespace)


class _Variable(NamedTuple):
    """An attribute, a global or a closure's variable, with the value that it had.

    Attributes:
        owner: A class, a Python module, a function's globals, a closure cell, or any other object.
    """

    owner: Any
    name: str
    value: object

    def read(self) -> object:
        """Return the present value, or `MISSING`."""
        if isinstance(self.owner, types.CellType):
            return objects.cell_value(self.owner)
        if type(self.owner) is dict:
            return self.owner.get(self.name, MISSING)
        return objects.attributes_of(self.owner).get(self.name, MISSING)

    def restore(self) -> None:
        """Give it the value that it had, or remove it if it had none."""
        if isinstance(self.owner, types.CellType):
            self.owner.cell_contents = self.value
        elif isinstance(self.owner, type):
            setattr(self.owner, self.name, self.value)
        elif type(self.owner) is dict and self.value is MISSING:
            del self.owner[self.name]
        elif type(self.owner) is dict:
            self.owner[self.name] = self.value
        elif self.value is MISSING:
            del vars(self.owner)[self.name]
        else:
            objects.set_attributes(self.owner, {self.name: self.value})


class ReachableState:
    """What the containers, attributes and variables under `roots` hold now.

    Attributes:
        tensors: The tensors that the code can reach. Their values are not saved.
        generators: The random generators that it can reach.
        has_samplers: Whether it can reach a method of a generator, such as `rng.normal`, itself.
        has_iterators: Whether it can reach an iterator, which cannot be put back.
    """

    def __init__(self, roots: Sequence[object]) -> None:
        reader = StateReader()
        reached = reader.predict(roots)
        self.tensors = reached.tensors
        self.generators: list[random_state.Generator] = []
        self.has_samplers = False
        self.has_iterators = False
        self._containers: list[tuple[object, list[object]]] = []
        self._instances: list[tuple[object, dict[str, object]]] = []
        self._variables: list[_Variable] = []

        for value in reached.visited:
            self._save(value)
        for (owner_id, name), namespace in reader.variables.items():
            owner = reader.owners.get(owner_id, namespace)
            self._variables.append(_Variable(owner, name, namespace.get(name, MISSING)))

    def _save(self, value: object) -> None:
        if isinstance(value, random_state.Generator):
            self.generators.append(value)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            self.has_samplers |= isinstance(value.__self__, random_state.Generator)
        elif isinstance(value, _MUTABLE_CONTAINERS):
            self._containers.append((value, objects.contents(value)))
        elif isinstance(value, types.FunctionType):
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            for name, cell in cells:
                self._variables.append(_Variable(cell, name, objects.cell_value(cell)))
        elif isinstance(value, _LIBRARY_HOLDERS) or not objects.is_library(type(value).__module__):
            self._instances.append((value, objects.attributes_of(value)))
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self.has_iterators = True

    def changes(self, writes: PossibleWrites) -> list[object]:
        """Return each value that has been replaced or removed since, and `MISSING` for additions.

        Args:
            writes: What the code may have written to. Any other change is another thread's, and
                does not count.
        """
        replaced = [variable.value for variable in self._changed_variables(writes.names)]
        for container, items in self._containers:
            if writes.include(container):
                replaced += _replaced_items(container, items)
        return replaced

    def restore(self, writes: PossibleWrites) -> None:
        """Put back all that `changes` reports."""
        for variable in self._changed_variables(writes.names):
            variable.restore()
        for container, items in self._containers:
            if writes.include(container) and _replaced_items(container, items):
                objects.container_base(container).clear(container)
                objects.fill(container, items)

    def _changed_variables(self, assigned: Container[str]) -> list[_Variable]:
        candidates = [variable for variable in self._variables if variable.name in assigned]
        for instance, before in self._instances:
            for name in before | objects.attributes_of(instance):
                if name in assigned:
                    candidates.append(_Variable(instance, name, before.get(name, MISSING)))
        return [
            variable for variable in candidates if not _is_same(variable.value, variable.read())
        ]


def _replaced_items(container: object, before: list[Any]) -> list[object]:
    """Return the items of `before` that `container` has lost, and `MISSING` if it has grown."""
    now = objects.contents(container)
    if isinstance(container, dict):
        values = dict(now)
        replaced = [value for key, value in before if not _is_same(value, values.get(key, MISSING))]
    elif isinstance(container, set):
        replaced = [item for item in before if item not in container]
    else:
        replaced = [old for old, new in zip(before, now, strict=False) if not _is_same(old, new)]
        replaced += before[len(now) :]
    if len(now) > len(before):
        replaced.append(MISSING)
    return replaced


def _is_same(old: object, new: object) -> bool:
    return old is new or (type(old) is type(new) and objects.is_atom(old) and old == new)
