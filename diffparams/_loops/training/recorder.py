"""`Recorder`: measure the weights of a training loop, and the gradients that flow back to them.

A hook could not see those gradients, since a step may be compiled, or replayed in the backward
pass. So each step gets a *gauge*: zeros that it does not use, and whose gradient it declares to be
the norms of the gradients by its weights. A method that differentiates by the steps' data then
computes those norms along with everything else, and hands them to the source of the gauges.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from diffparams._loops.method import Method
from diffparams._loops.methods.forward import Forward
from diffparams._loops.methods.implicit import Implicit
from diffparams._loops.scan import Loop
from diffparams._loops.step_checks import Step
from diffparams._loops.training.history import History, Record, by_name, norms
from diffparams._model import trees
from diffparams._model.batches import checks
from diffparams._model.batches.steps import CalledSteps, ListedSteps
from diffparams._torch import functorch
from diffparams._torch.engine import FunctionContext
from diffparams._utils import call_context
from diffparams._utils.pytrees import PyTree

if TYPE_CHECKING:
    from diffparams._loops.training.records import StepOutputs, TrainState


def new_recorder(record: bool) -> Recorder | None:
    """Return the recorder of a call with the option `record`, if that is on."""
    checks.check_flags(record=record)
    return Recorder() if record else None


class Recorder:
    """Watches the training loops of one call, each of some of its clients, and makes its record."""

    def __init__(self) -> None:
        self._ticket_count = 0
        self._table: _SensitivityTable | None = None
        # With `maml(backward=True)`, the sensitivities arrive before there is a record.
        self._early: dict[int, Tensor] = {}

    def no_steps(self, state: TrainState, *, stacked: bool) -> History:
        """Return the history of a loop that takes no step."""
        empty = norms(state.params, stacked=stacked)[..., None, :][..., :0, :]
        return self.with_tickets(History(empty, empty, empty))

    def watch(self, loop: Loop, method: Method, *, stacked: bool) -> Loop:
        """Return a loop of training steps whose `history` also has the updates and the weights.

        Args:
            stacked: Whether the carry is a stack of clients.
        """
        inputs = [tensor for tensor in loop.split()[0] if tensor.requires_grad]
        goes_back_by_steps = not isinstance(method, Forward | Implicit)
        has_graph = bool(inputs) and torch.is_grad_enabled() and call_context.is_eager()
        if not (goes_back_by_steps and has_graph):
            return loop.wrap_step(_measured_step, stacked)

        template = norms(loop.carry.params, stacked=stacked)
        zeros = template.new_zeros(loop.length, *template.shape)
        receive = functools.partial(self._receive, self._ticket_count)
        gauges = _GaugeSource.apply(receive, zeros, *inputs)
        if isinstance(loop.xs, CalledSteps):
            # What a function gives may not require grad, so the step looks its gauge up.
            function = functools.partial(_with_time, loop.xs.function, gauges.device)
            loop = loop._replace(xs=CalledSteps(function, loop.xs.times))
            return loop.wrap_step(_step_with_gauge_of_its_time, stacked, gauges)
        xs: PyTree = (loop.xs, gauges)
        if isinstance(loop.xs, ListedSteps):
            xs = ListedSteps(list(zip(loop.xs, gauges.unbind(), strict=True)))
        return loop._replace(xs=xs).wrap_step(_gauged_step, stacked)

    def with_tickets(self, history: History) -> History:
        """Number the clients of the loop that was last watched, given its whole `history`."""
        shape = history.grad_norms.shape[:-2]
        first = self._ticket_count
        self._ticket_count += shape.numel()
        tickets = torch.arange(first, self._ticket_count, device=history.grad_norms.device)
        return history._replace(tickets=tickets.view(shape))

    def finish(
        self, history: History | None, names: Sequence[str], *, scale: float = 1.0
    ) -> Record:
        """Return the record, whose `sensitivity` a backward pass will fill.

        Args:
            history: That of all clients, in the order of the call's result.
            names: The names of the trained parameters.
            scale: Multiplies the sensitivities that have arrived already.
        """
        assert history is not None
        grad_norms, update_norms, weight_norms, tickets = trees.map_tensors(Tensor.detach, history)
        record = Record(
            grad_norm=by_name(grad_norms, names),
            update_norm=by_name(update_norms, names),
            weight_norm=by_name(weight_norms, names),
        )
        self._table = _SensitivityTable(record, tickets, self._ticket_count)
        for first_ticket, sensitivities in self._early.items():
            self._table.write(first_ticket, scale * sensitivities)
        self._early.clear()
        return record

    def _receive(self, first_ticket: int, sensitivities: Tensor) -> None:
        if self._table is None:
            self._early[first_ticket] = sensitivities
        else:
            self._table.write(first_ticket, sensitivities)


class _SensitivityTable:
    """Fills the `sensitivity` of a record, one loop's clients at a time.

    Args:
        tickets: The ticket of each of the record's clients, or of its one model.
        ticket_count: How many tickets were given out, those of loops that failed included.
    """

    def __init__(self, record: Record, tickets: Tensor, ticket_count: int) -> None:
        self._record = record
        self._tickets = tickets
        self._ticket_count = ticket_count
        self._written: set[int] = set()

    def write(self, first_ticket: int, sensitivities: Tensor) -> None:
        """Take one loop's norms, as `[steps, parameters]` or `[steps, clients, parameters]`."""
        by_client = sensitivities.movedim(0, -2)
        by_client = by_client.reshape(-1, *by_client.shape[-2:])
        if not self._written or first_ticket in self._written:
            self._start_backward_pass(by_client)
        self._written.add(first_ticket)
        rows = self._row_of_ticket[first_ticket : first_ticket + len(by_client)]
        self._values[rows] = by_client

    def _start_backward_pass(self, template: Tensor) -> None:
        """Give the record views of a new table, and leave an earlier pass's as they are."""
        self._written.clear()
        tickets = self._tickets.flatten()
        self._row_of_ticket = tickets.new_zeros(self._ticket_count)
        self._row_of_ticket[tickets] = torch.arange(len(tickets), device=tickets.device)

        self._values = template.new_zeros(len(tickets), *template.shape[1:])
        values = self._values.view(*self._tickets.shape, *template.shape[1:])
        sensitivity = by_name(values, list(self._record.grad_norm))
        object.__setattr__(self._record, "sensitivity", sensitivity)


