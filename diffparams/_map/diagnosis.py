"""Say what a failure in the user's loss has to do with the clients' batches."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from diffparams._map import planner
from diffparams._map.clients import Clients
from diffparams._map.groups import ClientGroup
from diffparams._map.job import Job
from diffparams._model import trees
from diffparams._model.batches import mistakes
from diffparams._model.batches.rows import Positions
from diffparams._utils import generators, scope

_OF_SHAPES = (RuntimeError, ValueError, IndexError, AssertionError)


@contextlib.contextmanager
def explained(job: Job, client_group: ClientGroup, positions: Positions) -> Iterator[None]:
    """Encloses the work on the cohort's clients at `positions`."""
    try:
        yield
    except Exception as error:
        if isinstance(job.batches, Clients):
            others = f" and {len(positions) - 1} more of its shapes" * (len(positions) > 1)
            error.add_note(f"This happened for client {positions[0]}{others}.")
        elif better := _of_list(job, error) or _of_missing_axis(job, client_group, error):
            raise better from None
        raise


def _of_list(job: Job, error: Exception) -> Exception | None:
    name, given = ("support", job.batches[0]) if job.demand.scores else ("batches", job.batches)
    advice = f"If each item is one client's or task's, pass clients({name})."
    advice += f" If it is one step's, pass steps({name})." * job.demand.trains
    return mistakes.of_several(error, given, name, advice)


def _of_missing_axis(job: Job, client_group: ClientGroup, error: Exception) -> Exception | None:
    """An ordinary batch gives each client one example, with no batch axis left. Try it with one."""
    if type(error) not in _OF_SHAPES or not scope.is_eager():
        return None

    def runs(add_axis: bool) -> Any:
        with contextlib.suppress(Exception), generators.forked(job.like.device):
            model, batch, own = planner.sample(job, client_group)
            batch = trees.map_tensors(lambda x: x[None], batch) if add_axis else batch
            model.run(job.objective.loss, batch, *trees.isolated((*job.objective.args, *own)))
            return trees.split(batch)
        return None

    if runs(False) or not (found := runs(True)):
        return None
    tensors, tree_spec = found
    return ValueError(
        f"Axis 0 counts the clients or tasks, so the loss got {tree_spec.paths('batch')[0]} with "
        f"shape {tuple(tensors[0].shape[1:])}, which has no batch axis. It raised "
        f"{type(error).__name__}: {error}\nPass tensors of shape [clients, examples, ...]. To make "
        "each example a client, write x[:, None]; for a tokenizer's output, write "
        "{name: x[:, None] for name, x in encoding.items()}."
    )
