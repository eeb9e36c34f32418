"""One gradient of a loss by a model's parameters, differentiable to any order."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from diffparams._model import binding, loss_io, pieces, trees
from diffparams._model.batches import checks
from diffparams._model.batches.micro_batches import MicroBatches
from diffparams._model.batches.per_step import PerStep
from diffparams._model.batches.steps import Steps
from diffparams._model.factoring import FactorListener
from diffparams._model.inspection import Computed, Inspection, LossCall, LossResult, inspect
from diffparams._model.model import Model, params_of, spec_of, tensors_of, unformed
from diffparams._ops import custom_functions, derivatives
from diffparams._ops.backward import GradientPass
from diffparams._ops.derivatives import Grads
from diffparams._ops.needs import Needs
from diffparams._torch import engine, functorch, references
from diffparams._utils import call_context
from diffparams._utils.call_context import CallContext
from diffparams._utils.pytrees import PyTree

Loss = Callable[..., Any]
"""`loss(net, batch, *args)` returns a scalar, or a scalar and an `aux`."""


class Objective(NamedTuple):
    """A loss, and what a verb was told about it. With `has_aux=None`, an `aux` is dropped.

    Attributes:
        factored: Whether the user has asked for gradients as factors, which no plan then changes.
    """

    loss: Loss
    args: tuple[PyTree, ...] = ()
    has_aux: bool | None = False
    taps: tuple[str, ...] = ()
    factored: bool = False


class Probe(Protocol):
    """Takes gradients by more than the parameters, in the same backward pass."""

    def watch(self, params: list[Tensor]) -> contextlib.AbstractContextManager[object]:
        """Start afresh, and return what encloses the forward pass on these variables."""

    def targets(self) -> Sequence[Any]:
        """Return the tensors or gradient edges to differentiate by."""

    def read(self, grads: Sequence[Tensor | None]) -> PyTree:
        """Return the probe's result, given the gradients by its `targets`."""

    @property
    def covers_params(self) -> bool:
        """Whether a gradient by one of `targets` shows that a parameter was used.

        Such a probe takes the place of some of the parameters' gradients, and is a `TermProbe`.
        It comes last.
        """


def running_probes() -> Sequence[Probe] | None:
    """Return the probes of the innermost gradient that is being taken, or None if none is."""
    return call_context.probes.get()


class Differentiated(NamedTuple):
    """A loss and its gradient.

    Attributes:
        loss: The scalar loss.
        grads: The gradient by each trainable parameter, or None if the loss does not use it.
        buffers: The buffers that the forward pass left behind.
        aux: The loss's second result, if it has one.
        probed: What each probe read.
    """

    loss: Tensor
    grads: Grads
    buffers: list[Tensor]
    aux: PyTree
    probed: tuple[PyTree, ...] = ()

    def dense(self, model: Model) -> list[Tensor]:
        """Return the gradients, with zeros for the unused parameters of `model`."""
        pairs = zip(self.grads, params_of(model), strict=False)
        return [torch.zeros_like(param) if grad is None else grad for grad, param in pairs]


def differentiate(
    loss: Loss,
    model: Model,
    batch: PyTree,
    args: tuple[PyTree, ...],
    *,
    has_aux: bool | None = False,
    first_order: bool = False,
    probes: Sequence[Probe] = (),
    needs: Needs | None = None,
) -> Differentiated:
    """Differentiate `loss(net, batch, *args)` by the model's trainable parameters.

    The result has a graph if grad mode is on.

    Args:
        loss: The user's loss.
        model: One Model, or under `vmap` one client's.
        batch: Any pytree, or `micro_batches`.
        args: The further arguments of the loss.
        has_aux: Whether the loss returns a pair. With None it may, and the `aux` is dropped.
        first_order: Make the gradient a constant, while the loss keeps its graph.
        probes: What else to differentiate by.
        needs: What the loss needs. If it is not given, the loss is inspected.
    """
    if isinstance(batch, MicroBatches):
        if probes:
            raise ValueError("taps cannot look into micro_batches(). Pass a whole batch.")
        return _differentiate_pieces(
            loss, model, batch, args, has_aux=has_aux, first_order=first_order
        )

    call = LossCall(loss=loss, model=model, batch=batch, args=args)
    inspection = None
    if needs is None:
        inspection = inspect(call)
        needs = needs_for_gradient(inspection, model)
        if inspection.reads_graph and probes and isinstance(probes[-1], FactorListener):
            # A parameter's hooks act on its whole gradient.
            probes[-1].slots = ()

    runner = ForwardAndBackward(
        call, has_aux=has_aux, first_order=first_order, probes=probes, needs=needs
    )
    result = runner.run_on_variables()
    if inspection is not None:
        _verify(inspection, runner, result)
    return result


