"""What may be active around a call, and must not change its results."""

import contextlib
import importlib
import os
from unittest import mock

import torch
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode


class FunctionRelay(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


class DispatchRelay(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _switched(switch, during, after):
    switch(during)
    try:
        yield
    finally:
        switch(after)


def _autocast_device():
    """The simulated device has no autocast."""
    return "cuda" if torch.get_default_device().type == "cuda" else "cpu"


SETTINGS = {
    "nothing": contextlib.nullcontext,
    # This also fills new memory with NaN.
    "deterministic": lambda: _switched(torch.use_deterministic_algorithms, True, False),
    "default float64": lambda: _switched(torch.set_default_dtype, torch.float64, torch.float32),
    "default device": lambda: torch.device(torch.get_default_device()),
    "anomaly": lambda: torch.autograd.set_detect_anomaly(True, check_nan=False),
    # It leaves float64 alone, so the results stay exact.
    "autocast": lambda: torch.autocast(_autocast_device()),
    "function mode": FunctionRelay,
    "dispatch mode": DispatchRelay,
    "saved-tensor hooks": lambda: torch.autograd.graph.saved_tensors_hooks(
        torch.clone, torch.clone
    ),
    "save_on_cpu": torch.autograd.graph.save_on_cpu,
    "cached parametrizations": parametrize.cached,
    # No context: `judge` puts the call into `torch.utils.checkpoint`.
    "checkpoint": contextlib.nullcontext,
}
NOT_UNDER_TRANSFORMS = ("saved-tensor hooks", "save_on_cpu", "checkpoint")
"""`torch.func.grad` itself refuses these."""

SMALL_LIMITS = {
    "_utils.numerics.LARGE": 1,
    "_ops.attention.rules._LEAST_SCORES_ON_CPU": 4,
    "_ops.convolution._LEAST_GROUPS": 2,
    "_ops.terms.gram_matrix._BAND_BYTES": 400,
    "_ops.terms.gram_matrix._BAND_ROWS": 5,
    "_ops.terms.kinds._MULTIPLICATIONS_WORTH_A_CALL": 1,
    "_ops.terms.structure.BLOCK_ENTRIES": 30,
    "_map.clients._READ_AHEAD_CLIENTS": 2,
    "_map.thresholds.SMALL_WEIGHTS": 0,
    "_map.thresholds.CACHE_BYTES": 4000,
    "_map.thresholds.STACKED_CLIENTS": 2,
    "_map.thresholds.COMPILED_CLIENTS": 2,
    "updaters._lean._SLICE_ON_CPU": 3,
}
"""With these, a tiny model takes the paths of a large one: tiles, bands, slices and chunks."""
EAGER_FACTORS = {
    "_map.thresholds.FACTORED_NUMBERS": 0,
    "_map.thresholds.FACTORED_NUMBERS_ON_DEVICE": 0,
    "_map.thresholds.SPARED_TO_BEAT_IN_PLACE": 0,
    "_map.thresholds.FACTORED_SHARE": 10**6,
    "_map.thresholds.FACTORED_SHARE_IN_PLACE": 10**6,
    "_map.thresholds.MATCHES_PER_ROW": 10**6,
}
"""With these, the inner steps of a tiny model stay factored wherever they can."""


@contextlib.contextmanager
def library_settings(case):
    with contextlib.ExitStack() as stack:
        if not case.accelerators:
            stack.enter_context(mock.patch.dict(os.environ, DIFFPARAMS_ACCELERATORS="0"))
        limits = SMALL_LIMITS if case.small_limits else {}
        for path, value in (limits | EAGER_FACTORS if case.eager_factors else limits).items():
            module, _, name = path.rpartition(".")
            module = importlib.import_module(f"diffparams.{module}")
            stack.enter_context(mock.patch.object(module, name, value))
        yield
