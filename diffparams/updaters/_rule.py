"""What the hand-written optimisers share, so that each can read like its formula."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from diffparams._core.model import named_tensors
from diffparams.updaters._base import Tensors, Updater, check_like_params, check_names

Hyper = float | Tensor
"""A number, or a 0-d tensor or Parameter through which gradients flow."""
Slots = dict[str, Tensor]


class Rule(Updater):
    """An updater that treats each parameter apart.

    Its state maps each parameter's name to a dict with the keys of `torch.optim`'s state.
    """

    # A schedule changes `lr` at every step, which must not cost a new trace.
    _numbers_as_tensors = ("lr",)

    def _hypers(self, *, below: float = math.inf, **values: Hyper) -> None:
        """Check and keep continuous hyperparameters. Tensors' values are not read."""
        for name, value in values.items():
            if isinstance(value, Tensor):
                if value.ndim:
                    raise ValueError(
                        f"{name} must be a 0-d tensor, but has shape {tuple(value.shape)}. "
                        "For one value per run, vmap a function that builds the updater."
                    )
            elif not isinstance(value, numbers.Real):
                raise TypeError(f"{name} must be a number or a tensor, not {type(value).__name__}.")
            elif not 0 <= (value := float(value)) < below:
                raise ValueError(f"{name} must be in [0, {below}), not {value}.")
            setattr(self, name, value)
        self._hyper_names: tuple[str, ...] = (*getattr(self, "_hyper_names", ()), *values)

    def _slots(self) -> tuple[str, ...]:
        """The keys of each parameter's state. All start at zero; `"step"` is a counter."""
        raise NotImplementedError

    def _step(self, param: Tensor, grad: Tensor, state: Slots, h: Any) -> tuple[Tensor, Slots]:
        """The formula, for one real parameter; `h` holds the hyperparameters."""
        raise NotImplementedError

    def init(self, params: Tensors) -> dict[str, Slots]:
        def start(slot: str, param: Tensor) -> Tensor:
            if slot == "step":
                return torch.zeros((), dtype=torch.int64, device=param.device)
            return torch.zeros_like(torch.view_as_real(param) if param.is_complex() else param)

        slots = self._slots()
        named = named_tensors(params, "params").items()
        return {name: {slot: start(slot, param) for slot in slots} for name, param in named}

    def update(
        self, grads: Tensors, state: Any, params: Tensors, **extra: Any
    ) -> tuple[dict[str, Tensor], dict[str, Slots]]:
        check_like_params(grads, named_tensors(params, "params"), "grads")
        self._check_state(state, params)
        hypers: dict[torch.dtype, SimpleNamespace] = {}
        new_params, new_state = {}, {}
        for name, param in params.items():
            grad, is_complex = grads[name], param.is_complex()
            if is_complex:
                param, grad = torch.view_as_real(param), torch.view_as_real(grad.resolve_conj())
            if param.dtype not in hypers:
                hypers[param.dtype] = self._hypers_for(param.dtype)
            new, slots = self._step(param, grad, state[name], hypers[param.dtype])
            new = _cast(new, param.dtype)
            new_params[name] = torch.view_as_complex(new.contiguous()) if is_complex else new
            new_state[name] = {slot: _cast(slots[slot], t.dtype) for slot, t in state[name].items()}
        return new_params, new_state

    def _hypers_for(self, dtype: torch.dtype) -> SimpleNamespace:
        """Never in half precision, where 0.999 is 1."""
        dtype = torch.promote_types(dtype, torch.float32)
        values = {name: getattr(self, name) for name in self._hyper_names}
        return SimpleNamespace(
            **{name: _cast(v, dtype) if isinstance(v, Tensor) else v for name, v in values.items()}
        )

    def _check_state(self, state: Any, params: Tensors) -> None:
        if not isinstance(state, Mapping):
            raise TypeError(f"state must come from init(params), not be a {type(state).__name__}.")
        check_names(state, params, "state")
        slots = set(self._slots())
        for name, param in params.items():
            own = state[name]
            if not isinstance(own, Mapping) or own.keys() != slots:
                raise ValueError(
                    f"state[{name!r}] is not of this {type(self).__name__}, which keeps "
                    f"{sorted(slots)}. Start from its own init(params)."
                )
            shape = param.shape + (2,) * param.is_complex()
            for slot, tensor in own.items():
                if tensor.shape != (() if slot == "step" else shape):
                    raise ValueError(
                        f"state[{name!r}][{slot!r}] has shape {tuple(tensor.shape)}, which does "
                        f"not fit a parameter of shape {tuple(param.shape)}."
                    )

    def extra_repr(self) -> str:
        values = {name: getattr(self, name) for name in self._hyper_names}
        return ", ".join(
            f"{n}={'tensor' if isinstance(v, Tensor) else v}" for n, v in values.items()
        )


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def is_on(value: Hyper) -> bool:
    """Whether a term is there. A tensor's always is: it has a gradient even at zero."""
    return isinstance(value, Tensor) or value != 0


def safe_sqrt(x: Tensor) -> Tensor:
    """`sqrt`, with a derivative of zero at zero, where a dead unit would otherwise give NaN."""
    zero = x == 0
    return x.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def bias_correction(beta: Hyper, step: Tensor, like: Tensor) -> Tensor:
    """`1 - beta**step`, in float64 where the device has it: the subtraction cancels."""
    exact = torch.float32 if like.is_mps else torch.float64
    beta = beta.to(exact) if isinstance(beta, Tensor) else beta
    return (1 - beta ** step.to(exact)).to(torch.promote_types(like.dtype, torch.float32))
