"""The tests in `device/` need one other than the CPU; `test_simulated.py` brings it."""

import pytest

from diffparams._compile.native.cpu_loop import store


@pytest.fixture(autouse=True)
def _nothing_stored(request, monkeypatch):
    """A stored program would hide the faults that these tests put into its making."""
    if "folder" not in request.fixturenames:
        monkeypatch.setattr(store, "folder", lambda: None)


def pytest_ignore_collect(collection_path, config):
    return (collection_path.name == "device" and config.getoption("device") == "cpu") or None