def _measured_step(
    state: TrainState, batch: PyTree, step: Step, args: tuple[PyTree, ...], stacked: bool
) -> tuple[TrainState, StepOutputs]:
    """Take a training step, and add the norms of its weights and its updates to its history."""
    old_params = list(state.params)
    state, outputs = step(state, batch, *args)
    updates = (new - old for new, old in zip(state.params, old_params, strict=True))
    history = outputs.history._replace(
        update_norms=norms(updates, stacked=stacked),
        weight_norms=norms(old_params, stacked=stacked),
    )
    return state, outputs._replace(history=history)


def _gauged_step(
    state: TrainState, x: tuple[PyTree, Tensor], step: Step, args: tuple[PyTree, ...], stacked: bool
) -> tuple[TrainState, StepOutputs]:
    batch, gauge = x
    state = state._replace(params=list(_Gauged.apply(gauge, *state.params)))
    return _measured_step(state, batch, step, args, stacked)


def _with_time(
    function: Callable[[int], PyTree], device: torch.device, time: int
) -> tuple[PyTree, Tensor]:
    return function(time), torch.full((1,), time, device=device)


def _step_with_gauge_of_its_time(
    state: TrainState,
    x: tuple[PyTree, Tensor],
    step: Step,
    args: tuple[PyTree, ...],
    stacked: bool,
    gauges: Tensor,
) -> tuple[TrainState, StepOutputs]:
    batch, time = x
    return _gauged_step(state, (batch, gauges.index_select(0, time)[0]), step, args, stacked)


class _Gauged(torch.autograd.Function):
    """Passes the weights on, and gives the norms of their gradients as the gauge's gradient."""

    @staticmethod
    def forward(ctx: FunctionContext, gauge: Tensor, *params: Tensor) -> tuple[Tensor, ...]:
        # A weight that nothing uses must keep a gradient of None.
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(gauge)
        return params

    @staticmethod
    def backward(ctx: FunctionContext, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (gauge,) = ctx.saved_tensors
        # An unreached weight has the norm of its own entry of the gauge, which is zero.
        tensors = [gauge[..., index] if grad is None else grad for index, grad in enumerate(grads)]
        return norms(tensors, stacked=gauge.ndim == 2), *grads


class _GaugeSource(torch.autograd.Function):
    """Makes the gauges depend on a loop's inputs, so that a backward pass to any reaches them."""

    @staticmethod
    def forward(
        ctx: FunctionContext, receive: Callable[[Tensor], None], zeros: Tensor, *inputs: Tensor
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.receive = receive
        return zeros

    @staticmethod
    def backward(ctx: FunctionContext, grad: Tensor | None) -> tuple[None, ...]:
        # A pass of many output gradients at once has no single sensitivity.
        is_mapped = functorch.transforms_active() or functorch.in_legacy_vmap()
        if grad is not None and not is_mapped:
            ctx.receive(grad.detach())
        return (None,) * len(ctx.needs_input_grad)