def needs_for_gradient(inspection: Inspection, model: Model) -> Needs:
    """Return what must be prepared to differentiate the inspected loss by `model.params`."""
    if spec_of(model).left_out and inspection.reads_graph:
        return dataclasses.replace(inspection.needs, inner_gradient=True)
    return inspection.needs


def _verify(inspection: Inspection, runner: ForwardAndBackward, result: Differentiated) -> None:
    """Tell the inspection what the loss needed, and have it check the result if that is due."""
    inspection.add_needs(runner.needs)
    call = runner.call
    probes = runner.probes
    computed: Computed = "dense"
    if _are_factoring(probes):
        computed = "factored"
    if not inspection.is_unverified(computed, runner.path):
        return

    def rerun(other_loss: Loss) -> LossResult:
        other = differentiate(
            other_loss,
            call.model,
            call.batch,
            call.args,
            has_aux=runner.has_aux,
            first_order=runner.first_order,
            probes=probes,
            needs=runner.needs,
        )
        return _to_compare(other, probes)

    inspection.verify(call, computed, runner.path, _to_compare(result, probes), rerun)


def _are_factoring(probes: Sequence[Probe]) -> bool:
    return bool(probes) and probes[-1].covers_params


def _to_compare(result: Differentiated, probes: Sequence[Any]) -> LossResult:
    """Return the part of `result` that the inspection compares with plain torch."""
    if _are_factoring(probes):
        grads = functools.partial(probes[-1].grads_of_client, result.probed[-1], result.grads)
        return LossResult(outputs=[result.loss], grads=grads)
    return LossResult(outputs=[result.loss], grads=lambda _client: result.grads)


def _differentiate_pieces(
    loss: Loss,
    model: Model,
    batch: MicroBatches,
    args: tuple[PyTree, ...],
    *,
    has_aux: bool | None,
    first_order: bool,
) -> Differentiated:
    differentiate_piece = functools.partial(differentiate, has_aux=has_aux, first_order=first_order)
    total = pieces.summed(differentiate_piece, loss, model, batch, args, first_order=first_order)
    return Differentiated(loss=total.loss, grads=total.grads, buffers=total.buffers, aux=total.aux)


def _map_result(fn: Callable[[Tensor], Tensor], result: Differentiated) -> Differentiated:
    """Apply `fn` to every tensor of `result`."""
    return Differentiated(
        loss=fn(result.loss),
        grads=derivatives.map_present(fn, result.grads),
        buffers=[fn(buffer) for buffer in result.buffers],
        aux=None if result.aux is None else trees.map_tensors(fn, result.aux),
        probed=result.probed and trees.map_tensors(fn, result.probed),
    )


