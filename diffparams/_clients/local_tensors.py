"""`local=`: the tensors of a model that stay with the clients, and are not averaged."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from diffparams._map.clients import Clients, client_count
from diffparams._map.shared_inputs import expand_shared
from diffparams._model import trees
from diffparams._model.batches import checks
from diffparams._model.model import Model, did_you_mean, named_tensors, spec_and_tensors
from diffparams._model.module_spec import ModuleSpec
from diffparams._utils.pytrees import PyTree


def with_local(model: Model, local: Mapping[str, Tensor] | None, batches: PyTree) -> Model:
    """Return `model` with the stacked tensors of `local` in place of those with their names.

    Args:
        batches: The clients' data, which says how long the stacks must be.
    """
    if local is None or (isinstance(local, Mapping) and not local):
        return model
    stacks, batches = expand_shared((local, batches))
    local = named_tensors(stacks, "local")
    if model.batch_shape:
        raise ValueError(
            "model is a stack, so each client has all of its tensors already. Leave local out, or "
            "pass the one model of the server."
        )

    module_spec, shared = spec_and_tensors(model)
    tensors = list(shared)
    for name, stack in local.items():
        slot = _find_slot(module_spec, name)
        _check_stack(name, stack, shared[slot])
        tensors[slot] = stack
    _check_length(dict(local), model, batches)
    checks.check_devices(model=model, local=dict(local))
    return Model(module_spec, tensors)


def _find_slot(module_spec: ModuleSpec, name: str) -> int:
    if name in module_spec.slots:
        return module_spec.slots[name]
    if name in module_spec.aliases:
        hint = f"It is tied to {module_spec.aliases[name]!r}: use that name."
    else:
        hint = did_you_mean(name, list(module_spec.slots))
    raise ValueError(
        f"local has {name!r}, which is no parameter or buffer of {module_spec.class_name}. {hint}"
    )


def _check_stack(name: str, stack: Tensor, template: Tensor) -> None:
    if stack.ndim > 0 and stack.shape[1:] == template.shape and stack.dtype == template.dtype:
        return
    sizes = ", ".join(["clients", *map(str, template.shape)])
    raise ValueError(
        f"local[{name!r}] is {stack.dtype} with shape {tuple(stack.shape)}, but it must be "
        f"{template.dtype} with shape ({sizes})."
    )


def _check_length(local: dict[str, Tensor], model: Model, batches: PyTree) -> None:
    expected = None
    batch_tensors, _ = trees.split(batches)
    if batch_tensors or isinstance(batches, Clients):
        count = client_count(model, batches, "batches", "clients")
        if count is not None:
            expected = (count, "batches")

    tensors, tree_spec = trees.split(local)
    try:
        checks.axis_length(tensors, tree_spec, "local", "clients", expected=expected)
    except ValueError as error:
        raise ValueError(f"{error} To pick these clients' rows, pass take(local, ids).") from None
