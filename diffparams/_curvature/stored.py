"""The part of `KFAC.state_dict()` that is not `torch.optim`'s: tensors and plain values alone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from diffparams._curvature.blocks import Block, Layout

VERSION = 1


def dump(blocks: Mapping[Layout, Block], fisher: str, seed: int) -> dict[str, Any]:
    entries = [layout._asdict() | block._asdict() for layout, block in blocks.items()]
    return {"version": VERSION, "fisher": fisher, "seed": seed, "blocks": entries}


def load(
    state: Mapping[str, Any], parameters: Mapping[str, Tensor], fisher: str, largest: int
) -> dict[Layout, Block]:
    """The blocks of `state`, on their weights' devices, if they suit this optimiser."""
    if (version := state.get("version")) != VERSION:
        found = "no version" if version is None else f"the version {version!r}"
        raise ValueError(
            f"The state has {found}, but this KFAC reads version {VERSION}. "
            "Load what KFAC.state_dict() gave, with the same or a newer diffparams."
        )
    if state["fisher"] != fisher:
        raise ValueError(f"The state is of fisher={state['fisher']!r}, not of fisher={fisher!r}.")
    blocks = {}
    for entry in state["blocks"]:
        layout = Layout(*(entry[field] for field in Layout._fields))
        block = Block(*(entry[field] for field in Block._fields))
        for name in (layout.weight, layout.bias):
            if name is not None and name not in parameters:
                raise ValueError(
                    f"The state has factors for {name!r}, which this KFAC does not train."
                )
        weight = parameters[layout.weight]
        _check_shapes(layout, block, weight, largest)
        a, g, *inverses = (t.to(weight.device) for t in (*block.factors, *block.inverses))
        blocks[layout] = block._replace(factors=(a, g), inverses=(inverses[0], inverses[1]))
    return blocks


def _check_shapes(layout: Layout, block: Block, weight: Tensor, largest: int) -> None:
    needed = layout.shapes(weight.shape, largest)
    found = [tuple(tensor.shape) for tensor in (*block.factors, *block.inverses)]
    if found != 2 * needed or layout.stop > len(weight):
        raise ValueError(
            f"The state's factors for {layout.weight!r} have the shapes {found[:2]}, which do not "
            f"suit a weight of shape {tuple(weight.shape)} with max_factor_size={largest}."
        )
