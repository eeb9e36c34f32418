"""Record the factors of each weight's gradient, in place of the gradient itself.

Each use of a weight in a linear map, a convolution or a lookup runs on a *proxy weight*: a variable
with the weight's value, whose gradient is never taken. The backward pass gives the gradient of the
use's output instead, which with the use's input makes a term. Every other op reaches the weight
itself, and autograd gives that part as a dense term.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.overrides import TorchFunctionMode

from diffparams._model.factoring import entropy, layouts
from diffparams._model.use_log import UseLog
from diffparams._ops import in_recorded_block, terms
from diffparams._ops.autocast import lowered
from diffparams._ops.terms import Dense, LowRank, Patches, Rows, Term, Tied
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
from diffparams._torch import engine, functorch, samples
from diffparams._utils import call_context
from diffparams._utils.fallbacks import Unsupported

_CHECKPOINTED_WEIGHT_RATIO = 4
"""In a checkpointed block, a weight stays factored if it is over so many times its input's size."""


class FactorRecorder(TorchFunctionMode):
    """The `Probe` that turns the uses of the parameters into terms.

    It raises `Unsupported` before the backward pass if the terms would not be exact.

    Args:
        for_user: Record every linear map and nothing else, whatever that costs, as `factored=True`
            promises. Otherwise the uses are chosen for speed under `vmap`.

    Attributes:
        may_have_interfered: Whether an error of the loss may be the recorder's doing.
        proxy_weights: A second variable for each parameter, which `differentiate` sets.
    """

    covers_params = True

    def __init__(self, *, for_user: bool = False) -> None:
        self._for_user = for_user
        only_vmap = functorch.transforms() == functorch.Transforms(vmap=1, grad=0, jvp=0)
        is_outermost = only_vmap and not call_context.is_tracing()
        self._is_only_derivative = is_outermost and not torch.is_grad_enabled()
        self.may_have_interfered = False
        self.proxy_weights: Sequence[Tensor] = ()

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

    def read(self, grads: Sequence[Tensor | None]) -> list[list[Term]]:
        """Return each parameter's factored terms, from the gradients by `targets()`."""
        addends: list[list[Term]] = [[] for _ in self._finder.weights]
        for use, grad in self._log.with_grads(grads):
            if grad is not None:
                addends[use.slot].append(_term_of(use, grad))
        return [_join_terms(param_terms) for param_terms in addends]

    def grads_of_client(
        self, factored: list[list[Term]], grads: Sequence[Tensor | None], client: int
    ) -> Iterator[Tensor | None]:
        """Form one client's gradients, one at a time, to compare them with plain torch."""

        def of_client(tensor: Tensor) -> Tensor:
            return samples.sample_at(tensor, client)[None]

        for addends in self.with_dense_parts(factored, grads):
            formed = [terms.map_tensors(of_client, term).dense()[0] for term in addends]
            yield torch.stack(formed).sum(0) if formed else None

    @staticmethod
    def with_dense_parts(
        factored: list[list[Term]], grads: Sequence[Tensor | None]
    ) -> list[list[Term]]:
        """Return each parameter's terms: what `read` gave, and what reached the weight itself."""
        complete = []
        for addends, grad in zip(factored, grads, strict=True):
            if grad is None:
                complete.append(addends)
            else:
                complete.append([*addends, Dense(grad)])
        return complete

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


def _term_of(use: Use, grad: Tensor) -> Term:
    """Return one client's term for a use whose output has the gradient `grad`."""
    if isinstance(use.op, Convolution):
        return Patches(input=use.input, grad=grad, op=use.op, shape=tuple(use.weight.shape))
    if isinstance(use.op, Lookup):
        return Rows(ids=use.input.long(), rows=grad, height=len(use.weight))
    input = use.input
    if input.dtype != use.weight.dtype:
        input = input.to(use.weight.dtype)
        grad = grad.to(use.weight.dtype)
    if use.op.transposed:
        return LowRank(left=input.t(), right=grad)
    return LowRank(left=grad.t(), right=input)


def _join_terms(addends: list[Term]) -> list[Term]:
    """Put the rows of all of one client's linear maps and lookups into a single term."""
    if len(addends) < 2:
        return addends
    linears = [term for term in addends if isinstance(term, LowRank)]
    lookups = [term for term in addends if isinstance(term, Rows)]
    if linears and lookups:
        return [Tied(linear=_join_linears(linears), lookup=_join_lookups(lookups))]
    if linears:
        return [_join_linears(linears)]
    if lookups:
        return [_join_lookups(lookups)]
    # The weight is a convolution's, which has too many axes for the other kinds of use.
    return addends


def _join_linears(linears: list[LowRank]) -> LowRank:
    if len(linears) == 1:
        return linears[0]
    # Joined as rows, so that clients later merge without a copy.
    left = torch.cat([term.left.t() for term in linears]).t()
    return LowRank(left=left, right=torch.cat([term.right for term in linears]))


def _join_lookups(lookups: list[Rows]) -> Rows:
    if len(lookups) == 1:
        return lookups[0]
    ids = torch.cat([term.ids for term in lookups])
    rows = torch.cat([term.rows for term in lookups])
    return Rows(ids=ids, rows=rows, height=lookups[0].height)


def _shares_memory(first: Tensor, second: Tensor) -> bool:
    return functorch.storage_id(first) == functorch.storage_id(second)
