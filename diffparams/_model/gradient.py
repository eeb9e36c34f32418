"""One gradient of a loss by a model's parameters, differentiable to any order."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from diffparams._model import binding, pieces, sharing, trees
from diffparams._model import model as models
from diffparams._model.batches import checks
from diffparams._model.batches.micro_batches import MicroBatches
from diffparams._model.batches.per_step import PerStep
from diffparams._model.batches.steps import Steps
from diffparams._model.inspection import first_use
from diffparams._model.model import Model
from diffparams._ops import custom_functions
from diffparams._ops.backward import Pass
from diffparams._ops.mode import NeedsLevel
from diffparams._torch import engine, functorch, references
from diffparams._utils import scope

Loss = Callable[..., Any]


class Objective(NamedTuple):
    """A loss, and what a verb was told about it. With `has_aux=None`, an `aux` is dropped."""

    loss: Loss
    args: tuple[Any, ...] = ()
    has_aux: bool | None = False
    taps: tuple[str, ...] = ()


class Probe(Protocol):
    """Takes gradients by more than the parameters, in the same backward pass."""

    def watch(self, params: list[Tensor]) -> contextlib.AbstractContextManager[Any]:
        """Start afresh, and return what encloses the forward pass on these variables."""

    def targets(self) -> Sequence[Any]:
        """The tensors or gradient edges to differentiate by."""

    def read(self, grads: Sequence[Tensor | None]) -> Any:
        """Any pytree, from the gradients by `targets`."""

    @property
    def covers_params(self) -> bool:
        """Whether a gradient by one of `targets` shows that a parameter was used.

        Such a probe comes last. Its `first(what it read, grads)` gives the first client's whole
        gradients, or None if the pass will be thrown away.
        """


def running_probes() -> Sequence[Probe] | None:
    """Those of the innermost gradient that is being taken, or None if none is."""
    return scope.probes.get()


class Differentiated(NamedTuple):
    """A loss and its gradient, which is None for each parameter that the loss does not use."""

    loss: Tensor
    grads: list[Tensor | None]
    buffers: list[Tensor]
    aux: Any
    probed: tuple[Any, ...] = ()
    """What each probe read."""

    def dense(self, model: Model) -> list[Tensor]:
        pairs = zip(self.grads, models.parts(model)[1], strict=False)
        return [torch.zeros_like(param) if grad is None else grad for grad, param in pairs]


def unaliased(grads: Sequence[Tensor]) -> list[Tensor]:
    """Gradients that are safe to edit in place; autograd may hand out one tensor, or expansions."""
    seen: set[int] = set()
    result = []
    for grad in grads:
        storage = functorch.storage_id(grad)
        result.append(grad.clone() if storage in seen or 0 in grad.stride() else grad)
        seen.add(storage)
    return result


def _unused(name: str) -> ValueError:
    return ValueError(
        f"{name} does not use any trainable parameter of its first argument. "
        "Call that argument, not the original module, and do not detach the result."
    )


def _copied(tensor: Tensor) -> Tensor:
    """A tensor of the batch that requires grad also does so on the innermost level."""
    copy = tensor.clone()
    watched = functorch.needs_grad(tensor) and functorch.is_on_a_grad_level(copy)
    return functorch.watch(copy) if watched else copy


def _call(loss: Loss, batch: Any, args: tuple[Any, ...], copy_batch: bool) -> binding.Call:
    if isinstance(batch, Steps):
        raise TypeError(
            "A loss takes one batch, and steps() is for adapt(), maml()'s support and "
            "federated_round(). For one batch in pieces, use micro_batches()."
        )

    def call(writes: bool) -> tuple[Loss, tuple[Any, ...]]:
        own_loss, own_args = trees.isolated((loss, args))
        copy = _copied if functorch.transforms_active() else torch.clone
        own = trees.map_tensors(copy, batch) if copy_batch or writes else batch
        return own_loss, (own, *own_args)

    return call


def evaluate(
    loss: Loss, model: Model, batch: Any, args: tuple[Any, ...], *, has_aux: bool, name: str
) -> tuple[Tensor, Any]:
    """A loss's value and `aux`, checked as `differentiate` checks them."""
    one = functools.partial(_evaluated, has_aux=has_aux, name=name)
    if isinstance(batch, MicroBatches):
        found = pieces.summed(one, loss, model, batch, args, first_order=False)
    else:
        found = one(loss, model, batch, args)
    return found.loss, found.aux


def called(fn: Loss, model: Model, batch: Any, args: tuple[Any, ...], _: object) -> Any:
    return evaluate_metric(fn, model, batch, args)


