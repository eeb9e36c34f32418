"""Turn the fields of a rank's result into trees whose sum over the ranks is the whole result.

To gather rows or to chain lists, each rank puts its part among zeros in the places of the others'
parts. So one all-reduce serves all fields. A rank without clients builds its empty result here.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from diffparams._map.distributed.collectives import Ranks
from diffparams._map.distributed.fields import Placement
from diffparams._map.distributed.outlines import Outline
from diffparams._model import trees
from diffparams._model.model import Model
from diffparams._utils.pytrees import PyTree

Outlines = Mapping[str, Outline]
"""The outline of each annotated field of one rank's result. A rank without clients has none."""
Placements = Mapping[str, Placement]


def count_rows(outlines: Outlines, placed: Placements) -> int:
    """Return the length of the gathered tensors, which is 0 if there are none."""
    for name, outline in outlines.items():
        if placed[name] is Placement.GATHERED and outline.shapes:
            return outline.shapes[0][0]
    return 0


def common_layout(outlines: Outlines, placed: Placements) -> dict[str, Outline | None]:
    """Return what another rank must know of a result, apart from its number of rows."""
    layout: dict[str, Outline | None] = {}
    for name, outline in outlines.items():
        if placed[name] is Placement.LOCAL:
            layout[name] = None
        elif placed[name] is Placement.GATHERED:
            layout[name] = outline.with_rows(0)
        else:
            layout[name] = outline
    return layout


def check_compatible(all_outlines: Sequence[Outlines], placed: Placements, ranks: Ranks) -> None:
    """Raise unless the gathered and the summed fields have one layout on all ranks with clients."""
    layouts = {}
    for rank, outlines in zip(ranks.names, all_outlines, strict=True):
        if outlines:
            layouts[rank] = common_layout(outlines, placed)
    first_rank, expected = next(iter(layouts.items()))
    for rank, layout in layouts.items():
        for name, outline in layout.items():
            if placed[name] is not Placement.CHAINED and outline != expected[name]:
                raise ValueError(
                    f"The ranks disagree in {ranks.verb}: the result's {name} have other "
                    f"containers, shapes or dtypes on rank {rank} than on rank {first_rank}. "
                    "Give the results of all clients one structure."
                )


def empty_fields(
    template: Outlines, placed: Placements, device: torch.device, model: Model | None
) -> dict[str, PyTree]:
    """Return the annotated fields for a rank without clients, from another rank's outlines."""
    fields: dict[str, PyTree] = {}
    for name, outline in template.items():
        if placed[name] is Placement.CHAINED:
            fields[name] = []
        elif placed[name] is Placement.SUMMED:
            fields[name] = outline.zeros(device, model)
        else:
            fields[name] = outline.with_rows(0).zeros(device, model)
    return fields


def from_fields(
    fields: Mapping[str, PyTree],
    placed: Placements,
    *,
    rank: int,
    rows: Sequence[int],
    outlines: Sequence[Outlines],
    device: torch.device,
) -> dict[str, PyTree]:
    """Return this rank's summand for each of the `fields` that all ranks get.

    Args:
        rank: This rank's place in the group.
        rows: The length of each rank's gathered tensors.
        outlines: Each rank's outlines.
    """
    pad = functools.partial(_pad_rows, before=sum(rows[:rank]), after=sum(rows[rank + 1 :]))
    summands = {}
    for name, placement in placed.items():
        if placement is Placement.SUMMED:
            summands[name] = fields[name]
        elif placement is Placement.GATHERED:
            summands[name] = trees.map_tensors(pad, fields[name])
        elif placement is Placement.CHAINED:
            before = _zero_items(outlines[:rank], name, device)
            after = _zero_items(outlines[rank + 1 :], name, device)
            summands[name] = [*before, *fields[name], *after]
    return summands


def _pad_rows(tensor: Tensor, *, before: int, after: int) -> Tensor:
    zero = tensor.new_zeros(())
    row_shape = tensor.shape[1:]
    return torch.cat([zero.expand(before, *row_shape), tensor, zero.expand(after, *row_shape)])


def _zero_items(all_outlines: Sequence[Outlines], name: str, device: torch.device) -> list[PyTree]:
    """Return zeros like the items that some other ranks have in the list `name`."""
    items = []
    for outlines in all_outlines:
        if outlines:
            items += outlines[name].zeros(device, None)
    return items
