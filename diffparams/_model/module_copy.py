"""The cached copy of a module, on which `torch.func.functional_call` runs the user's code.

A call takes the copy out of its spec's cache, so that no other thread and no call inside this one
gets it meanwhile. The call gives it back only if nothing refers to it any more. Otherwise something
may read it later: a checkpointed block that is recomputed, a backward hook, an `autograd.Function`,
or a user who has kept `net`. Such a copy keeps the call's tensors for good, and is not used again.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from diffparams._model.module_spec import ModuleSpec
from diffparams._ops import layers
from diffparams._torch import modules as torch_modules
from diffparams._torch.modules import BUFFERS, CHILDREN, PARAMETERS
from diffparams._utils import objects


class UserCall(NamedTuple):
    """A function of the user's, and the arguments that follow `net` in a call of it."""

    fn: Callable[..., Any]
    args: Sequence[object] = ()


def adjust(spec: ModuleSpec, copies: Sequence[nn.Module]) -> None:
    """Make the modules of a private copy fit for the transforms that are active."""
    layers.adjust_layers(copies)
    if not spec.is_plain:
        layers.watch_backward_hooks(copies)
        layers.apply_parameter_hooks(copies)


class ReusableCopy(nn.Module):
    """A copy of a module tree that holds no tensors between calls.

    This is the module that `functional_call` is given. Its children are the modules of the tree,
    named by their indices, and calling it runs the user's function on the root.
    """

    def __init__(self, spec: ModuleSpec) -> None:
        super().__init__()
        self._copies = spec.build_structure()
        self._slots: dict[str, int | None] = {}
        self._buffer_slots: dict[str, int] = {}
        for position, part in enumerate(spec.parts):
            # `functional_call` looks the children up on each call, and plain attributes are faster.
            vars(self)[str(position)] = self._copies[position]
            for name, index in (part.params | part.buffers).items():
                self._slots[f"{position}.{name}"] = index
                if index is not None and name in part.buffers:
                    self._buffer_slots[f"{position}.{name}"] = index

        self._states = [vars(module) for module in self._copies]
        self._initial_states = [state.copy() for state in self._states]
        self._classes = [part.cls for part in spec.parts]
        tensor_tables = [state[name] for state in self._states for name in (PARAMETERS, BUFFERS)]
        other_names = (CHILDREN, torch_modules.NON_PERSISTENT, *torch_modules.HOOKS)
        other_tables = [state[name] for state in self._states for name in other_names]
        self._structure = objects.Snapshot([*(t.keys() for t in tensor_tables), *other_tables])
        child_tables = [state[CHILDREN] for state in self._states]
        self._handles = [*self._copies, *self._states, *tensor_tables, *child_tables]
        self._final_states: list[dict[str, Any]] | None = None

    @classmethod
    def take(cls, spec: ModuleSpec) -> ReusableCopy:
        """Take the cached copy of a module for one call, or build one if there is none."""
        try:
            return spec.idle_copies.pop()
        except IndexError:
            return cls(spec)

    def name_tensors(self, tensors: Sequence[Tensor]) -> dict[str, Any]:
        """Return the dict for `functional_call`. A tied tensor is in it under each of its names."""
        return {
            name: None if index is None else tensors[index] for name, index in self._slots.items()
        }

    def __call__(self, spec: ModuleSpec, tensors: Sequence[Tensor], call: UserCall) -> object:
        """Run the user's function, while `functional_call` has put `tensors` into the tables.

        This replaces `nn.Module.__call__`, so that global hooks see the user's modules only.
        """
        references = self._count_references()
        try:
            spec.link_attributes(self._copies, tensors)
            adjust(spec, self._copies)
            return call.fn(self._copies[0], *call.args)
        finally:
            if self._count_references() != references or not self._has_its_structure():
                self._keep_tensors(spec)

    def _count_references(self) -> list[int]:
        """Count the references to everything through which the copy's tensors can be read."""
        return [*map(sys.getrefcount, self._handles), *map(weakref.getweakrefcount, self._copies)]

    def _has_its_structure(self) -> bool:
        """Return whether the code has left the classes, slots, children and hooks as they were."""
        return self._structure.is_current() and list(map(type, self._copies)) == self._classes

    def _keep_tensors(self, spec: ModuleSpec) -> None:
        """Put the tables aside, and leave others for `functional_call` to take its tensors from."""
        self._final_states = [state.copy() for state in self._states]
        for part, state in zip(spec.parts, self._states, strict=True):
            state[PARAMETERS] = dict.fromkeys(part.params) | state[PARAMETERS]
            state[BUFFERS] = dict.fromkeys(part.buffers) | state[BUFFERS]

    def release(self, spec: ModuleSpec) -> None:
        """End the call: cache the copy if it can be used again, or else leave its tensors in it."""
        if self._final_states is not None:
            self._restore(self._final_states)
        elif not spec.idle_copies:
            self._restore(self._initial_states)
            spec.idle_copies.append(self)

    def _restore(self, saved_states: list[dict[str, Any]]) -> None:
        for state, saved in zip(self._states, saved_states, strict=True):
            state.clear()
            state.update(saved)

    @property
    def may_be_read_later(self) -> bool:
        """Whether the copy has kept the tensors of its call."""
        return self._final_states is not None

    def read_buffers(
        self, spec: ModuleSpec, tensors: Sequence[Tensor], named: Mapping[str, Tensor | None]
    ) -> list[Tensor]:
        """Return the buffers after a call, whose code may have assigned new tensors to them.

        Args:
            spec: The spec of the module.
            tensors: The tensors that the call started with.
            named: The dict from `name_tensors`, which `functional_call` has brought up to date.
        """
        after = list(tensors)
        for name, index in self._buffer_slots.items():
            buffer = named[name]
            if buffer is not None and buffer is not tensors[index]:
                after[index] = buffer
        return after[spec.buffers]
