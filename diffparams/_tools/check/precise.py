"""A loss in float64 throughout, and a repeatable one, so that finite differences mean something."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from diffparams._model import trees
from diffparams._model.gradient import Loss
from diffparams._ops.protection import writes

_NARROW = (torch.float16, torch.bfloat16, torch.float32)
_WIDER = dict.fromkeys(_NARROW, torch.float64) | {torch.complex64: torch.complex128}
WITHOUT_FLOAT64 = {"mps"}


def widened(value: Any) -> Any:
    """Tensors and dtypes, alone or in a list or tuple, in double precision.

    What is on a device that has no such precision moves to the CPU.
    """
    if isinstance(value, Tensor):
        value = value.cpu() if value.device.type in WITHOUT_FLOAT64 else value
        return value.to(_WIDER[value.dtype]) if value.dtype in _WIDER else value
    if isinstance(value, torch.device | str) and str(value).partition(":")[0] in WITHOUT_FLOAT64:
        return torch.device("cpu")
    if type(value) in (list, tuple):
        return type(value)(map(widened, value))
    return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value


class Precise:
    """`loss`, even if it casts to float32 or reads float32 tensors, as many models do.

    Attributes:
        padding: The embeddings' padding rows, by parameter name. Autograd holds them constant.
    """

    def __init__(self, loss: Loss) -> None:
        self._loss = loss
        self.padding: dict[str, int] = {}

    def __call__(self, net: nn.Module, *inputs: Any) -> Any:
        loss = trees.isolated(self._loss)
        with _Widening() as mode:
            value = loss(net, *inputs)
        rows = mode.padding
        self.padding |= {name: rows[id(p)] for name, p in net.named_parameters() if id(p) in rows}
        return value


class _Widening(TorchFunctionMode):
    def __init__(self) -> None:
        self.padding: dict[int, int] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.normalize and kwargs.get("out") is not None:
            # Spectral norm's power iteration is a constant to autograd, so it must not move.
            return kwargs["out"]
        if func in (F.embedding, F.embedding_bag) and kwargs.get("padding_idx") is not None:
            self.padding[id(args[1])] = kwargs["padding_idx"]
        if func in (Tensor.float, Tensor.half, Tensor.bfloat16):
            func = Tensor.double
        if kwargs.get("out") is not None:
            return func(*args, **kwargs)
        kwargs = {name: widened(value) for name, value in kwargs.items()}
        if writes(func):
            return func(args[0], *widened(args[1:]), **kwargs)
        return widened(func(*widened(args), **kwargs))


@contextlib.contextmanager
def rewinding(device: torch.device) -> Iterator[None]:
    """Put torch's, Python's and NumPy's global generators back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] * (device.type != "cpu"), device_type=device.type):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
