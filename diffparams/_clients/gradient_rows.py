"""Collect the chunks' gradient terms into one tensor per parameter, with a row for each client."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffparams._clients.term_rows import write_rows
from diffparams._map import Chunk, Epilogue, Job, JobPlan, collect, memory
from diffparams._map.distributed.fields import Local
from diffparams._model.batches.rows import Positions
from diffparams._model.gradient import unaliased
from diffparams._model.gradient_terms import GradientTerms
from diffparams._model.taps.probe import Records
from diffparams._ops import terms
from diffparams._ops.terms import Dense, Terms
from diffparams._torch import engine
from diffparams._utils import call_context
from diffparams._utils.pytrees import PyTree


class GradientRows(NamedTuple):
    """The fields of a `ClientGrads`, without the names of the parameters and buffers.

    Attributes:
        unused: The indices of the parameters that none of the clients has used.
    """

    grads: Local[Sequence[Any]]
    losses: Local[Tensor]
    buffers: Local[Sequence[Tensor]]
    aux: PyTree = None
    taps: Records | None = None
    unused: tuple[int, ...] = ()


def can_write_in_place() -> bool:
    """Return whether no graph, transform or trace has to follow how the rows are written."""
    return call_context.is_eager() and not torch.is_grad_enabled()


def check_fits(count: int, templates: Sequence[Tensor]) -> None:
    """Refuse the gradients of `count` clients if the device could never hold them."""
    way_out = "client_stats() gives their norms and their weighted, clipped sum without them."
    memory.check_fits(count, templates, "gradients", way_out)


class RowCollector:
    """Takes a job's chunks one at a time, and builds its `GradientRows`.

    Args:
        out: The tensors to write into, if they are not to be new.

    Attributes:
        epilogue: What `map_clients` must apply to each chunk.
    """

    def __init__(self, job: Job, plan: JobPlan, out: Sequence[Tensor] | None) -> None:
        self._templates = job.templates
        self._count = job.client_count
        self._grads = out
        self._is_native = plan.is_native
        self._in_place = can_write_in_place()
        self._chunks: list[Chunk] = []
        self._unwritten: list[tuple[Positions, Sequence[Terms]]] = []
        self._seen = 0
        self._unused = set(range(len(self._templates)))

        self.epilogue = None
        if plan.is_native:
            self.epilogue = matrix_epilogue(self._templates)
        elif not self._in_place:
            self.epilogue = Epilogue(_form_gradients, args=(self._templates,))

    def add(self, chunk: Chunk) -> None:
        """Write the chunk's gradients to their rows, or keep them until that is possible."""
        self._seen += len(chunk.positions)
        if not self._in_place:
            self._keep_rest(chunk.positions, chunk.rows)
            return

        results = chunk.rows
        if self._is_native:
            # If the native loop could not serve, the matrices come a chunk at a time.
            formed = from_matrix(results, self._templates)
            if len(chunk.positions) == self._count:
                self._grads = formed.grads
            else:
                self._write(chunk.positions, [[Dense(grad)] for grad in formed.grads])
            rest = formed._replace(grads=())
        else:
            if self._count is None:
                self._keep(chunk.positions, results.terms)
            else:
                self._write(chunk.positions, results.terms)
            rest = with_grads(results, ())
        self._keep_rest(chunk.positions, rest)

    def _keep_rest(self, positions: Positions, rest: GradientRows) -> None:
        self._unused.intersection_update(rest.unused)
        self._chunks.append(Chunk(positions, rest._replace(unused=())))

    def result(self) -> GradientRows:
        """Return the rows of all clients, in the user's order."""
        rows: GradientRows = collect(self._chunks)._replace(unused=tuple(self._unused))
        if not self._in_place:
            return rows._replace(grads=unaliased(list(rows.grads)))
        self._count = self._seen
        for positions, gradients in self._unwritten:
            self._write(positions, gradients)
        assert self._grads is not None
        return rows._replace(grads=self._grads)

    def _keep(self, positions: Positions, gradients: Sequence[Terms]) -> None:
        """Hold a generator's gradients in their smallest form, until their number is known."""
        check_fits(self._seen, self._templates)
        pairs = zip(gradients, self._templates, strict=True)
        with engine.without_autocast():
            small = [
                terms.compact(addends, template, len(positions)) for addends, template in pairs
            ]
        self._unwritten.append((positions, small))

    def _write(self, positions: Positions, gradients: Sequence[Terms]) -> None:
        if self._grads is None:
            assert self._count is not None
            self._grads = memory.allocate(self._count, self._templates)
        with engine.without_autocast():
            for addends, grad in zip(gradients, self._grads, strict=True):
                write_rows(addends, grad, positions)


def matrix_epilogue(templates: Sequence[Tensor]) -> Epilogue:
    """Return the epilogue of a native loop, whose program cannot return views of one tensor."""
    return Epilogue(_form_matrix, args=(list(templates),))


def from_matrix(rows: GradientRows, templates: Sequence[Tensor]) -> GradientRows:
    """Cut the matrix that `matrix_epilogue` has made into a view for each parameter."""
    (matrix,) = rows.grads
    return rows._replace(grads=memory.columns(matrix, [template.shape for template in templates]))


def _form_gradients(
    results: GradientTerms, extras: None, is_real: Tensor | None, templates: Sequence[Tensor]
) -> tuple[GradientRows, None]:
    """Add up the terms with ops that autograd, a transform or a trace can follow."""
    count = len(results.loss)
    pairs = zip(results.terms, templates, strict=True)
    grads = [terms.dense(addends, template, count) for addends, template in pairs]
    return with_grads(results, grads), None


def _form_matrix(
    results: GradientTerms, extras: None, is_real: Tensor | None, templates: Sequence[Tensor]
) -> tuple[GradientRows, None]:
    rows, _ = _form_gradients(results, extras, is_real, templates)
    columns = [grad.reshape(len(grad), grad.shape[1:].numel()) for grad in rows.grads]
    return rows._replace(grads=[torch.cat(columns, dim=1)]), None


def with_grads(results: GradientTerms, grads: Sequence[Tensor]) -> GradientRows:
    """Return the rows of some clients, with `grads` in place of their terms."""
    return GradientRows(
        grads=grads,
        losses=results.loss,
        buffers=results.buffers,
        aux=results.aux,
        taps=results.taps,
        unused=tuple(index for index, addends in enumerate(results.terms) if not addends),
    )
