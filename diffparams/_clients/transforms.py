"""`transform=`: the user's function of each client's update."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from diffparams._map import Job
from diffparams._model import binding, trees
from diffparams._model.batches import rows
from diffparams._model.model import did_you_mean
from diffparams._model.vectorise import vmap_or_loop
from diffparams._utils.pytrees import PyTree

Transform = Callable[..., tuple[Mapping[str, Tensor], PyTree]]


def apply(
    transform: Transform, updates: dict[str, Tensor], job: Job, positions: rows.Positions
) -> tuple[dict[str, Tensor], PyTree]:
    """Return the transformed `updates` of the clients at these `positions`, and what they keep."""

    def transform_one(
        update: dict[str, Tensor], client_args: tuple[PyTree, ...], _: Tensor
    ) -> tuple[dict[str, Tensor], PyTree]:
        shapes = {name: tensor.shape for name, tensor in update.items()}
        with binding.rewritten_under_transforms():
            output = trees.isolated(transform)(update, *client_args)
        return _check_output(output, shapes)

    client_args = rows.select(job.client_args, positions)
    # If every parameter is local, only this tensor gives `vmap` an axis.
    axis = torch.empty(len(positions), device=job.device)
    vmap = job.options.vmap if len(positions) > 1 else False
    return vmap_or_loop(transform_one, updates, client_args, axis, key=id(transform), vmap=vmap)


def _check_output(
    output: object, shapes: dict[str, torch.Size]
) -> tuple[dict[str, Tensor], PyTree]:
    if not (isinstance(output, tuple) and len(output) == 2 and isinstance(output[0], Mapping)):
        raise TypeError(
            "transform must return a pair (update, kept), whose update is a dict like the one that "
            "it got. With nothing to keep, return (update, None)."
        )
    update, kept = output
    for name in update:
        if name not in shapes:
            hint = did_you_mean(name, list(shapes))
            raise ValueError(f"transform returned {name!r}, which is not in the update. {hint}")
    for name, shape in shapes.items():
        if name not in update:
            raise ValueError(f"transform returned no {name!r}. To send nothing, return zeros.")
        _check_shape(name, update[name], shape)
    return {name: update[name] for name in shapes}, kept


def _check_shape(name: str, value: object, shape: torch.Size) -> None:
    if not isinstance(value, Tensor):
        actual = repr(value)
    elif value.shape != shape:
        actual = f"shape {tuple(value.shape)}"
    else:
        return
    raise ValueError(f"transform returned {name!r} with {actual}, not shape {tuple(shape)}.")
