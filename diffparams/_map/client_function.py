"""The function that a verb maps over its clients, and its run on one stacked chunk."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from diffparams._map.client_job import Job, Purpose
from diffparams._map.factor_plan import FactorPlan
from diffparams._model import trees
from diffparams._model.batches import checks, shared
from diffparams._model.gradient_terms import GradientTerms, share_data
from diffparams._model.vectorise import ClientInputs, vmapped
from diffparams._torch import engine
from diffparams._utils.pytrees import PyTree


class Epilogue(NamedTuple):
    """What a verb does with each chunk's stacked results, inside the chunk's program if it has one.

    Attributes:
        fn: `fn(rows, extras, is_real, *args)` returns `(rows, totals)`, of which only the rows have
            a client axis. `is_real` is None, or says which clients are not copies that fill a
            compiled chunk. The copies must add nothing to the totals.
    """

    fn: Callable[..., tuple[PyTree, PyTree]]
    args: tuple[PyTree, ...] = ()


class ClientFunction(NamedTuple):
    """One client's function `fn(client, *args)`, and the epilogue that follows it.

    Attributes:
        factors: The plan's, for a chunk that trains with factored weights.
    """

    fn: Callable[..., PyTree]
    args: tuple[PyTree, ...]
    epilogue: Epilogue | None = None
    factors: FactorPlan | None = None

    def bind(self, *, factored: bool) -> Callable[..., PyTree]:
        """Return `fn`, which is told if its weights or its gradients may stay factored."""
        if self.factors is not None:
            return functools.partial(self.fn, factors=self.factors)
        if factored:
            return functools.partial(self.fn, factored=True)
        return self.fn


def with_shared_batch(clients: ClientInputs) -> ClientInputs:
    """Return a chunk for `run_vectorised`, whose batch has `shared` where that was expanded."""
    batch = shared.marked(clients.batch)
    if batch is clients.batch:
        return clients
    marked = clients._replace(batch=batch)
    tensors, tree_spec = trees.split(shared.sealed(marked), keep_factors=True)
    # Something must still tell `vmap` the number of clients.
    return marked if any(tree_spec.mapped(tensors)) else clients


def run_vectorised(
    function: ClientFunction, clients: ClientInputs, is_real: Tensor | None, factored: bool
) -> tuple[PyTree, PyTree]:
    """Return the rows and the totals of a stacked chunk. This is what a compiled chunk traces."""
    one_client = function.bind(factored=factored)

    def run_one_client(client: ClientInputs) -> PyTree:
        return one_client(shared.unsealed(client), *function.args)

    rows = vmapped(run_one_client, shared.sealed(clients))
    if isinstance(rows, GradientTerms):
        rows = share_data(rows, clients.batch)
    return run_epilogue(function, rows, clients.extras, is_real)


def run_epilogue(
    function: ClientFunction, rows: PyTree, extras: PyTree, is_real: Tensor | None = None
) -> tuple[PyTree, PyTree]:
    """Return the rows and the totals of a chunk whose clients have given `rows`."""
    if function.epilogue is None:
        return rows, None
    with engine.without_autocast():
        return function.epilogue.fn(rows, extras, is_real, *function.epilogue.args)


def compiled_name(job: Job) -> str:
    """Return what messages about compiling call the user's code."""
    if job.trains:
        return checks.TRAINING_STEP
    return "fn" if job.purpose is Purpose.EVALUATE else "loss"
