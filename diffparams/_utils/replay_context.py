"""What code depends on beside its arguments, and must find again when it is run again."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._torch import internals
from diffparams._utils import random_state
from diffparams._utils.random_state import RandomState

_CPU = torch.device("cpu")


class _Autocast(NamedTuple):
    device_type: str
    dtype: torch.dtype
    enabled: bool


class ReplayContext:
    """The settings and the random state of this moment, on the devices of some tensors.

    Attributes:
        devices: The devices of the tensors.
        initial_random_state: Where their generators and the CPU's stand at this moment.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.devices = {tensor.device for tensor in tensors if not tensor.is_meta}
        self.initial_random_state = RandomState.capture(self.devices)
        self._autocasts = [
            _Autocast(
                device_type=device_type,
                dtype=torch.get_autocast_dtype(device_type),
                enabled=torch.is_autocast_enabled(device_type),
            )
            for device_type in {device.type for device in self.devices}
        ]
        self._default_device = internals.default_device() or _CPU
        self._context_variables = {
            variable: value
            for variable, value in contextvars.copy_context().items()
            if not variable.name.startswith("diffparams.")
        }

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Run a block with autocast, the default device and context variables as they were."""
        with contextlib.ExitStack() as stack:
            for variable, value in self._context_variables.items():
                token = variable.set(value)
                stack.callback(variable.reset, token)
            if self._default_device != (internals.default_device() or _CPU):
                stack.enter_context(self._default_device)
            for device_type, dtype, enabled in self._autocasts:
                if enabled or torch.is_autocast_enabled(device_type):
                    autocast = torch.autocast(device_type, dtype, enabled, cache_enabled=False)
                    stack.enter_context(autocast)
            yield

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """Run a block that draws the same random numbers again, and uses up none."""
        with random_state.preserved(self.devices):
            self.initial_random_state.restore()
            yield
