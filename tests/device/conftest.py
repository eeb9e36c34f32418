"""The tests in `accelerated/` need a device other than the CPU; `test_simulated.py` brings one."""


def pytest_ignore_collect(collection_path, config):
    return (collection_path.name == "accelerated" and config.getoption("device") == "cpu") or None