def evaluate_metric(fn: Loss, model: Model, batch: Any, args: tuple[Any, ...]) -> Any:
    """Whatever `fn` returns, where no gradient follows."""
    if isinstance(batch, (MicroBatches, PerStep, Steps)):
        raise TypeError(f"evaluate() takes no steps or pieces. {checks.ONE_BATCH}")
    call = _call(fn, batch, args, True)
    with scope.Scope():
        try:
            return binding.run(*models.parts(model), call, 0)[0]
        except NeedsLevel:
            return _with_a_level(model, call, 0)[0]


def _evaluated(
    loss: Loss, model: Model, batch: Any, args: tuple[Any, ...], *, has_aux: bool, name: str
) -> pieces.Found:
    passes, call = int(torch.is_grad_enabled()), _call(loss, batch, args, True)
    review = first_use.begin(loss, model, batch, args)
    # A gradient that the loss takes must number its nodes on this thread, as in `differentiate`.
    with scope.Scope(differentiable=True), torch.autograd.set_multithreading_enabled(False):
        try:
            out, buffers, used = binding.run(*models.parts(model), call, passes)
        except NeedsLevel:
            out, buffers, used = _with_a_level(model, call, passes)
    value, aux = _scalar_loss(out, has_aux, name)
    if review:
        review.compare(value)
    if not used:
        raise _unused(name)
    return pieces.Found(value, [], buffers, _apart(aux, model))


def _with_a_level(model: Model, call: binding.Call, passes: int) -> Any:
    """`binding.run` under `vmap`, for a loss that takes a gradient of its own."""

    def run(params: list[Tensor]) -> Any:
        own = models.parts(models.with_tensors(model, params=params))
        return binding.run(*own, call, passes)

    return functorch.through_vjp(run, [*model.params.values()], trees.map_tensors)


def _scalar_loss(out: Any, has_aux: bool | None, name: str) -> tuple[Tensor, Any]:
    """Split what a loss returned. With `has_aux=None`, an `aux` is allowed and dropped."""
    if has_aux is None:
        return _scalar_loss(out, isinstance(out, tuple), name)[0], None
    if has_aux and not (isinstance(out, tuple) and len(out) == 2):
        raise TypeError(f"{name} must return a pair (loss, aux), since has_aux=True.")
    value, aux = out if has_aux else (out, None)
    if not isinstance(value, Tensor):
        hint = " To return (loss, aux), pass has_aux=True." * isinstance(value, tuple)
        raise TypeError(f"{name} must return a scalar tensor, not {type(value).__name__}.{hint}")
    if value.ndim:
        raise ValueError(
            f"{name} must return a scalar, but returned shape {tuple(value.shape)}. "
            "Reduce it with mean() or sum()."
        )
    if not value.is_floating_point():
        raise TypeError(f"{name} must return a real floating-point scalar, not {value.dtype}.")
    return value, aux


def differentiate(
    loss: Loss,
    model: Model,
    batch: Any,
    args: tuple[Any, ...],
    *,
    has_aux: bool | None = False,
    first_order: bool = False,
    probes: Sequence[Probe] = (),
    watched: list[Tensor] | None = None,
) -> Differentiated:
    """`gradient` on checked arguments. With `first_order`, the gradient alone is a constant.

    Parameters that
    the innermost transform has just made its variables may be given as `watched`.
    """
    if isinstance(batch, MicroBatches):
        if probes:
            raise ValueError("taps cannot look into micro_batches(). Pass a whole batch.")
        one = functools.partial(differentiate, has_aux=has_aux, first_order=first_order)
        return Differentiated(
            *pieces.summed(one, loss, model, batch, args, first_order=first_order)
        )
    recording, transformed = torch.is_grad_enabled(), functorch.transforms_active()
    if transformed and not (watched or functorch.has_grad_levels()):
        options: Any = {"has_aux": has_aux, "first_order": first_order, "probes": probes}

        def again(params: list[Tensor]) -> Differentiated:
            with torch.set_grad_enabled(recording):
                return differentiate(loss, model, batch, args, watched=params, **options)

        return functorch.through_vjp(again, [*model.params.values()], _map)
    factors: Any = next((probe for probe in probes if probe.covers_params), None)
    review = first_use.begin(loss, model, batch, args, grads="factored" if factors else "dense")
    # An accelerator's backward thread would see none of this one's state, and number nodes anew.
    here = torch.autograd.set_multithreading_enabled(False)
    variables = _on_a_level(model, watched) if transformed else _with_plain_autograd(model)
    with here, scope.Scope(differentiable=True), _running(probes), variables as (params, release):
        binding.dress(models.parts(model)[0], params, ours=True)
        with Pass(params, lambda: trees.split((batch, args))[0]) as step:
            out, buffers, _ = binding.run(
                *models.parts(models.with_tensors(model, params=params)),
                # A transform refuses a write to the batch, which is copied only then.
                _call(loss, batch, args, copy_batch=not transformed),
                recording + (not transformed),
                functools.partial(_watched, probes, params) if probes else contextlib.nullcontext,
            )
            value, aux = _scalar_loss(out, has_aux, "loss")
            groups: list[Sequence[Any]] = [params, *(probe.targets() for probe in probes)]
            twice = not first_order and (recording or functorch.forward_mode_active())
            found = _backward(step, value, [t for group in groups for t in group], twice, recording)
        if twice:
            found = custom_functions.guard_second_order(value, found, step.fault, step.start)
        elif first_order:
            found = [None if grad is None else grad.detach() for grad in found]
        rest = iter(found)
        grads, *extra = ([next(rest) for _ in group] for group in groups)
        pairs = list(zip(probes, extra, strict=True))
        evidence = [grads, *(own for probe, own in pairs if probe.covers_params)]
        if all(grad is None for own in evidence for grad in own):
            raise _unused("loss")
        probed = tuple(probe.read(own) for probe, own in pairs)
        if review:
            review.compare(value, factors.first(probed[-1], grads) if factors else grads)
        return release(Differentiated(value, grads, buffers, _apart(aux, model), probed))


