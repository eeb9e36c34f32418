"""What code depends on beside its arguments, and must find again when it is run again."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from diffparams._torch import functorch, internals

_CPU = torch.device("cpu")


class ReplayContext:
    """The generators of some tensors' devices, and the settings of this moment."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        devices = {tensor.device for tensor in tensors if not tensor.is_meta}
        self._accelerators = [device for device in devices if device.type != "cpu"]
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {device.type for device in devices}
        ]
        self._default_device = internals.default_device()
        context = contextvars.copy_context().items()
        self._context = [pair for pair in context if not pair[0].name.startswith("diffparams.")]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Autocast, the default device and the caller's context variables, as they were."""
        with contextlib.ExitStack() as stack:
            for variable, value in self._context:
                stack.callback(variable.reset, variable.set(value))
            if (device := self._default_device or _CPU) != (internals.default_device() or _CPU):
                stack.enter_context(device)
            for kind, dtype, enabled in self._autocast:
                if enabled or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            yield

    def random_state(self) -> list[Tensor]:
        """The generators' states, on the CPU and on the devices."""

        def read() -> list[Tensor]:
            own = [torch.get_device_module(d).get_rng_state(d) for d in self._accelerators]
            return [torch.get_rng_state(), *own]

        return functorch.on_plain(read)

    def set_random_state(self, state: list[Tensor]) -> None:
        torch.set_rng_state(state[0])
        for device, own in zip(self._accelerators, state[1:], strict=True):
            torch.get_device_module(device).set_rng_state(own, device)

    @contextlib.contextmanager
    def keeping_random_state(self) -> Iterator[None]:
        """Leave the generators as they are now."""
        state = self.random_state()
        try:
            yield
        finally:
            self.set_random_state(state)
