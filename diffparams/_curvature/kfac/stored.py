"""The part of `KFAC.state_dict()` that is not `torch.optim`'s. It has no class of ours in it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._curvature.kfac.blocks import BlockState
from diffparams._curvature.layout import BlockLayout, KroneckerFactors
from diffparams._utils.pytrees import PyTree

VERSION = 1


class OptimizerState(NamedTuple):
    """What the optimiser keeps between steps, beside the momentum."""

    blocks: dict[BlockLayout, BlockState]
    gain: Tensor
    seed: int


def dump(state: OptimizerState, fisher: str) -> dict[str, PyTree]:
    """Return the entries of a state dict."""
    entries = []
    for layout, block in state.blocks.items():
        plain = {"factors": tuple(block.factors), "inverses": tuple(block.inverses)}
        entries.append(layout._asdict() | block._asdict() | plain)
    return {
        "version": VERSION,
        "fisher": fisher,
        "seed": state.seed,
        "gain": state.gain,
        "blocks": entries,
    }


def load(
    state_dict: Mapping[str, PyTree], parameters: Mapping[str, Tensor], fisher: str, max_size: int
) -> OptimizerState:
    """Read `state_dict` onto the devices of the weights, or raise if it is of another optimiser."""
    version = state_dict.get("version")
    if version != VERSION:
        described = "no version" if version is None else f"the version {version!r}"
        raise ValueError(
            f"The state has {described}, but this KFAC reads version {VERSION}. "
            "Load what KFAC.state_dict() gave, with the same or a newer diffparams."
        )
    if state_dict["fisher"] != fisher:
        raise ValueError(
            f"The state is of fisher={state_dict['fisher']!r}, not of fisher={fisher!r}."
        )

    blocks = {}
    for entry in state_dict["blocks"]:
        layout = BlockLayout(**{field: entry[field] for field in BlockLayout._fields})
        _check_names(layout, parameters)
        weight = parameters[layout.weight]
        blocks[layout] = _load_block(entry, weight.device)
        _check_shapes(layout, blocks[layout], weight, max_size)
    gain = state_dict.get("gain", initial_gain())
    return OptimizerState(blocks=blocks, gain=gain, seed=state_dict["seed"])


def initial_gain() -> Tensor:
    """Return the gain of an optimiser that has not adapted its steps."""
    return torch.ones((), device="cpu")


def _load_block(entry: Mapping[str, PyTree], device: torch.device) -> BlockState:
    factors = KroneckerFactors(*(factor.to(device) for factor in entry["factors"]))
    inverses = KroneckerFactors(*(inverse.to(device) for inverse in entry["inverses"]))
    # A state may lack what the adaptation needs, which then starts at this step.
    grad_scale = entry.get("grad_scale", factors.grads.new_ones(()))
    momentum_square = entry.get("momentum_square", factors.grads.new_zeros(()))
    return BlockState(
        factors=factors,
        inverses=inverses,
        damping=entry["damping"],
        age=entry["age"],
        grad_scale=grad_scale.to(device),
        momentum_square=momentum_square.to(device),
    )


def _check_names(layout: BlockLayout, parameters: Mapping[str, Tensor]) -> None:
    for name in (layout.weight, layout.bias):
        if name is not None and name not in parameters:
            raise ValueError(f"The state has factors for {name!r}, which this KFAC does not train.")


def _check_shapes(layout: BlockLayout, block: BlockState, weight: Tensor, max_size: int) -> None:
    expected = layout.factor_shapes(weight.shape, max_size)
    factor_shapes = [tuple(factor.shape) for factor in block.factors]
    inverse_shapes = [tuple(inverse.shape) for inverse in block.inverses]
    if factor_shapes != expected or inverse_shapes != expected or layout.stop > len(weight):
        raise ValueError(
            f"The state's factors for {layout.weight!r} have the shapes {factor_shapes}, which do "
            f"not suit a weight of shape {tuple(weight.shape)} with max_factor_size={max_size}."
        )
