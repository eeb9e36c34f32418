"""Register `Model` as a pytree for `torch.func` and optree."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from torch import Tensor

from diffparams._model.model import Model, spec_and_tensors, stacked_flags, unformed
from diffparams._model.module_spec import ModuleSpec
from diffparams._torch import functorch
from diffparams._utils import pytrees


@dataclasses.dataclass(frozen=True)
class _PytreeContext:
    """What a Model has besides its pytree leaves."""

    module_spec: ModuleSpec
    attributes: Sequence[Tensor] = dataclasses.field(compare=False, repr=False)


def _flatten(model: Model) -> tuple[list[Tensor], _PytreeContext]:
    if functorch.transforms_active() and not _has_wrapped_tensor(model):
        # A transform flattens its arguments once it has begun, and takes none that it has made.
        with functorch.untransformed():
            return _flatten(model)
    spec, tensors = spec_and_tensors(model)
    leaves = list(tensors[: spec.buffers.stop])
    # `tree_map` may have put anything in the tensors' places.
    if all(isinstance(leaf, Tensor) for leaf in leaves) and model.batch_shape:
        leaves = _leaves_of_stack(model)
    return leaves, _PytreeContext(module_spec=spec, attributes=tensors[spec.attributes])


def _has_wrapped_tensor(model: Model) -> bool:
    bases, changes = unformed(model)
    factors, _ = pytrees.flatten(dict(changes))
    tensors = [leaf for leaf in (*bases, *factors) if isinstance(leaf, Tensor)]
    return any(map(functorch.is_wrapped, tensors))


def _leaves_of_stack(model: Model) -> list[Tensor]:
    """Expand the shared tensors, since `vmap` and `tree_map` expect the axis on every leaf."""
    spec, tensors = spec_and_tensors(model)
    clients = model.batch_shape
    leaves = []
    for index, is_stacked in enumerate(stacked_flags(spec, tensors)):
        tensor = tensors[index]
        if index < spec.buffers.stop:
            if not is_stacked:
                tensor = tensor.expand(*clients, *tensor.shape)
            leaves.append(tensor)
        elif is_stacked:
            raise ValueError(
                f"The stacked models differ in the plain tensor attribute {spec.names[index]!r}, "
                "which is not a pytree leaf. Make it one with register_buffer()."
            )
    return leaves


def _unflatten(context: _PytreeContext, leaves: Sequence[Tensor]) -> Model:
    return Model(context.module_spec, [*leaves, *context.attributes])


def _leaf_names(context: _PytreeContext) -> list[str]:
    spec = context.module_spec
    return spec.names[: spec.buffers.stop]


pytrees.register(Model, _flatten, _unflatten, _leaf_names, by_attribute=False)
