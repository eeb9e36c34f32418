"""Set-up for the tests and the doctests."""

import os

import pytest
import torch
import torch.nn.functional as F
from hypothesis import settings
from torch import nn

import diffparams as dp
from diffparams._compile import cache

settings.register_profile("quick", derandomize=True, max_examples=20, deadline=None, database=None)
settings.load_profile("quick")

# Two workers share the cores, and the tensors are tiny.
torch.set_num_threads(1)

FULL = os.environ.get("DIFFPARAMS_BACKEND") == "inductor"


@pytest.fixture(autouse=True)
def _environment(request, monkeypatch, doctest_namespace):
    """Seed torch, and run traced graphs without Inductor unless the test or the run asks for it."""
    torch.manual_seed(0)
    inductor = FULL or request.node.get_closest_marker("inductor")
    monkeypatch.setenv("DIFFPARAMS_BACKEND", "inductor" if inductor else "trace")
    cache.clear()
    doctest_namespace.update(dp=dp, torch=torch, nn=nn, F=F)
