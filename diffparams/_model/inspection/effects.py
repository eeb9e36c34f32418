"""Run the user's code so that it leaves no trace: on generators, Python objects or tensors."""

from __future__ import annotations

import contextlib
import random
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from diffparams._model.inspection.saved_state import ReachableState
from diffparams._model.inspection.writes import PossibleWrites
from diffparams._ops import protection
from diffparams._ops.watch import Arguments, Keywords, TorchFunction, Watch
from diffparams._torch import functorch, internals
from diffparams._utils import bytecode, objects, random_state
from diffparams._utils.random_state import RandomState
from diffparams._utils.recording import Recording, unrecorded

_UPDATE_STATISTICS = {F.batch_norm, F.instance_norm, torch.batch_norm, torch.instance_norm}
"""These write to some of their arguments, though their names do not say so."""
_PYTHON_DRAWS = frozenset({"random", "rvs", *dir(random), *dir(np.random)}) - {"torch", "os", "np"}
_TORCH_DRAWS = re.compile(
    r"rand|drop|bernoulli|normal_?$|uniform|nomial|poisson|exponential|gumbel|sample|rrelu|seed|rng"
    r"|attention|lstm|gru|rnn|cauchy|geometric|gamma|dirichlet|fractional",
    re.IGNORECASE,
)
_SEEDING_FUNCTIONS = ("manual_seed", "_manual_seed_impl", "seed", "set_rng_state")
_TORCH_RANDOM_MODULE = re.compile(r"torch\.(\w+\.)?random")


class Randomness(NamedTuple):
    """What some code has done with random generators.

    Attributes:
        draws: Whether it drew from one of torch's default generators.
        seeds: Whether it set the state of one of those.
        draws_elsewhere: Whether it drew from any other generator.
    """

    draws: bool
    seeds: bool
    draws_elsewhere: bool


