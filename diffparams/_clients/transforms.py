"""`transform=`: the user's function of each client's update."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from diffparams._map.job import Job
from diffparams._model import binding, trees
from diffparams._model.batches import rows
from diffparams._model.model import did_you_mean
from diffparams._model.vectorise import vectorise

Transform = Callable[..., tuple[Mapping[str, Tensor], Any]]


def applied(
    transform: Transform, job: Job, positions: rows.Positions, updates: dict[str, Tensor]
) -> tuple[dict[str, Tensor], Any]:
    """These clients' transformed updates, and what they keep."""

    def one(update: dict[str, Tensor], client_args: tuple[Any, ...], _: Tensor) -> Any:
        shapes = {name: tensor.shape for name, tensor in update.items()}
        with binding.rewritten_under_transforms():
            return _checked(trees.isolated(transform)(update, *client_args), shapes)

    # With every parameter local, this alone gives `vmap` an axis.
    axis = job.like.new_empty(len(positions))
    inputs, vmap = (updates, rows.select(job.client_args, positions), axis), job.options.vmap
    return vectorise(one, *inputs, key=id(transform), vmap=len(positions) > 1 and vmap)


def _checked(out: Any, shapes: dict[str, Any]) -> tuple[dict[str, Tensor], Any]:
    if not (isinstance(out, tuple) and len(out) == 2 and isinstance(out[0], Mapping)):
        raise TypeError(
            "transform must return a pair (update, kept), whose update is a dict like the one that "
            "it got. With nothing to keep, return (update, None)."
        )
    update, kept = out
    for name in (name for name in update if name not in shapes):
        hint = did_you_mean(name, list(shapes))
        raise ValueError(f"transform returned {name!r}, which is not in the update. {hint}")
    for name, shape in shapes.items():
        if name not in update:
            raise ValueError(f"transform returned no {name!r}. To send nothing, return zeros.")
        if not isinstance(own := update[name], Tensor) or own.shape != shape:
            found = f"shape {tuple(own.shape)}" if isinstance(own, Tensor) else repr(own)
            raise ValueError(f"transform returned {name!r} with {found}, not shape {tuple(shape)}.")
    return {name: update[name] for name in shapes}, kept
