"""A snapshot of random generators, for code that runs twice or leaves no trace."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import pickle
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffparams._torch import functorch
from diffparams._utils import recording

Generator = random.Random | np.random.RandomState | np.random.Generator | torch.Generator

# The functions of these modules are the methods of one hidden generator each.
PYTHON_GENERATOR: random.Random = vars(random)["random"].__self__
NUMPY_GENERATOR: np.random.RandomState = vars(np.random)["random"].__self__


@dataclasses.dataclass(frozen=True, eq=False)
class RandomState:
    """Where torch's default generators, and any others that were asked for, stood at one moment.

    Attributes:
        accelerators: The devices other than the CPU whose generators it covers.
        states: The state of the CPU's generator, and then that of each accelerator's.
        others: The state of each further generator.
    """

    accelerators: tuple[torch.device, ...]
    states: tuple[Tensor, ...]
    others: dict[Generator, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def capture(
        cls, devices: Iterable[torch.device] = (), others: Iterable[Generator] = ()
    ) -> RandomState:
        """Take a snapshot of torch's generators for the CPU and for `devices`, and of `others`."""
        accelerators = tuple(device for device in dict.fromkeys(devices) if _has_generator(device))
        # A transform would wrap the states, and they could then not outlive it.
        with functorch.outside_transforms():
            states = [torch.get_rng_state()]
            for device in accelerators:
                states.append(torch.get_device_module(device).get_rng_state(device))
        snapshot = cls(accelerators, tuple(states))
        for generator in others:
            snapshot.include(generator)
        return snapshot

    def include(self, generator: Generator) -> None:
        """Cover `generator` too, from where it stands now, unless it is covered already."""
        # The operating system's generator has no state.
        if generator not in self.others and not isinstance(generator, random.SystemRandom):
            self.others[generator] = _state_of(generator)

    def restore(self) -> None:
        """Put all the generators back to where they stood."""
        self.restore_defaults()
        for generator in self.others:
            self.restore_other(generator)

    @recording.unrecorded
    def restore_defaults(self) -> None:
        """Put torch's default generators back."""
        torch.set_rng_state(self.states[0])
        for device, state in zip(self.accelerators, self.states[1:], strict=True):
            torch.get_device_module(device).set_rng_state(state, device)

    def restore_other(self, generator: Generator) -> None:
        """Put one of `others` back."""
        state = self.others[generator]
        if isinstance(generator, random.Random):
            generator.setstate(state)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        else:
            generator.set_state(state)

    def has_moved(self) -> bool:
        """Return whether one of torch's default generators has been drawn from or seeded since."""
        now = RandomState.capture(self.accelerators)
        return not functorch.on_plain(lambda: all(map(torch.equal, self.states, now.states)))

    def moved_others(self) -> list[Generator]:
        """Return those of `others` that have been drawn from or seeded since."""
        return [other for other, state in self.others.items() if not _stands_at(other, state)]


@functools.cache
def _has_generator(device: torch.device) -> bool:
    """Return whether the device has a default generator other than the CPU's."""
    return device.type not in ("cpu", "meta")


def _state_of(generator: Generator) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return functorch.on_plain(generator.get_state)


def _stands_at(generator: Generator, state: Any) -> bool:
    now = _state_of(generator)
    if isinstance(now, Tensor):
        return functorch.on_plain(torch.equal, now, state)
    # NumPy's states hold arrays, whose `==` gives no single answer.
    return pickle.dumps(now) == pickle.dumps(state)


def default_generators(device: torch.device) -> list[torch.Generator]:
    """Return torch's default generator for the CPU, and the one for `device` if it shows it."""
    backend = getattr(torch, device.type, None)
    generators = getattr(backend, "default_generators", ())
    index = device.index or 0
    return [torch.default_generator, *generators[index : index + 1]]


@contextlib.contextmanager
def preserved(
    devices: Iterable[torch.device] = (), others: Iterable[Generator] = ()
) -> Iterator[RandomState]:
    """Run a block that uses up no random numbers of the CPU, of `devices` or of `others`."""
    snapshot = RandomState.capture(devices, others)
    try:
        yield snapshot
    finally:
        snapshot.restore()
