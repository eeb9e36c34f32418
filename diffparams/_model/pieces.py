"""The gradient of a batch that comes in pieces, with one piece's graph alive at a time.

The pieces' gradients are summed with no graph. When that sum gets its cotangent, each piece runs
again with a graph, gives its share of the product with the Hessian, and is freed.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffparams._model import trees
from diffparams._model.batches.micro_batches import MicroBatches
from diffparams._model.cotangents import under_new_vmap
from diffparams._model.model import Model, with_tensors
from diffparams._model.trees import TreeSpec
from diffparams._ops import derivatives
from diffparams._torch import functorch
from diffparams._torch.dynamo import opaque
from diffparams._utils import handover, scope
from diffparams._utils.numerics import added, differs, is_differentiable
from diffparams._utils.replay_context import ReplayContext

Grads = list[Tensor | None]


class Found(NamedTuple):
    """The first fields of `Differentiated`."""

    loss: Tensor
    grads: Grads
    buffers: list[Tensor]
    aux: Any


One = Callable[[Any, Model, Any, tuple[Any, ...]], Any]
"""`(loss, model, batch, args) -> Found`, for a batch that is whole."""


def summed(
    one: One, loss: Any, model: Model, batch: MicroBatches, args: Any, *, first_order: bool
) -> Found:
    """What `one` gives for the weighted mean of the pieces' losses."""
    job = (loss, model, batch, args)
    tensors, tree_spec = trees.split(job)
    needed = torch.is_grad_enabled() and any(map(functorch.needs_grad, tensors))
    if not (needed and scope.is_eager()) or len(batch.pieces) == 1:
        return _in_turn(one, job)
    run = _FirstRun(one, tree_spec, ReplayContext(tensors), first_order)
    try:
        found = _in_turn(one, tree_spec.fill([t.detach() for t in tensors]), run.note)
    except _Captured as error:
        run.replay_context.set_random_state(run.randoms[0])
        with scope.Scope() as call:
            call.note(scope.FallbackReason(error), "with the graphs of all micro-batches at once")
            return _in_turn(one, job)
    outputs = _Summed.apply(run, found, *tensors)
    return trees.split(found)[1].fill(outputs)


class _Captured(RuntimeError):
    pass


def _weighted(net: Any, batch: Any, loss: Any, share: float | Tensor, *args: Any) -> Any:
    """A piece's share of the loss. What is no loss is left for the checks to refuse."""
    out = loss(net, batch, *args)
    value = out[0] if isinstance(out, tuple) and out else out
    if not is_differentiable(value):
        return out
    value = value * (share.to(value.dtype) if isinstance(share, Tensor) else share)
    return (value, *out[1:]) if isinstance(out, tuple) else value


def _piece(one: One, job: Any, index: int, buffers: Sequence[Tensor]) -> Found:
    loss, model, batch, args = job
    own = (loss, batch.shares[index], *args)
    return Found(
        *one(_weighted, with_tensors(model, buffers=buffers), batch.pieces[index], own)[:4]
    )


def _in_turn(one: One, job: Any, note: Callable[[Found | None], None] | None = None) -> Found:
    """The plain loop. `note` gets None before each piece, and then what it gave."""
    _, model, batch, _ = job
    value: Any = None
    totals: Grads = []
    buffers, aux = list(model.buffers.values()), []
    for index in range(len(batch.pieces)):
        if note:
            note(None)
        found = _piece(one, job, index, buffers)
        if note:
            note(found)
        value, buffers = added(value, found.loss), found.buffers
        aux.append(found.aux)
        totals = totals or [None] * len(found.grads)
        for at, grad in enumerate(found.grads):
            totals[at], found.grads[at] = added(totals[at], grad), None
    return Found(value, totals, buffers, None if all(a is None for a in aux) else aux)


@dataclasses.dataclass
class _FirstRun:
    """What the backward pass needs of the first run, beside its inputs."""

    one: One
    tree_spec: TreeSpec
    replay_context: ReplayContext
    first_order: bool
    randoms: list[list[Tensor]] = dataclasses.field(default_factory=list)
    results: list[tuple[Tensor, list[Tensor]]] = dataclasses.field(default_factory=list)
    """Each piece's loss, and the buffers after it."""

    def note(self, found: Found | None) -> None:
        if found is None:
            self.randoms.append(self.replay_context.random_state())
        elif any(tensor.requires_grad for tensor in trees.split(found)[0]):
            raise _Captured(
                "the loss uses a tensor that requires grad but is not among its arguments. Pass "
                "it in args."
            )
        else:
            self.results.append((found.loss, found.buffers))

    def check(self, losses: dict[int, Tensor]) -> None:
        flags = [differs(new, self.results[index][0]) for index, new in losses.items()]
        if flags and not flags[0].is_meta:
            functorch.assert_all(
                ~torch.stack(flags),
                "A micro-batch was run again for backward() and gave another loss. Something that "
                "the loss reads has changed, or it draws from a generator that is not torch's own. "
                "Pass such values in args or in the batch, or call backward() before they change.",
            )


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: _FirstRun, found: Found, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs, ctx.layout = trees.split(found)
        ctx.run = run
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        # An output that the run held would hold this node, in a cycle.
        outputs = [output.detach() for output in outputs]
        if run.first_order:
            ctx.mark_non_differentiable(*outputs[1 : 1 + ctx.layout.sizes()[1]])
        return tuple(outputs)

    @staticmethod
    @opaque
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        run, wanted, tensors = ctx.run, ctx.needs_input_grad[2:], ctx.saved_tensors

        def pulled(seeds: Sequence[Tensor | None]) -> Grads:
            beyond_vmap = any(functorch.transforms()[1:]) or functorch.in_legacy_vmap()
            if torch.is_grad_enabled() or beyond_vmap or scope.tracing():
                return _all_at_once(run, tensors, wanted, seeds)
            return _one_by_one(run, tensors, wanted, ctx.layout.fill(seeds))

        with run.replay_context.keeping_random_state(), scope.Scope(differentiable=True):
            return None, None, *under_new_vmap(pulled, cotangents)


