"""Run a verb that takes gradients although its caller is in `torch.inference_mode()`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from diffparams._map.clients import Clients
from diffparams._model import trees

T = TypeVar("T")


def outside(verb: Callable[..., T], arguments: dict[str, Any]) -> T:
    """`verb(**arguments)` as under `torch.no_grad()`."""
    with torch.inference_mode(False), torch.no_grad():
        given = {k: v if k == "out" else _usable(v, k == "model") for k, v in arguments.items()}
        return verb(**given)


def _usable(tree: Any, as_models: bool = False) -> Any:
    """With copies of the tensors that were made in inference mode, which no graph may hold."""
    if isinstance(tree, Clients):
        return tree.mapped(_usable)
    tensors, tree_spec = trees.split(tree, as_models=as_models)
    if not any(tensor.is_inference() for tensor in tensors):
        return tree
    return tree_spec.fill([t.clone() if t.is_inference() else t for t in tensors])
