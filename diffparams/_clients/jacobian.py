"""`jacobian`: the gradient of each entry of a function's result, from one forward pass."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from diffparams._clients import gradient_rows
from diffparams._clients.results import ClientGrads
from diffparams._map import ClientCount, Job, Purpose, keeps_graph, memory, queries_at_once
from diffparams._model import cotangents, trees, vectorise
from diffparams._model.batches import checks
from diffparams._model.batches.micro_batches import MicroBatches
from diffparams._model.gradient import (
    Differentiated,
    ForwardAndBackward,
    Loss,
    Objective,
    needs_for_gradient,
)
from diffparams._model.inspection import Inspection, LossCall, LossResult, inspect
from diffparams._model.model import Model, check_single, functional, spec_of
from diffparams._model.named_grads import mark_unused
from diffparams._model.selection import Only, narrowed
from diffparams._model.verb import verb
from diffparams._ops.backward import GradientPass
from diffparams._ops.derivatives import Grads, map_present
from diffparams._torch import engine
from diffparams._utils import call_context, numerics
from diffparams._utils.cache import Cache
from diffparams._utils.fallbacks import FallbackReason
from diffparams._utils.pytrees import PyTree

_MISMATCH = "on first use, one row was not that of a plain backward pass."
_FEWEST_ROWS_ON_A_CPU = 128
"""Rows of which fewer fit in a CPU's cache are bound by arithmetic, and run in a loop."""
_MOST_SEED_ENTRIES = 2**24
_verified: Cache[bool] = Cache(maxsize=1024)
"""The graphs whose backward pass is right under `vmap`, by their inspection and their size."""


@verb
def jacobian(
    fn: Loss,
    model: Model | nn.Module,
    batch: PyTree,
    *,
    only: Only = None,
    args: tuple[PyTree, ...] = (),
    create_graph: bool = False,
    chunk_size: int | None = None,
) -> ClientGrads:
    """Differentiate each entry of `fn(net, batch, *args)` by the model's trainable parameters.

    There is one forward pass, so all rows share one dropout mask and one batch's statistics. Each
    row takes a backward pass over the whole batch: for a loss of each example, `client_grads` on
    `examples(batch)` is quicker.

    Args:
        fn: Returns a real tensor of any shape, such as the losses of several tasks.
        model: One Model or module.
        batch: Any pytree.
        only: As in `gradient`; so is `args`.
        create_graph: As in `client_grads`.
        chunk_size: How many rows to take at a time. By default it suits the shapes and the device.

    Returns:
        A `ClientGrads` with a row for each entry of the result, which `losses` holds flattened.

    Example:
        >>> net = nn.Linear(2, 2, bias=False)
        >>> dp.jacobian(lambda net, x: net(x), net, torch.tensor([3.0, 4.0])).flat()
        tensor([[3., 4., 0., 0.],
                [0., 0., 3., 4.]])
    """
    model = narrowed(functional(model), only)
    args = checks.check_args(args)
    checks.check_callable(fn, "fn", "(net, batch) -> tensor")
    checks.check_loss(fn, model)
    check_single(model, "jacobian()")
    checks.check_count(chunk_size, "chunk_size", least=1)
    checks.check_devices(model=model, batch=batch, args=args)
    if isinstance(batch, MicroBatches):
        raise TypeError("jacobian() makes one forward pass, so it takes no micro_batches().")

    call = LossCall(loss=fn, model=model, batch=batch, args=args)
    with torch.set_grad_enabled(keeps_graph(create_graph, fn, model, batch, args)):
        result = _checked_rows(call, chunk_size or _rows_at_once(call))
        return _name_rows(result, model)


def _rows_at_once(call: LossCall) -> int | None:
    """Return how many rows' backward passes fit together, or None for all of them."""
    if not call_context.is_eager():
        return None
    job = Job(
        purpose=Purpose.GRADIENT,
        objective=Objective(call.loss, args=call.args),
        model=call.model,
        batches=trees.map_tensors(lambda tensor: tensor[None], call.batch),
        expected=ClientCount(1, "batch"),
    )
    fitting = queries_at_once(job)
    if not job.is_on_cpu:
        return fitting
    # On a CPU, `vmap` saves only the time per op, and loses the fused kernels.
    is_recurrent = any(issubclass(cls, nn.RNNBase) for cls in spec_of(call.model).classes)
    return 1 if is_recurrent or fitting < _FEWEST_ROWS_ON_A_CPU else fitting


def _checked_rows(call: LossCall, chunk_size: int | None) -> Differentiated:
    """Run both passes, and on first use under a transform compare the result with plain torch."""
    inspection = inspect(call)
    runner = _RowPasses(call, inspection, chunk_size)
    result = runner.run_on_variables()
    inspection.add_needs(dataclasses.replace(runner.needs, second_order=False))
    if inspection.is_unverified("value", runner.path):

        def rerun(other_fn: Loss) -> LossResult:
            other = _RowPasses(call._replace(loss=other_fn), inspection, chunk_size)
            return LossResult(outputs=[other.run_on_variables().loss])

        inspection.verify(call, "value", runner.path, LossResult(outputs=[result.loss]), rerun)
    return result


