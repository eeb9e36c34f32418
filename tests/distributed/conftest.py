"""A test that takes `group` runs on every rank of 2 real processes, then of 3, in float64."""

import inspect

import pytest

from tests.distributed.pool import Pool


@pytest.fixture(scope="session")
def pools():
    made = {size: Pool(size) for size in (2, 3)}
    yield made
    for pool in made.values():
        pool.close()


@pytest.fixture(params=[2, pytest.param(3, marks=pytest.mark.slow)], ids="{}ranks".format)
def group(request, pools):
    return pools[request.param]


def pytest_itemcollected(item):
    item.add_marker("cpu")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    names = inspect.signature(pyfuncitem.function).parameters
    if "group" not in names:
        return None
    given = {name: pyfuncitem.funcargs[name] for name in names}
    given.pop("group").run(pyfuncitem.function, **given)
    return True
