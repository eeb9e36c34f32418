"""Record the factors of each weight's gradient, in place of the gradient itself.

A function mode finds each use of a weight in a linear map, a convolution or a lookup. Every other
op reaches the weight itself, and autograd gives that part as a dense term.
"""

from __future__ import annotations

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.overrides import TorchFunctionMode

from diffparams._model.factoring import entropy, layouts
from diffparams._model.factoring.probe import TermProbe
from diffparams._model.use_log import UseLog
from diffparams._ops import in_recorded_block
from diffparams._ops.autocast import lowered
from diffparams._ops.uses import (
    GRAPH_ACCESS,
    Convolution,
    Linear,
    Lookup,
    Use,
    UseFinder,
    channels_last,
)
from diffparams._ops.watch import Arguments, Keywords, TorchFunction
from diffparams._torch import engine, functorch
from diffparams._utils import call_context
from diffparams._utils.fallbacks import Unsupported

_CHECKPOINTED_WEIGHT_RATIO = 4
"""In a checkpointed block, a weight stays factored if it is over so many times its input's size."""


class FactorRecorder(TermProbe, TorchFunctionMode):
    """The `Probe` that turns the uses of the parameters into terms.

    It raises `Unsupported` before the backward pass if the terms would not be exact.

    Args:
        for_user: Record every linear map and nothing else, whatever that costs, as `factored=True`
            promises. Otherwise the uses are chosen for speed under `vmap`.

    Attributes:
        may_have_interfered: Whether an error of the loss may be the recorder's doing.
    """

    def __init__(self, *, for_user: bool = False) -> None:
        self._for_user = for_user
        only_vmap = functorch.transforms() == functorch.Transforms(vmap=1, grad=0, jvp=0)
        is_outermost = only_vmap and not call_context.is_tracing()
        self._is_only_derivative = is_outermost and not torch.is_grad_enabled()
        self.may_have_interfered = False

    def watch(self, params: list[Tensor]) -> Self:
        """Start afresh on these variables, and return the mode for the forward pass."""
        self._finder = UseFinder(params)
        self._log = UseLog()
        self._level = functorch.innermost_level()
        self._in_forward_mode = functorch.forward_mode_active()
        self._versions: list[tuple[Tensor, int]] = []
        self._has_channels_last = False
        self._graph_was_read = False
        return self

    def targets(self) -> list[GradientEdge]:
        """Return the edges at which the gradients of the uses' outputs arrive."""
        if self._graph_was_read:
            raise Unsupported("a hook or a gradient inside the loss needs the whole gradients.")
        if any(engine.version(tensor) != version for tensor, version in self._versions):
            self.may_have_interfered = True
            raise Unsupported("the loss writes to a tensor that factored gradients keep or copy.")
        return self._log.edges()

    def __torch_function__(
        self,
        func: TorchFunction,
        types: object,
        args: Arguments = (),
        kwargs: Keywords | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func in GRAPH_ACCESS:
            # The loss could catch an exception that was raised here.
            self._graph_was_read = True
            self.may_have_interfered = True
        elif func is F.cross_entropy and self._is_only_derivative and self._is_plain_call():
            loss = entropy.mean_cross_entropy(*args, **kwargs)
            if loss is not None:
                return loss
        elif self._has_channels_last and args and layouts.needs_usual_layout(args[0], func):
            return self._run_in_usual_layout(func, args, kwargs)
        return self._run(func, args, kwargs)

    def _run(self, func: TorchFunction, args: Arguments, kwargs: Keywords) -> object:
        use = self._finder.find(func, args, kwargs)
        if use is not None and self._can_factor(use):
            return use.result(self._record(use))
        result = func(*args, **kwargs)
        self._finder.follow(func, args, kwargs, result)
        self._finder.follow_cast(func, args, result)
        return result

    def _run_in_usual_layout(
        self, func: TorchFunction, args: Arguments, kwargs: Keywords
    ) -> object:
        """Run an op on a copy of its first operand. Only a write could tell the two apart."""
        original, *others = args
        if original.is_contiguous():
            # With one channel or one pixel the layouts differ in their strides alone.
            return self._run(func, (original.view(-1).view(original.shape), *others), kwargs)

        copy = original.contiguous()
        self._expect_unchanged(copy)
        result = self._run(func, (copy, *others), kwargs)
        may_view_copy = not isinstance(result, Tensor) or _shares_memory(result, copy)
        if may_view_copy:
            self._expect_unchanged(original)
        return result

    def _expect_unchanged(self, tensor: Tensor) -> None:
        self._versions.append((tensor, engine.version(tensor)))

    def _is_at_top_level(self) -> bool:
        """Return whether the loss has entered no transform or `no_grad` of its own."""
        return (
            functorch.innermost_level() == self._level
            and functorch.forward_mode_active() == self._in_forward_mode
            and torch.is_grad_enabled()
        )

    def _is_plain_call(self) -> bool:
        return self._is_at_top_level() and not engine.any_autocast()

    def _can_factor(self, use: Use) -> bool:
        if not (use.weight.requires_grad and use.weight.is_floating_point()):
            return False
        if use.weight.numel() == 0 or not self._is_at_top_level():
            return False
        if self._for_user:
            return isinstance(use.op, Linear)
        if use.input.numel() == 0:
            return False
        if isinstance(use.op, Lookup) and use.op.padding_idx is not None:
            return False
        if (use.cast_to is not None or engine.any_autocast()) and not _pays_despite_a_cast(use):
            return False
        # Factors would keep a checkpointed block's activations, which outweigh a small gradient.
        is_small = use.weight.numel() <= _CHECKPOINTED_WEIGHT_RATIO * use.input.numel()
        return not (is_small and in_recorded_block())

    def _record(self, use: Use) -> Tensor:
        """Compute the use's output with a proxy weight, and log its input as rows."""
        weight = self.proxy_weights[use.slot]
        if isinstance(use.op, Convolution):
            images = use.input
            if images.is_cpu and images.ndim == 4:
                images = channels_last(images)
                weight = channels_last(weight)
                self._has_channels_last = True
                self.may_have_interfered = True
            return self._log_output(use, images, use.op(images, weight, use.bias))

        if isinstance(use.op, Lookup):
            ids = use.input.reshape(-1)
            output = self._log_output(use, ids, _look_up(weight, ids))
            return output.view(*use.input.shape, output.shape[1])

        if use.cast_to is not None:
            weight = weight.to(use.cast_to)
        input = lowered(use.input)
        if input.ndim == 2:
            return self._log_output(use, input, _linear(use.op, input, weight, use.bias))
        rows = input.reshape(-1, input.shape[-1])
        output = self._log_output(use, rows, _linear(use.op, rows, weight, use.bias))
        return output.view(*input.shape[:-1], output.shape[1])

    def _log_output(self, use: Use, input: Tensor, output: Tensor) -> Tensor:
        self._log.add(Use(op=use.op, slot=use.slot, input=input, weight=use.weight), output)
        self._expect_unchanged(input)
        return output


def _pays_despite_a_cast(use: Use) -> bool:
    """Return whether factors beat a gradient that is formed in the lower precision of the op.

    They are multiplied in the weight's own precision, which is slower on an accelerator.
    """
    if not isinstance(use.op, Linear):
        return isinstance(use.op, Lookup)
    rows = use.input.shape[:-1].numel()
    return rows * sum(use.weight.shape) < use.weight.numel()


def _linear(op: Linear, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    weight = lowered(weight)
    bias = lowered(bias)
    # torch refuses a bias of another dtype in its own words, where an addition would promote.
    if not functorch.transforms_active() or (bias is not None and bias.dtype != weight.dtype):
        return op(rows, weight, bias)
    output = torch.mm(rows, weight if op.transposed else weight.t())
    if bias is None:
        return output
    # Under `vmap`, `addmm` takes three more passes over the output.
    return output + bias


def _look_up(table: Tensor, ids: Tensor) -> Tensor:
    if functorch.is_abstract(table):
        # With stacked tables, `embedding` would take an id past the end from the next client's.
        return table.index_select(0, ids)
    return torch.embedding(table, ids)


def _shares_memory(first: Tensor, second: Tensor) -> bool:
    return functorch.storage_id(first) == functorch.storage_id(second)