def _one_by_one(
    run: _FirstRun, tensors: Sequence[Tensor], wanted: Sequence[bool], seeds: Found
) -> Grads:
    """From the last piece to the first, since each hands its buffers to the next."""
    places = [i for i, on in enumerate(_buffer_flags(run.tree_spec, len(tensors))) if on]
    totals: Grads = [None] * len(tensors)
    buffer_seeds: Grads = list(seeds.buffers)
    losses = {}
    for index in reversed(range(len(run.results))):
        own, flags = [tensor.detach() for tensor in tensors], list(wanted)
        for place, buffer in zip(places, run.results[index - 1][1] if index else (), strict=False):
            own[place], flags[place] = buffer.detach(), is_differentiable(buffer)
        run.replay_context.set_random_state(run.randoms[index])
        # A `vmap` maps the cotangents alone, so one run of the piece serves them all.
        with torch.enable_grad(), run.replay_context.restored(), functorch.untransformed():
            leaves = {i: own[i].requires_grad_() for i, on in enumerate(flags) if on}
            found = _piece(
                run.one, run.tree_spec.fill(own), index, [own[place] for place in places]
            )
        losses[index] = found.loss.detach()
        aux, aux_layout = trees.split(found.aux)
        given: Any = aux_layout.spec.flatten_up_to(seeds.aux[index]) if aux else []
        aux_seeds = [s for s, leaf in zip(given, aux_layout.leaves, strict=False) if not leaf]
        outputs = [found.loss, *found.grads, *found.buffers, *aux]
        del found, aux
        _add_gradients(
            outputs, [seeds.loss, *seeds.grads, *buffer_seeds, *aux_seeds], leaves, totals
        )
        if index:
            buffer_seeds = [totals[place] for place in places]
            for place in places:
                totals[place] = None
    run.check(losses)
    return totals


def _add_gradients(
    outputs: list[Any], seeds: Grads, leaves: dict[int, Tensor], totals: Grads
) -> None:
    """Add the gradient by each leaf to the total at its place."""
    if functorch.transforms_active():
        pairs = zip(outputs, seeds, strict=True)
        if used := [
            (y, c) for y, c in pairs if c is not None and y is not None and y.requires_grad
        ]:
            roots, own = zip(*used, strict=True)
            found = torch.autograd.grad(roots, list(leaves.values()), own, allow_unused=True)
            for place, grad in zip(leaves, found, strict=True):
                totals[place] = added(totals[place], grad)
        return
    root = handover.root(outputs, seeds)
    # Through `.grad`, each tensor's share is added in place as soon as it is known.
    for place, leaf in leaves.items():
        leaf.grad = totals[place]
    if root is not None:
        torch.autograd.backward(root, inputs=list(leaves.values()))
    for place, leaf in leaves.items():
        totals[place], leaf.grad = leaf.grad, None


def _buffer_flags(tree_spec: TreeSpec, count: int) -> list[bool]:
    """Those of the model, and not of a module that is the loss or is in `args`."""
    start, size = tree_spec.sizes()[:2]
    flags = tree_spec.in_group("buffers", outside=False)
    return [flags[i] and start <= i < start + size for i in range(count)]


def _all_at_once(
    run: _FirstRun,
    tensors: Sequence[Tensor],
    wanted: Sequence[bool],
    seeds: Sequence[Tensor | None],
) -> Grads:
    """For a backward pass that is itself differentiated, and so keeps every graph."""
    losses: list[Tensor] = []

    def note(found: Found | None) -> None:
        losses.extend([found.loss.detach()] if found else [])

    def function(*own: Tensor) -> list[Tensor]:
        with run.replay_context.restored():
            found = _in_turn(run.one, run.tree_spec.fill(own), note)
        run.check(dict(enumerate(losses)))
        return trees.split(found)[0]

    run.replay_context.set_random_state(run.randoms[0])
    return list(derivatives.pullback(function, wanted)(*tensors, *seeds))