class ForwardAndBackward:
    """The two passes of `differentiate`.

    It is made before grad mode is turned on for them, and so knows the caller's grad mode.

    Attributes:
        needs: What the loss needs. After `run`, that includes what the forward pass has met.
        path: After `run`, a hash of the ops that the loss has called.
        params: The parameters for which `run` needs variables; for a factored pass, twice over.
        create_graph: Whether the gradients get a graph.
    """

    name = "loss"
    """What errors call the user's function."""

    def __init__(
        self,
        call: LossCall,
        *,
        has_aux: bool | None,
        first_order: bool,
        probes: Sequence[Probe],
        needs: Needs,
    ) -> None:
        self.call = call
        self.has_aux = has_aux
        self.first_order = first_order
        self.probes = probes
        self.needs = needs
        self.path = 0
        self._keeps_graph = torch.is_grad_enabled()
        self.create_graph = not first_order and (
            self._keeps_graph or functorch.forward_mode_active()
        )

        spec = spec_of(call.model)
        # A gradient that the loss itself takes may be by a parameter that `only` has left out.
        count = spec.trainable_count if needs.inner_gradient else spec.params.stop
        self._listener = next((p for p in probes if isinstance(p, FactorListener)), None)
        tensors, self._changes = unformed(call.model)
        listened = () if self._listener is None else self._listener.slots
        if any(slot < count and slot not in listened for slot in self._changes):
            # A gradient is taken by the weight itself.
            tensors = tensors_of(call.model)
            self._changes = {}
        self.params = list(tensors[:count])
        self._param_count = count
        if _are_factoring(probes):
            self.params += tensors[spec.params]
        self._constants = list(tensors[count:])
        if not (self._keeps_graph or functorch.forward_mode_active()):
            # Autograd would otherwise save the activations of the layers that are left out.
            for index in range(spec.trainable_count - count):
                self._constants[index] = self._constants[index].detach()

        is_transformed = functorch.transforms_active()
        # A transform refuses a write to the batch, so under one the batch is copied only on demand.
        self._make_call = loss_io.call_maker(
            call.loss, call.batch, call.args, always_copy_batch=not is_transformed
        )
        self._plain_passes = binding.passes_of_caller()
        if not is_transformed:
            self._plain_passes += 1

    def run_on_variables(self) -> Differentiated:
        """Make fresh variables of the kind that the running transforms need, and `run` on them."""
        if not functorch.transforms_active():
            # Plain autograd takes whatever a training loop takes: hooks, checkpoints, any Function.
            variables = _PlainVariables(self.params)
            with torch.enable_grad(), uncached_autocast():
                result = self.run(variables.tensors)
            return variables.release(result)
        if functorch.has_grad_levels():
            # This is what `torch.func.vjp` does. Its pytrees and those of `torch.func.vmap`
            # together would make a small job a fifth slower.
            with engine.without_checkpointing(), functorch.grad_level() as level:
                result = self.run([level.variable(param) for param in self.params])
                return _map_result(level.unwrap, result)
        with engine.without_checkpointing():
            return functorch.through_vjp(self.run, self.params, _map_result)

    def run(self, variables: list[Tensor]) -> Differentiated:
        """Run both passes on the fresh `variables` that stand for `params`."""
        params = variables[: self._param_count]
        if _are_factoring(self.probes):
            recorder: Any = self.probes[-1]
            recorder.proxy_weights = variables[self._param_count :]
        spec = spec_of(self.call.model)
        binding.as_parameters(spec, params)
        tensors = [*params, *self._constants]
        if self._listener is not None:
            for slot in self._changes.keys() & self._listener.slots:
                tensors[slot] = self._listener.proxy_weights[slot]
        token = call_context.probes.set(self.probes)
        try:
            with (
                _on_this_thread(),
                CallContext(differentiable=True),
                self._new_pass(params) as gradient_pass,
            ):
                outcome = binding.run(
                    spec,
                    tensors,
                    self._make_call,
                    passes=self._plain_passes,
                    needs=self.needs,
                    around=functools.partial(_watched_by, self.probes, params[spec.params]),
                    changes=self._changes,
                    listener=self._listener,
                )
                value, aux = self.split_output(outcome.output)
                grads, probed = self._backward(gradient_pass, value)
        finally:
            call_context.probes.reset(token)

        self.needs = outcome.needs
        self.path = outcome.path
        aux = loss_io.apart_from_parameters(aux, self.call.model)
        return Differentiated(
            loss=value, grads=grads[spec.params], buffers=outcome.buffers, aux=aux, probed=probed
        )

    def split_output(self, output: object) -> tuple[Tensor, PyTree]:
        """Check what the loss has returned, and return its value and its `aux`."""
        return loss_io.split_output(output, has_aux=self.has_aux, name=self.name)

    def pull_back(self, gradient_pass: GradientPass, value: Tensor, targets: list[Tensor]) -> Grads:
        """Run the backward pass."""
        retain_graph = self.create_graph or self._keeps_graph
        return gradient_pass.gradients(
            value, targets, create_graph=self.create_graph, retain_graph=retain_graph
        )

    def _new_pass(self, params: list[Tensor]) -> GradientPass:
        inputs = functools.partial(trees.tensors_in, (self.call.batch, self.call.args))
        originals = spec_of(self.call.model).sources[: len(params)]
        return GradientPass(params, inputs, originals=originals)

    def _backward(
        self, gradient_pass: GradientPass, value: Tensor
    ) -> tuple[Grads, tuple[PyTree, ...]]:
        """Return the gradients by the parameters, and the result of each probe."""
        probe_targets = [probe.targets() for probe in self.probes]
        targets = list(gradient_pass.params)
        for group in probe_targets:
            targets.extend(group)
        every_grad = self._gradients(gradient_pass, value, targets)

        grads = every_grad[: len(gradient_pass.params)]
        uses_params = any(grad is not None for grad in grads)
        probe_grads = []
        start = len(grads)
        for probe, group in zip(self.probes, probe_targets, strict=True):
            probe_grads.append(every_grad[start : start + len(group)])
            start += len(group)
            if probe.covers_params and any(grad is not None for grad in probe_grads[-1]):
                uses_params = True
        if not uses_params:
            raise loss_io.unused_error(self.name)
        pairs = zip(self.probes, probe_grads, strict=True)
        return grads, tuple(probe.read(group) for probe, group in pairs)

    def _gradients(
        self, gradient_pass: GradientPass, value: Tensor, targets: list[Tensor]
    ) -> Grads:
        if not value.requires_grad:
            raise loss_io.unused_error(self.name)
        with engine.without_autocast(), self._tangents_if_wanted():
            grads = self.pull_back(gradient_pass, value, targets)
        for index, grad in enumerate(grads):
            if grad is not None and grad.is_sparse:
                grads[index] = grad.to_dense()
        if self.create_graph:
            return custom_functions.guard_second_order(
                value, grads, gradient_pass.fault, gradient_pass.first_node
            )
        if self.first_order:
            return derivatives.detached(grads)
        return grads

    def _tangents_if_wanted(self) -> contextlib.AbstractContextManager[object]:
        """Keep tangents out of a constant gradient. Some kernels, as of dropout, take none."""
        if self.first_order and functorch.forward_mode_active():
            return functorch.forward_grad(enabled=False)
        return contextlib.nullcontext()


