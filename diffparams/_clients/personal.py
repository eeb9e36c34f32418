"""`local=`: the tensors of a model that each client has of its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from diffparams._map.clients import Clients, client_count
from diffparams._model import trees
from diffparams._model.batches import checks
from diffparams._model.model import Model, did_you_mean, named_tensors, parts


def with_local(model: Model, local: Mapping[str, Tensor] | None, batches: Any) -> Model:
    """`model`, with a client axis on the tensors that `local` names, and on no others."""
    if local is None or not named_tensors(local, "local"):
        return model
    if model.batch_shape:
        raise ValueError(
            "model is a stack, so each client has all of its tensors already. Leave local out, or "
            "pass the one model of the server."
        )
    module_spec, tensors = parts(model)
    tensors = list(tensors)
    for name, given in local.items():
        if name not in module_spec.slots:
            tied = module_spec.aliases.get(name)
            hint = f"It is tied to {tied!r}: use that name." if tied else None
            raise ValueError(
                f"local has {name!r}, which is no parameter or buffer of {module_spec.class_name}. "
                f"{hint or did_you_mean(name, list(module_spec.slots))}"
            )
        old = tensors[slot := module_spec.slots[name]]
        if not given.ndim or (given.shape[1:], given.dtype) != (old.shape, old.dtype):
            raise ValueError(
                f"local[{name!r}] is {given.dtype} with shape {tuple(given.shape)}, but it must be "
                f"{old.dtype} with shape ({', '.join(map(str, ['clients', *old.shape]))})."
            )
        tensors[slot] = given
    count = _count(model, batches)
    expected = None if count is None else (count, "batches")
    try:
        checks.axis_length(*trees.split(dict(local)), "local", "clients", expected=expected)
    except ValueError as error:
        raise ValueError(f"{error} To pick these clients' rows, pass take(local, ids).") from None
    checks.check_devices(model=model, local=dict(local))
    return Model(module_spec, tensors)


def _count(model: Model, batches: Any) -> int | None:
    if isinstance(batches, Clients) or trees.split(batches)[0]:
        return client_count(model, batches, "batches", "clients")
    return None
