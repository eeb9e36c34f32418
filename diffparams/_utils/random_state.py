"""A snapshot of torch's default random generators, for code that runs twice or leaves no trace."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from diffparams._torch import functorch


@dataclasses.dataclass(frozen=True, eq=False)
class RandomState:
    """Where torch's default generators stood at one moment.

    Attributes:
        accelerators: The devices other than the CPU whose generators it covers.
        states: The state of the CPU's generator, and then that of each accelerator's.
    """

    accelerators: tuple[torch.device, ...]
    states: tuple[Tensor, ...]

    @classmethod
    def capture(cls, devices: Iterable[torch.device] = ()) -> RandomState:
        """Take a snapshot of the CPU's generator and of those of `devices`."""
        distinct = dict.fromkeys(devices)
        accelerators = tuple(device for device in distinct if device.type not in ("cpu", "meta"))

        def read_states() -> tuple[Tensor, ...]:
            states = [torch.get_rng_state()]
            for device in accelerators:
                states.append(torch.get_device_module(device).get_rng_state(device))
            return tuple(states)

        # A transform would wrap the states, and they could then not outlive it.
        return cls(accelerators=accelerators, states=functorch.on_plain(read_states))

    def restore(self) -> None:
        """Put the generators back to where they stood."""
        torch.set_rng_state(self.states[0])
        for device, state in zip(self.accelerators, self.states[1:], strict=True):
            torch.get_device_module(device).set_rng_state(state, device)

    def has_moved(self) -> bool:
        """Return whether any of the generators has been drawn from or seeded since the snapshot."""
        now = RandomState.capture(self.accelerators)
        return not functorch.on_plain(lambda: all(map(torch.equal, self.states, now.states)))


@contextlib.contextmanager
def preserved(devices: Iterable[torch.device] = ()) -> Iterator[RandomState]:
    """Run a block that uses up no random numbers of the CPU or of `devices`."""
    snapshot = RandomState.capture(devices)
    try:
        yield snapshot
    finally:
        snapshot.restore()
