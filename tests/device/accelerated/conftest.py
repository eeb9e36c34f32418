import contextlib
import warnings

import pytest
import torch

from tests.device import simulated


@pytest.fixture(autouse=True)
def _no_default_device(device):
    """It would hide a tensor that the library makes without naming a device."""
    torch.set_default_device(None)


@pytest.fixture
def counting_waits(device):
    """A context that gives the list of the host's waits for the device, complete at its end."""

    @contextlib.contextmanager
    def on_cuda():
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", "called a synchronizing CUDA operation")
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield caught
            finally:
                torch.cuda.set_sync_debug_mode("default")

    @contextlib.contextmanager
    def simulating():
        start, found = len(simulated.waits), []
        yield found
        found += simulated.waits[start:]

    return on_cuda if device.type == "cuda" else simulating
