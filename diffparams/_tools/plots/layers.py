"""Join the norms of parameters into those of layers."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

_COMFORTABLE_ROWS = range(8, 49)
"""Without a depth, layers are grouped if that brings their number into this range."""


def layer_norms(parameter_norms: Mapping[str, Tensor], depth: int | None) -> dict[str, Tensor]:
    """Return the norms of the groups of parameters whose names agree in `depth` dotted parts."""
    if depth is None:
        groups = _default_groups(list(parameter_norms))
    else:
        groups = [_first_parts(name, depth) for name in parameter_norms]

    layers: dict[str, Tensor] = {}
    for layer, norms in zip(groups, parameter_norms.values(), strict=True):
        if layer in layers:
            norms = norms.hypot(layers[layer])
        layers[layer] = norms
    return layers


def _first_parts(name: str, depth: int) -> str:
    return ".".join(name.split(".")[:depth])


def _default_groups(names: list[str]) -> list[str]:
    """Return each parameter's module; or, if those are too many, the module that holds that."""
    layers = [name.rpartition(".")[0] or name for name in names]
    deepest = max(layer.count(".") for layer in layers) + 1
    for depth in range(deepest, 0, -1):
        groups = [_first_parts(layer, depth) for layer in layers]
        if len(set(groups)) < _COMFORTABLE_ROWS.start:
            break
        layers = groups
        if len(set(groups)) in _COMFORTABLE_ROWS:
            break
    return layers
