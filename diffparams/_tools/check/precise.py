"""Make a loss precise and repeatable, so that finite differences of it mean something."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from diffparams._model import trees
from diffparams._model.gradient import Loss
from diffparams._model.model import Model, tensors_of
from diffparams._ops.protection import writes_first_argument
from diffparams._ops.watch import Arguments, Keywords, TorchFunction
from diffparams._utils import random_state
from diffparams._utils.pytrees import PyTree
from diffparams._utils.random_state import NUMPY_GENERATOR, PYTHON_GENERATOR, RandomState

WITHOUT_FLOAT64 = {"mps"}
_DOUBLE_DTYPES = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}


def same_random_numbers(model: Model) -> contextlib.AbstractContextManager[RandomState]:
    """Put torch's, Python's and NumPy's global generators back after a block that runs `model`."""
    device = tensors_of(model)[0].device
    return random_state.preserved([device], others=[PYTHON_GENERATOR, NUMPY_GENERATOR])


def to_float64(value: Any) -> Any:
    """Return a tensor or a dtype, or a list or tuple of them, in double precision.

    What is on a device that has no such precision moves to the CPU. Other values stay as they are.
    """
    if isinstance(value, Tensor):
        if value.device.type in WITHOUT_FLOAT64:
            value = value.cpu()
        if value.dtype in _DOUBLE_DTYPES:
            value = value.to(_DOUBLE_DTYPES[value.dtype])
        return value
    if isinstance(value, torch.dtype):
        return _DOUBLE_DTYPES.get(value, value)
    if isinstance(value, torch.device | str) and str(value).partition(":")[0] in WITHOUT_FLOAT64:
        return torch.device("cpu")
    if type(value) in (list, tuple):
        return type(value)(map(to_float64, value))
    return value


def in_float64(loss: Loss, padding_rows: dict[str, int]) -> Loss:
    """Return `loss` in float64, even where it casts to float32 or reads such tensors.

    Args:
        padding_rows: Each run notes the embeddings' padding rows here, by the parameter's name.
            Autograd holds those rows constant.
    """

    def precise_loss(net: nn.Module, *inputs: PyTree) -> object:
        private_loss = trees.isolated(loss)
        with _Float64Mode() as mode:
            value = private_loss(net, *inputs)
        for name, param in net.named_parameters():
            if id(param) in mode.padding_rows:
                padding_rows[name] = mode.padding_rows[id(param)]
        return value

    return precise_loss


class _Float64Mode(TorchFunctionMode):
    """Gives every op float64 operands.

    Attributes:
        padding_rows: The padding row of each embedding's weight, by the id of that weight.
    """

    def __init__(self) -> None:
        self.padding_rows: dict[int, int] = {}

    def __torch_function__(
        self,
        func: TorchFunction,
        types: object,
        args: Arguments = (),
        kwargs: Keywords | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if kwargs.get("out") is not None:
            if func is F.normalize:
                # Spectral norm's power iteration is a constant to autograd, so it must not move.
                return kwargs["out"]
            return func(*args, **kwargs)
        if func in (F.embedding, F.embedding_bag) and kwargs.get("padding_idx") is not None:
            self.padding_rows[id(args[1])] = kwargs["padding_idx"]
        if func in (Tensor.float, Tensor.half, Tensor.bfloat16):
            func = Tensor.double

        kwargs = {name: to_float64(value) for name, value in kwargs.items()}
        if writes_first_argument(func):
            return func(args[0], *to_float64(args[1:]), **kwargs)
        return to_float64(func(*to_float64(args), **kwargs))