class _RowPasses(ForwardAndBackward):
    """One forward pass, and a backward pass for each entry of its result."""

    name = "fn"

    def __init__(self, call: LossCall, inspection: Inspection, chunk_size: int | None) -> None:
        needs = needs_for_gradient(inspection, call.model)
        if chunk_size != 1:
            # A kernel that is right for a plain backward pass, as that of `cdist` is, may be wrong
            # for many at once. The ops that are chosen for a second derivative are not.
            needs = dataclasses.replace(needs, second_order=True)
        super().__init__(call, has_aux=False, first_order=False, probes=(), needs=needs)
        self._chunk_size = chunk_size
        self._inspection = inspection
        self._in_place = gradient_rows.can_write_in_place()

    def split_output(self, output: object) -> tuple[Tensor, PyTree]:
        if not (isinstance(output, Tensor) and output.is_floating_point()):
            kind = output.dtype if isinstance(output, Tensor) else type(output).__name__
            raise TypeError(
                f"fn must return one real floating-point tensor, not {kind}. Join several with "
                "torch.stack() or torch.cat()."
            )
        if output.numel() == 0:
            raise ValueError(f"fn returned a tensor of shape {tuple(output.shape)}, with no entry.")
        return output, None

    def pull_back(self, gradient_pass: GradientPass, value: Tensor, targets: list[Tensor]) -> Grads:
        memory.check_fits(value.numel(), targets, "gradients", "Take fewer rows, or pass only=.")
        chunks = self._chunks(gradient_pass, value.flatten(), targets)
        if self._in_place:
            return _written(chunks, value.numel(), targets)
        columns = zip(*chunks, strict=True)
        return [None if rows[0] is None else torch.cat(rows) for rows in columns]

    def _chunks(
        self, gradient_pass: GradientPass, entries: Tensor, targets: list[Tensor]
    ) -> Iterator[Sequence[Tensor | None]]:
        """Yield the gradients of a few of the `entries` at a time."""
        options = {"create_graph": self.create_graph, "retain_graph": True}

        def of_entry(index: int) -> Grads:
            grads = gradient_pass.gradients(entries[index], targets, **options)
            return map_present(lambda grad: grad.to_dense()[None], grads)

        def of_one_seed(seeds: Sequence[Tensor | None]) -> Grads:
            grads = torch.autograd.grad(entries, targets, seeds, allow_unused=True, **options)
            return map_present(Tensor.to_dense, grads)

        count = len(entries)
        size = min(self._chunk_size or count, max(1, _MOST_SEED_ENTRIES // count))
        # The user's Python in the backward pass gets plain tensors.
        if size == 1 or self._inspection.reads_graph or gradient_pass.has_functions:
            yield from map(of_entry, range(count))
            return

        graph = (self._inspection, engine.next_node_number() - gradient_pass.first_node)
        positions = torch.arange(count, device=entries.device)
        for chosen in positions.split(size):
            seeds = (chosen[:, None] == positions).to(entries.dtype)
            chunk = cotangents.mapped(of_one_seed, [seeds], unit="rows")
            if len(chosen) > 1 and call_context.is_eager() and not _verified.get(graph):
                # This is the first chunk, since no later one is longer.
                if not _ends_with(chunk, of_entry(len(chosen) - 1)):
                    vectorise.report_fallback(
                        FallbackReason(_MISMATCH, self.call.loss), unit="rows"
                    )
                    yield from map(of_entry, range(count))
                    return
                _verified[graph] = True
            yield chunk


def _ends_with(chunk: Sequence[Tensor | None], row: Sequence[Tensor | None]) -> bool:
    """Return whether the last row of `chunk` is `row`, up to rounding."""
    pairs = [
        (a[-1], b[0]) for a, b in zip(chunk, row, strict=True) if a is not None and b is not None
    ]
    if not pairs or not numerics.is_readable(pairs[0][0]):
        return True
    with torch.no_grad():
        actual = torch.cat([last.flatten() for last, _ in pairs])
        expected = torch.cat([plain.flatten() for _, plain in pairs])
        return bool(numerics.close(actual, expected, same_kernels=False, scale=1))


def _written(
    chunks: Iterator[Sequence[Tensor | None]], count: int, templates: Sequence[Tensor]
) -> Grads:
    """Copy the chunks into one matrix, so that each can be freed before the next is made."""
    columns = memory.allocate(count, templates)
    written: Grads = [None] * len(templates)
    start = 0
    for chunk in chunks:
        size = 0
        for index, rows in enumerate(chunk):
            if rows is not None:
                size = len(rows)
                columns[index][start : start + size] = rows
                written[index] = columns[index]
        start += size
    return written


def _name_rows(result: Differentiated, model: Model) -> ClientGrads:
    spec = spec_of(model)
    count = result.loss.numel()
    grads = {}
    for (name, param), rows in zip(model.params.items(), result.grads, strict=True):
        if rows is None:
            rows = param.new_zeros(count, *param.shape)
            mark_unused(rows)
        grads[name] = rows
    buffers = [buffer.expand(count, *buffer.shape) for buffer in result.buffers]
    return ClientGrads(
        grads=grads,
        losses=result.loss.flatten().clone(),
        buffers=dict(zip(spec.names[spec.buffers], buffers, strict=True)),
        aux=None,
        taps={},
    )
