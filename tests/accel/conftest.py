import pytest

from diffparams._compile.accelerator import CPU_LOOP, CPU_MATMUL
from diffparams._compile.native.cpu_loop import store


@pytest.fixture(autouse=True)
def _nothing_stored(request, monkeypatch):
    """A stored program would hide the faults that these tests put into its making."""
    if "folder" not in request.fixturenames:
        monkeypatch.setattr(store, "folder", lambda: None)


@pytest.fixture(autouse=True)
def _failures_end_with_the_test(monkeypatch):
    for accelerator in (CPU_LOOP, CPU_MATMUL):
        monkeypatch.setattr(accelerator, "failure", accelerator.failure)