def _on_this_thread() -> contextlib.AbstractContextManager[object]:
    """Keep backward passes here. An accelerator's thread lacks our state, and renumbers nodes."""
    return torch.autograd.set_multithreading_enabled(mode=False)


def _watched_by(probes: Sequence[Probe], params: list[Tensor]) -> binding.Context:
    if not probes:
        return contextlib.nullcontext()
    if len(probes) == 1:
        return probes[0].watch(params)
    return _watched_by_all(probes, params)


@contextlib.contextmanager
def _watched_by_all(probes: Sequence[Probe], params: list[Tensor]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for probe in probes:
            stack.enter_context(probe.watch(params))
        yield


class _PlainVariables:
    """Fresh variables of plain autograd, with the values of some parameters.

    Attributes:
        tensors: A view of each parameter whose graph is to be kept, and a new leaf for each other.
    """

    def __init__(self, params: Sequence[Tensor]) -> None:
        self._keeps_graph = torch.is_grad_enabled()
        self._is_linked = False
        self.tensors: list[Tensor] = []
        for param in params:
            # Inside another loss a parameter always claims to require grad, so ask its view.
            view = param.view_as(param) if self._keeps_graph else None
            if view is not None and view.requires_grad:
                self._is_linked = True
                self.tensors.append(view)
            else:
                self.tensors.append(functorch.without_graph(param).requires_grad_())
        self._first_node = engine.next_node_number()

    def release(self, result: Differentiated) -> Differentiated:
        """Return `result` without its graph, if that leads to nothing but the new leaves."""
        if self._is_linked:
            return result
        if self._keeps_graph or functorch.forward_mode_active():
            tensors, tree_spec = trees.split(result)
            if self._keeps_graph and references.reach_outside(
                tensors, self.tensors, self._first_node
            ):
                return result
            return tree_spec.fill([functorch.without_graph(tensor) for tensor in tensors])
        # The gradients were taken without a graph.
        detached = _map_result(Tensor.detach, result._replace(grads=[]))
        return detached._replace(grads=result.grads)


@contextlib.contextmanager
def uncached_autocast() -> Iterator[None]:
    """Keep autocast from holding a cast of each of our short-lived leaves until its block ends."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


def unaliased(grads: Sequence[Tensor]) -> list[Tensor]:
    """Return gradients that are safe to edit in place.

    Autograd may hand out one tensor for several parameters, or an expanded one.
    """
    seen: set[int] = set()
    result = []
    for grad in grads:
        storage = functorch.storage_id(grad)
        if storage in seen or 0 in grad.stride():
            result.append(grad.clone())
        else:
            result.append(grad)
        seen.add(storage)
    return result


def evaluate(
    loss: Loss, model: Model, batch: PyTree, args: tuple[PyTree, ...], *, has_aux: bool, name: str
) -> tuple[Tensor, PyTree]:
    """Return the value and the `aux` of a loss, checked as in `differentiate`.

    Errors call the loss `name`.
    """
    evaluate_whole = functools.partial(_evaluate_whole, has_aux=has_aux, name=name)
    if isinstance(batch, MicroBatches):
        result = pieces.summed(evaluate_whole, loss, model, batch, args, first_order=False)
    else:
        result = evaluate_whole(loss, model, batch, args)
    return result.loss, result.aux


def _evaluate_whole(
    loss: Loss, model: Model, batch: PyTree, args: tuple[PyTree, ...], *, has_aux: bool, name: str
) -> pieces.PieceResult:
    call = LossCall(loss=loss, model=model, batch=batch, args=args)
    # The loss may take a gradient of its own.
    with CallContext(differentiable=True):
        outcome = checked_forward(call)
    value, aux = loss_io.split_output(outcome.output, has_aux=has_aux, name=name)
    if not outcome.used_params:
        raise loss_io.unused_error(name)
    aux = loss_io.apart_from_parameters(aux, model)
    return pieces.PieceResult(loss=value, grads=[], buffers=outcome.buffers, aux=aux)


def evaluate_metric(fn: Loss, model: Model, batch: PyTree, args: tuple[PyTree, ...]) -> PyTree:
    """Return whatever `fn(net, batch, *args)` returns."""
    if isinstance(batch, MicroBatches | PerStep | Steps):
        raise TypeError(f"evaluate() takes no steps or pieces. {checks.ONE_BATCH}")
    with CallContext():
        return checked_forward(LossCall(loss=fn, model=model, batch=batch, args=args)).output


def checked_forward(call: LossCall) -> binding.Outcome:
    """Run a function that may return any pytree, and on first use compare it with plain torch."""
    inspection = inspect(call)
    outcome = _forward_only(call, inspection.needs)
    inspection.add_needs(outcome.needs)
    if inspection.is_unverified("value", outcome.path):

        def rerun(other_loss: Loss) -> LossResult:
            other = _forward_only(call._replace(loss=other_loss), outcome.needs)
            return LossResult(outputs=trees.tensors_in(other.output))

        result = LossResult(outputs=trees.tensors_in(outcome.output))
        inspection.verify(call, "value", outcome.path, result, rerun)
    return outcome


def _forward_only(call: LossCall, needs: Needs) -> binding.Outcome:
    make_call = loss_io.call_maker(call.loss, call.batch, call.args, always_copy_batch=True)
    passes = binding.passes_of_caller()
    spec = spec_of(call.model)
    tensors, changes = unformed(call.model)
    with _on_this_thread():
        return binding.run(spec, tensors, make_call, passes=passes, needs=needs, changes=changes)
