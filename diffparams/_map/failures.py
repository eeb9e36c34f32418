"""Say what an error in the user's loss has to do with the clients' batches."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from diffparams._map import profiling
from diffparams._map.client_job import Job, Purpose
from diffparams._map.clients import Clients
from diffparams._map.examples import LoadedExamples
from diffparams._map.grouping import ClientGroup
from diffparams._model import trees
from diffparams._model.batches import mistakes
from diffparams._model.batches.rows import Positions
from diffparams._model.inspection import without_effects
from diffparams._model.vectorise import ClientInputs
from diffparams._utils import call_context
from diffparams._utils.tracebacks import came_from_users_code

_SHAPE_ERRORS = (RuntimeError, ValueError, IndexError, AssertionError)


@contextlib.contextmanager
def explaining_failures(job: Job, group: ClientGroup, positions: Positions) -> Iterator[None]:
    """Enclose the work on the group's clients at `positions`, and improve any error from it."""
    try:
        yield
    except Exception as error:
        if not isinstance(job.batches, Clients):
            better = _blame_a_list(job, error) or _blame_a_missing_axis(job, group, error)
            if better is not None:
                raise better from None
        # What we refuse at the first of a stack of like clients, we would refuse at any.
        is_about_one = len(positions) == 1 and (positions[0] > 0 or came_from_users_code(error))
        if is_about_one or isinstance(job.batches, Clients):
            error.add_note(_name_clients(job, positions))
        raise


def _name_clients(job: Job, positions: Positions) -> str:
    noun = "example" if isinstance(job.batches, LoadedExamples) else job.unit.removesuffix("s")
    first = f"This happened for {noun} {positions[0]}"
    if len(positions) == 1:
        return f"{first}."
    return f"{first} and {len(positions) - 1} more of its shapes."


def _blame_a_list(job: Job, error: Exception) -> Exception | None:
    """Return a better error if the user may have meant a list of batches as several."""
    name = "batches"
    batches = job.batches
    if job.purpose is Purpose.ADAPT_AND_SCORE:
        name = "support"
        batches, _ = job.batches
    advice = f"If each item is one client's or task's, pass clients({name})."
    if job.trains:
        advice += f" If it is one step's, pass steps({name})."
    return mistakes.several_batches_error(error, batches, name, advice)


def _blame_a_missing_axis(job: Job, group: ClientGroup, error: Exception) -> Exception | None:
    """Return a better error if the user has passed an ordinary batch, with no client axis.

    Each client then has one example and no batch axis, so the loss runs once that axis is added.
    """
    if type(error) not in _SHAPE_ERRORS or not call_context.is_eager():
        return None
    try:
        client = profiling.first_client(job, group)
        with_axis = trees.map_tensors(lambda tensor: tensor[None], client.batch)
    except _SHAPE_ERRORS:
        return None
    if _loss_runs(job, client) or not _loss_runs(job, client._replace(batch=with_axis)):
        return None

    tensors, tree_spec = trees.split(client.batch)
    return ValueError(
        f"Axis 0 counts the clients or tasks, so the loss got {tree_spec.paths('batch')[0]} with "
        f"shape {tuple(tensors[0].shape)}, which has no batch axis. It raised "
        f"{type(error).__name__}: {error}\nPass tensors of shape [clients, examples, ...]. To make "
        "each example a client, pass examples(batch)."
    )


def _loss_runs(job: Job, client: ClientInputs) -> bool:
    args = trees.isolated(job.objective.args + client.client_args)
    try:
        with without_effects(job.user_objects, [job.device]):
            client.model.run(job.objective.loss, client.batch, *args)
    except Exception:
        return False
    return True
