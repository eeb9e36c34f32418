"""One vectorised pass that leaves the gradients of linear maps, convolutions and lookups factored.

Each such use of a weight runs on a twin: a variable with the weight's value, whose gradient nobody
asks for. The backward pass gives the gradient of the use's output instead, which with its input
determines the use's term. Every other use reaches the weight itself, through autograd.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from diffparams._clients import gradients, terms
from diffparams._clients.factored import entropy
from diffparams._clients.factored.drift import Drift, Guard
from diffparams._clients.factored.factors import Outer, Patches, Rows, Tied, channels_last
from diffparams._clients.gradients import Gradients, Outputs
from diffparams._clients.terms import Dense, Term
from diffparams._map.executor import Chunk
from diffparams._model import trees
from diffparams._model.gradient import Objective, differentiate
from diffparams._model.model import Model, parts, with_tensors
from diffparams._ops import is_taping
from diffparams._ops.uses import Convolution, Linear, Use, Uses
from diffparams._torch import engine, functorch
from diffparams._utils import scope

_GRAPH_ACCESS = {
    *(torch.autograd.grad, torch.autograd.backward, Tensor.backward),
    *(Tensor.register_hook, Tensor.grad_fn.__get__),  # type: ignore[union-attr]
}
"""A gradient taken inside the loss, or a hook, would miss what goes through a twin."""

_ANY_LAYOUT = frozenset(
    f"{affix}{name}{suffix}"
    for name in (
        *("get", "size", "dim", "len", "numel", "conv2d", "conv_transpose2d", "dropout"),
        *("max_pool2d", "avg_pool2d", "add", "iadd", "sub", "mul", "imul", "mean", "sum"),
        *("relu", "leaky_relu", "hardtanh", "elu", "gelu", "silu", "tanh", "sigmoid"),
    )
    for affix, suffix in (("", ""), ("", "_"), ("__", "__"))
)
"""The ops that get a convolution's output with its channels last. Others may count on the usual
layout, as `view` does, or ask for memory formats, of which `vmap` knows nothing."""


def gradient(chunk: Chunk, objective: Objective) -> Gradients:
    """One client's gradient, under `vmap`; a dense one wherever factors would not be exact.

    `chunk.own` may hold changes to add to the shared parameters of these indices, if possible
    without forming them.
    """
    shared = parts(chunk.model)[1]
    drifts = {i: Drift(shared[i], change) for i, change in (chunk.own or {}).items()}
    alone = functorch.transforms() == (1, 0, 0) and not scope.tracing()
    recorder, guard = _Recorder(alone and not torch.is_grad_enabled(), drifts), Guard(list(drifts))
    probes: list[Any] = [guard, recorder] if drifts else [recorder]
    try:
        found = differentiate(
            objective.loss,
            _holding(chunk.model, drifts, Drift.stand_in),
            chunk.batch,
            objective.args + chunk.client_args,
            has_aux=objective.has_aux,
            probes=probes,
        )
    except RuntimeError as error:
        if not (recorder.may_have_interfered or drifts) or isinstance(
            error, torch.OutOfMemoryError
        ):
            raise
    else:
        if recorder.is_exact and not guard.tripped and all(found.grads[i] is None for i in drifts):
            pairs = zip(found.probed[-1], found.grads, strict=True)
            addends = [own if grad is None else [*own, Dense(grad)] for own, grad in pairs]
            return Gradients(addends, found.buffers, Outputs(found.loss, found.aux, {}))
    with engine.without_autocast():
        chunk = chunk._replace(model=_holding(chunk.model, drifts, Drift.of_one))
    return gradients.dense(chunk, objective)


def _holding(model: Model, drifts: dict[int, Drift], make: Callable[[Drift], Tensor]) -> Model:
    if not drifts:
        return model
    params = enumerate(model.params.values())
    return with_tensors(model, params=[make(drifts[i]) if i in drifts else p for i, p in params])


def sharing(found: Gradients, batch: Any) -> Gradients:
    """With the data themselves for their aliases, which compiled code would return as copies."""

    def place(t: Tensor) -> tuple[Any, ...]:
        return functorch.storage_id(t), t.shape, t.stride(), t.storage_offset(), t.dtype

    if not scope.tracing() or torch.is_grad_enabled() or functorch.transforms_active():
        return found
    known = {place(tensor): tensor for tensor in trees.split(batch)[0]}
    shared = [[terms.apply(lambda t: known.get(place(t), t), x) for x in xs] for xs in found.terms]
    return found._replace(terms=shared)


class _Recorder(Uses):
    """The `Probe` that turns uses into terms, and notices when that would not be exact."""

    covers_params = True

    def __init__(self, graphless: bool, drifts: dict[int, Drift]) -> None:
        self._graphless, self._drifts = graphless, drifts
        self.watch([])

    def watch(self, params: list[Tensor]) -> _Recorder:
        # A bound method would be a cycle, and keep each chunk's activations until a collection.
        super().__init__(params, functools.partial(_Recorder._record, weakref.proxy(self)))
        self._level = functorch.innermost_level(), functorch.forward_mode_active()
        self._twins: dict[int, Tensor] = {}
        self._uses: list[Use] = []
        self._edges: list[Any] = []
        self._unchanged: list[tuple[Tensor, int]] = []
        self._relaid = self._spoiled = False
        return self

    def targets(self) -> list[Any]:
        self._spoiled |= any(engine.version(t) != version for t, version in self._unchanged)
        return self._edges

    def read(self, grads: Sequence[Tensor | None]) -> list[list[Term]]:
        found: list[list[Term]] = [[] for _ in self._weights]
        for use, grad in zip(self._uses, grads, strict=True):
            if grad is not None:
                found[use.slot].append(_term(use, grad))
        return list(map(_joined, found))

    def first(self, found: list[list[Term]], grads: list[Any]) -> Iterator[Any] | None:
        def whole(own: list[Term], grad: Tensor | None) -> Tensor | None:
            own = own if grad is None else [*own, Dense(grad)]
            parts = (terms.apply(lambda t: functorch.first_sample(t)[None], term) for term in own)
            return sum(term.dense() for term in parts)[0] if own else None  # type: ignore[index]

        return None if self._spoiled or self._drifts else map(whole, found, grads)

    @property
    def is_exact(self) -> bool:
        return not self._spoiled

    @property
    def may_have_interfered(self) -> bool:
        return self._spoiled or self._relaid

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _GRAPH_ACCESS:
            self._spoiled = True
        elif func is F.cross_entropy and self._graphless and self._is_plain():
            if (loss := entropy.cross_entropy(*args, **kwargs or {})) is not NotImplemented:
                return loss
        elif self._relaid and args and _needs_usual_layout(func, args[0]):
            return self._on_usual_layout(func, types, args, kwargs)
        return super().__torch_function__(func, types, args, kwargs)

    def _on_usual_layout(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Run the op on a copy. Only a write, now or later, could tell it from the original."""
        if args[0].is_contiguous():
            # With one channel or one pixel the layouts differ in name alone.
            copy = args[0].view(-1).view(args[0].shape)
            return super().__torch_function__(func, types, (copy, *args[1:]), kwargs)
        copy = args[0].contiguous()
        self._unchanged.append((copy, engine.version(copy)))
        result = super().__torch_function__(func, types, (copy, *args[1:]), kwargs)
        if not isinstance(result, Tensor) or functorch.storage_id(result) == functorch.storage_id(
            copy
        ):
            self._unchanged.append((args[0], engine.version(args[0])))
        return result

    def _is_plain(self) -> bool:
        """Whether the loss has entered no transform, autocast or `no_grad` of its own."""
        here = functorch.innermost_level(), functorch.forward_mode_active()
        return here == self._level and torch.is_grad_enabled() and not engine.any_autocast()

    def _twin(self, use: Use) -> Tensor:
        if use.slot not in self._twins:
            level = functorch.GradLevel(self._level[0])
            self._twins[use.slot] = level.variable(level.unwrap(use.weight))
        return self._twins[use.slot]

    def _record(self, use: Use) -> Any:
        op, _, input, weight, bias = use
        usual = weight.requires_grad and weight.is_floating_point() and input.numel()
        if not (usual and self._is_plain()):
            return NotImplemented
        if use.slot not in self._drifts and weight.numel() <= 4 * input.numel() and is_taping():
            # Factors would keep a checkpointed block's activations, which outweigh this gradient.
            return NotImplemented
        # `out` must be no view: a write in place would route the graph around its edge.
        if isinstance(op, Linear):
            rows = input if input.ndim == 2 else input.reshape(-1, input.shape[-1])
            out = self._linear(use, rows, op.transposed)
        elif isinstance(op, Convolution):
            twin = self._twin(use)
            if input.is_cpu and input.ndim == 4:
                # Convolutions and pooling are several times quicker so.
                input, twin, self._relaid = channels_last(input), channels_last(twin), True
            out = op(rows := input, twin, bias)
        elif op.padding_idx is None:
            rows, twin = input.reshape(-1), self._twin(use)
            # With stacked weights, `embedding` takes an id past the end from the next client's.
            shared = not functorch.is_abstract(twin)
            out = torch.embedding(twin, rows) if shared else twin.index_select(0, rows)
        else:
            return NotImplemented
        self._uses.append(use._replace(input=rows))
        self._edges.append(get_gradient_edge(out))
        self._unchanged.append((rows, engine.version(rows)))
        if rows is input:
            return out
        return out.view(*input.shape[: input.ndim - isinstance(op, Linear)], out.shape[1])

    def _linear(self, use: Use, rows: Tensor, transposed: bool) -> Tensor:
        bias, drift = use.bias, self._drifts.get(use.slot)
        if bias is not None and bias.dtype != use.weight.dtype:
            return use.op(rows, self._twin(use), bias)
        weight = (
            functorch.GradLevel(self._level[0]).variable(drift.base) if drift else self._twin(use)
        )
        out = torch.mm(rows, weight if transposed else weight.t())
        if drift:
            out = out + drift.correction(rows, transposed)
        # Under `vmap`, `addmm` takes three more passes over the output.
        return out if bias is None else out + bias


def _needs_usual_layout(func: Any, value: Any) -> bool:
    if getattr(func, "__name__", "") in _ANY_LAYOUT or not isinstance(value, Tensor):
        return False
    return value.ndim == 4 and value.layout == torch.strided and value.stride(1) == 1


def _term(use: Use, grad: Tensor) -> Term:
    if isinstance(use.op, Linear):
        return Outer(use.input, grad) if use.op.transposed else Outer(grad, use.input)
    if isinstance(use.op, Convolution):
        return Patches(use.input, grad, use.op, tuple(use.weight.shape))
    return Rows(use.input.long(), grad, len(use.weight))


def _joined(terms: list[Term]) -> list[Term]:
    """One client's terms, with the rows of all like uses in one."""
    if len(terms) < 2:
        return terms
    joined: list[Any] = []
    for kind in (Outer, Rows):
        if len(like := [term for term in terms if isinstance(term, kind)]) < 2:
            joined += like
        else:
            left, right = (torch.cat(side) for side in zip(*(t[:2] for t in like), strict=True))
            joined.append(like[0]._replace(left=left, right=right))
    if len(joined) == 2:
        joined = [Tied(*joined[0], *joined[1][:2])]
    return joined + [term for term in terms if isinstance(term, Patches)]
