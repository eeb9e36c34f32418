"""`transform=`: the user's function of each client's update."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from diffparams._map import Job
from diffparams._model import binding, trees, vectorise
from diffparams._model.batches import rows
from diffparams._model.inspection.effects import SideEffects
from diffparams._model.model import did_you_mean
from diffparams._utils import call_context, objects
from diffparams._utils.fallbacks import FallbackReason, Unsupported
from diffparams._utils.pytrees import PyTree

Transform = Callable[..., tuple[Mapping[str, Tensor], PyTree]]

_WATCHED = "watched transform"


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

    # If every parameter is local, only this tensor gives `vmap` an axis.
    axis = torch.empty(len(positions), device=job.device)
    inputs = (updates, rows.select(job.client_args, positions), axis)
    key = id(transform)
    vmap = job.options.vmap
    if len(positions) == 1:
        vmap = False
    # Watching one chunk is enough, and a function that is traced has been watched as a whole.
    context = call_context.current()
    is_watched = (_WATCHED, key) in context.memo or context.tracing
    if vmap is False or is_watched or vectorise.vmap_has_failed(key):
        return vectorise.vmap_or_loop(transform_one, *inputs, key=key, vmap=vmap)

    # The entry keeps the function alive, so that no other one gets its id.
    context.memo[_WATCHED, key] = transform
    try:
        with _refusing_python_state(transform, job.device):
            return vectorise.vmapped(lambda client: transform_one(*client), inputs)
    except Unsupported as error:
        reason = vectorise.record_vmap_failure(error, key)
    result = vectorise.vmap_or_loop(transform_one, *inputs, key=key, vmap=False)
    vectorise.report_fallback(reason, required=vmap is True)
    return result


@contextlib.contextmanager
def _refusing_python_state(transform: Transform, device: torch.device) -> Iterator[None]:
    """Undo the block and raise `Unsupported`, if one run of `transform` cannot serve all clients.

    `vmap` runs the Python code once. So all clients would get the same noise from NumPy, and the
    differences of their updates would cancel it.
    """
    effects = SideEffects([transform], [device])
    try:
        with effects.watching():
            yield
        obstacle = _find_obstacle(effects)
        if obstacle is not None:
            raise Unsupported(FallbackReason(obstacle, transform))
    except Unsupported:
        if effects.advances_an_iterator():
            raise RuntimeError(
                "transform takes items from an iterator, which vmap would do once for several "
                "clients. Pass the items in client_args, or pass vmap=False."
            ) from None
        effects.undo()
        raise


def _find_obstacle(effects: SideEffects) -> str | None:
    randomness = effects.randomness()
    if randomness.draws_elsewhere:
        return "it draws from a generator that is not torch's default one."
    if randomness.seeds:
        return "it sets the state of torch's generator."
    has_counted = any(objects.is_atom(value) for value in effects.replaced_values())
    if has_counted or effects.advances_an_iterator():
        return "it advances a counter or other state each time it runs."
    return None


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
