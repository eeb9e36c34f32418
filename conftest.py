"""Set-up for the tests and the doctests."""

import concurrent.futures
import os

import pytest
import torch
import torch.nn.functional as F
from hypothesis import settings
from torch import nn

import diffparams as dp
from diffparams._utils.cache import clear_all
from tests.device import simulated

settings.register_profile("quick", derandomize=True, max_examples=20, deadline=None, database=None)
settings.load_profile("quick")

# Two workers share the cores, and the tensors are tiny.
torch.set_num_threads(1)
# The oracles differentiate recurrent layers twice, and copy them, and cuDNN can do neither.
# `tests/device/accelerated/test_layers.py` turns it on for the library alone.
torch.backends.cudnn.enabled = False

FULL = os.environ.get("DIFFPARAMS_BACKEND") == "inductor"
ACCELERATED = os.environ.get("DIFFPARAMS_ACCELERATORS") != "0"
collect_ignore = [] if ACCELERATED else ["tests/accel"]


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="cpu, cuda, or sim for a simulated accelerator (default: cuda if there is one)",
    )


def pytest_configure(config):
    if config.getoption("device") == "sim":
        simulated.install()
    # Already now, for the tensors that test modules make when they are imported.
    _make_default(torch.device(config.getoption("device")))


def pytest_itemcollected(item):
    """A build by Inductor takes seconds."""
    if item.get_closest_marker("inductor"):
        item.add_marker("slow")


def _make_default(device):
    """A default device is a function mode, which the CPU's tests are to run without."""
    torch.set_default_device(None if device.type == "cpu" else device)


@pytest.fixture(autouse=True)
def device(request):
    """Where the test runs, and torch's default device while it does.

    Doctests, whose output would name the device, and tests marked `cpu` stay on the CPU.
    """
    chosen = torch.empty(0, device=request.config.getoption("device")).device
    stays = isinstance(request.node, pytest.DoctestItem) or request.node.get_closest_marker("cpu")
    if request.node.get_closest_marker("cuda") and chosen.type != "cuda":
        pytest.skip("needs a CUDA device")
    own = torch.device("cpu") if stays else chosen
    _make_default(own)
    yield own
    _make_default(chosen)


@pytest.fixture(autouse=True)
def _environment(request, monkeypatch, doctest_namespace, device):
    """Seed torch, and run traced graphs without Inductor unless the test or the run asks for it."""
    if request.node.get_closest_marker("accelerator") and not ACCELERATED:
        pytest.skip("the accelerators are off")
    torch.manual_seed(0)
    inductor = (FULL or request.node.get_closest_marker("inductor")) and device.type != "sim"
    monkeypatch.setenv("DIFFPARAMS_BACKEND", "inductor" if inductor else "trace")
    clear_all()
    doctest_namespace.update(dp=dp, torch=torch, nn=nn, F=F)


@pytest.fixture
def other_thread():
    """A pool of one running thread. A notebook's kernel always has such threads."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield pool