class SideEffects:
    """Saves what code under `roots` may change, so that it can be seen and undone.

    Args:
        roots: The functions, objects and ModuleSpecs that the code is given.
        devices: The devices on which it may draw random numbers.

    Attributes:
        recording: The code that has run while this was `watching`.
        read_tensors: The ids of the tensors under `roots` that an op has been given.
    """

    def __init__(self, roots: Sequence[object], devices: Iterable[torch.device]) -> None:
        self.recording = Recording()
        self.read_tensors: set[int] = set()
        self._op_names: set[str] = set()
        self._saved = ReachableState(roots)
        self._tensor_ids = set(map(id, self._saved.tensors))
        self._storages = {functorch.storage_id(t) for t in self._saved.tensors if _has_memory(t)}
        self._saved_memory: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}

        devices = [torch.device("cpu"), *devices]
        self._random_state = RandomState.capture(devices)
        self._defaults = {g for device in devices for g in random_state.default_generators(device)}
        self.include_generator(random_state.PYTHON_GENERATOR)
        self.include_generator(random_state.NUMPY_GENERATOR)
        for generator in self._saved.generators:
            self.include_generator(generator)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Enclose the code."""
        with Watch(before=self._before_op), self.recording.on():
            yield

    def include_generator(self, generator: random_state.Generator) -> None:
        """Cover a generator that the code is about to draw from."""
        if generator not in self._defaults:
            self._random_state.include(generator)

    def _before_op(self, func: TorchFunction, args: Arguments, kwargs: Keywords) -> None:
        self._op_names.add(getattr(func, "__name__", ""))
        if not self._tensor_ids:
            return
        operands = [x for x in objects.nested([args, kwargs], set()) if isinstance(x, Tensor)]
        self.read_tensors |= self._tensor_ids.intersection(map(id, operands))
        written: Sequence[Tensor] = protection.targets(func, args, kwargs)
        if func in _UPDATE_STATISTICS:
            written = [tensor for tensor in operands if tensor.ndim == 1]
        elif written and protection.writes_metadata(func):
            return
        for tensor in filter(_has_memory, written):
            key = functorch.storage_id(tensor)
            if key in self._storages and key not in self._saved_memory:
                storage = functorch.unwrapped(tensor).untyped_storage()
                with functorch.aside():
                    self._saved_memory[key] = (storage, storage.clone())

    def randomness(self) -> Randomness:
        """Return what the code has done with random generators since they were last put back."""
        draws_elsewhere = bool(self._drawn_generators())
        if any(isinstance(generator, random.SystemRandom) for generator in self._saved.generators):
            draws_elsewhere |= self._may_draw_in_python()
        return Randomness(
            draws=self._has_drawn_from_torch(),
            seeds=_has_seeded(self.recording),
            draws_elsewhere=draws_elsewhere,
        )

    def advances_an_iterator(self) -> bool:
        """Return whether the code may have taken an item from an iterator. That is not undone."""
        names = self.recording.names()
        return self._saved.has_iterators and not names.isdisjoint({"next", "__next__", "send"})

    def reaches_transformed_tensors(self) -> bool:
        """Return whether the code can reach a tensor that belongs to a `torch.func` transform."""
        return any(functorch.unwrapped(tensor) is not tensor for tensor in self._saved.tensors)

    def replaced_values(self) -> list[object]:
        """Return the Python values that the code has replaced, and a marker for each addition."""
        return self._saved.changes(PossibleWrites(self.recording))

    def changed_anything(self) -> bool:
        """Return whether the code has written to a Python object or to a tensor under `roots`."""
        return bool(self._saved_memory or self.replaced_values())

    @unrecorded
    def undo(self) -> None:
        """Put back everything."""
        self.undo_draws()
        self.undo_writes()
        self._saved.restore(PossibleWrites(self.recording))

    def undo_draws(self) -> None:
        """Put back the generators that the code has drawn from."""
        with functorch.aside():
            if self._has_drawn_from_torch():
                self._random_state.restore_defaults()
            for generator in self._drawn_generators():
                self._random_state.restore_other(generator)

    def undo_writes(self) -> None:
        """Put back the values of the tensors that the code has written to."""
        with functorch.aside():
            for storage, saved in self._saved_memory.values():
                storage.copy_(saved)

    # Another thread may draw too, and must not get its numbers twice. If there is one, a generator
    # that has moved counts only if the code names or calls a function that draws.

    def _has_drawn_from_torch(self) -> bool:
        if not self._random_state.has_moved():
            return False
        return threading.active_count() == 1 or self._may_draw_in_torch()

    def _drawn_generators(self) -> list[random_state.Generator]:
        moved = self._random_state.moved_others()
        if threading.active_count() == 1:
            return moved
        drawn = []
        for generator in moved:
            if isinstance(generator, torch.Generator):
                may_draw = self._may_draw_in_torch()
            else:
                may_draw = self._may_draw_in_python()
            if may_draw:
                drawn.append(generator)
        return drawn

    def _may_draw_in_torch(self) -> bool:
        names = self.recording.names() | self._op_names
        for code, namespace in self.recording.ran.items():
            if namespace.get("__name__", "").startswith(("torch.nn", "torch.distributions")):
                names |= bytecode.names_in(code)
        return any(map(_TORCH_DRAWS.search, names))

    def _may_draw_in_python(self) -> bool:
        # After `noise = rng.normal`, the name says nothing.
        if self._saved.has_samplers or _loads_a_sampler(self.recording):
            return True
        if any(namespace is vars(random) for namespace in self.recording.ran.values()):
            return True
        names = self.recording.names() & _PYTHON_DRAWS
        return any(not name.startswith("_") for name in names)


@contextlib.contextmanager
def without_effects(
    roots: Sequence[object], devices: Iterable[torch.device]
) -> Iterator[SideEffects]:
    """Run a block, and then put back the generators and all that it changed under `roots`."""
    effects = SideEffects(roots, devices)
    try:
        with effects.watching():
            yield effects
    finally:
        effects.undo()


def _has_memory(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_meta or internals.has_own_ops(tensor))


def _has_seeded(recording: Recording) -> bool:
    for code, namespace in recording.ran.items():
        module = namespace.get("__name__", "")
        if code.co_name in _SEEDING_FUNCTIONS and _TORCH_RANDOM_MODULE.fullmatch(module):
            return True
    return "default_generator" in recording.names()


def _loads_a_sampler(recording: Recording) -> bool:
    """Return whether a global of the code that ran is a method of a generator."""
    for code, namespace in recording.users_code():
        for name in bytecode.loaded_globals(code):
            function = namespace.get(name)
            if not callable(function):
                continue
            if isinstance(getattr(function, "__self__", None), random_state.Generator):
                return True
    return False