def _apart(aux: Any, model: Model) -> Any:
    """A loss may return a parameter, and a write to that result must not reach the module."""
    if aux is None:
        return None
    module_spec, tensors = models.parts(model)
    found, tree_spec = trees.split(aux)
    return tree_spec.fill(sharing.apart(found, tensors[: module_spec.frozen.stop]))


def _backward(
    step: Pass, value: Tensor, targets: list[Any], twice: bool, recording: bool
) -> list[Any]:
    if not value.requires_grad:
        return [None] * len(targets)
    with engine.without_autocast():
        grads = step.gradients(value, targets, create_graph=twice, retain_graph=twice or recording)
    return [grad.to_dense() if grad is not None and grad.is_sparse else grad for grad in grads]


@contextlib.contextmanager
def _running(probes: Sequence[Probe]) -> Iterator[None]:
    token = scope.probes.set(probes)
    try:
        yield
    finally:
        scope.probes.reset(token)


@contextlib.contextmanager
def _watched(probes: Sequence[Probe], params: list[Tensor]) -> Iterator[None]:
    with contextlib.ExitStack() as watching:
        for probe in probes:
            watching.enter_context(probe.watch(params))
        yield


def _map(fn: Callable[[Tensor], Tensor], found: Differentiated) -> Differentiated:
    return Differentiated(
        fn(found.loss),
        [None if grad is None else fn(grad) for grad in found.grads],
        [fn(buffer) for buffer in found.buffers],
        None if found.aux is None else trees.map_tensors(fn, found.aux),
        found.probed and trees.map_tensors(fn, found.probed),
    )


_Variables = tuple[list[Tensor], Callable[[Differentiated], Differentiated]]
"""Fresh variables with the parameters' values, and what frees a result of them."""


@contextlib.contextmanager
def _on_a_level(model: Model, watched: list[Tensor] | None) -> Iterator[_Variables]:
    if watched:
        with torch.enable_grad():
            yield watched, lambda found: found
        return
    with functorch.grad_level() as level:
        yield [*map(level.variable, model.params.values())], functools.partial(_map, level.unwrap)


@contextlib.contextmanager
def _with_plain_autograd(model: Model) -> Iterator[_Variables]:
    """Takes whatever a training loop takes: hooks, checkpoints, any `autograd.Function`."""
    module_spec, tensors = models.parts(model)
    originals, recording = tensors[module_spec.params], torch.is_grad_enabled()
    # Inside another loss, the parameters themselves always claim to require grad.
    aliases = [param.view_as(param) if recording else None for param in originals]
    linked = [alias if alias is not None and alias.requires_grad else None for alias in aliases]

    start = engine.next_node_number()

    def release(found: Differentiated) -> Differentiated:
        if any(link is not None for link in linked):
            return found
        if recording and references.reach_outside(trees.split(tuple(found))[0], params, start):
            return found
        if recording or functorch.forward_mode_active():
            return _map(_without_graph, found)
        return _map(Tensor.detach, found._replace(grads=[]))._replace(grads=found.grads)

    with torch.enable_grad(), uncached_autocast():
        pairs = zip(originals, linked, strict=True)
        params = [_leaf(param) if link is None else link for param, link in pairs]
        yield params, release


def _leaf(param: Tensor) -> Tensor:
    return _without_graph(param).requires_grad_()


def _without_graph(tensor: Tensor) -> Tensor:
    if not functorch.forward_mode_active():
        return tensor.detach()
    # `detach` would drop a dual tensor's tangent.
    with torch.no_grad():
        return tensor.clone()


@contextlib.contextmanager
def uncached_autocast() -> Iterator[None]:
    """Autocast would keep a cast of each of our short-lived leaves until its block ends."""
    was = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was)
