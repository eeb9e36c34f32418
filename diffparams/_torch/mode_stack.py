"""The stack of function modes, which torch lets code join only at the top."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


@contextlib.contextmanager
def beneath(mode: TorchFunctionMode, *lower: type) -> Iterator[None]:
    """Enter `mode` so that it gets each op last, but for the modes of the classes `lower`."""
    from torch.utils._device import DeviceContext

    # The mode of `set_default_device` insists on the bottom.
    kinds = (DeviceContext, *lower)
    with _lifted(kinds):
        torch._C._push_on_torch_function_stack(mode)
    try:
        yield
    finally:
        with _lifted((*kinds, type(mode))):
            torch._C._pop_torch_function_stack()


@contextlib.contextmanager
def _lifted(staying: tuple[type, ...]) -> Iterator[None]:
    lifted = []
    for mode in reversed(torch.overrides._get_current_function_mode_stack()):
        if isinstance(mode, staying):
            break
        lifted.append(torch._C._pop_torch_function_stack())
    yield
    for mode in reversed(lifted):
        torch._C._push_on_torch_function_stack(mode)


def unseen() -> contextlib.AbstractContextManager[Any]:
    """A context whose ops reach no function mode."""
    return torch._C.DisableTorchFunction()
