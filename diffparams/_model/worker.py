"""What is left of the looped path's copy, until its last users are gone."""

from __future__ import annotations

import types
from typing import Any

from diffparams._model import binding
from diffparams._model.model import Model, params_of, parts


class Worker:
    def holding(self, model: Model) -> Any:
        spec, tensors = parts(model)
        leaves = [param.detach().requires_grad_() for param in params_of(model)]
        binding.as_parameters(spec, leaves)
        net = binding.private_copy(spec, [*leaves, *tensors[spec.params.stop :]])
        return types.SimpleNamespace(tensors=leaves, modules=[net])
