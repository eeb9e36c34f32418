"""Draw targets from the model's own predictions, for the sampled Fisher."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from diffparams._utils import pytrees

Likelihood = str | Callable[[Any], Tensor]


def predictions(output: Any) -> Tensor | None:
    """The first tensor of a module's output that is not a scalar, such as a loss."""
    leaves = [output] if isinstance(output, Tensor) else pytrees.flatten(output)[0]
    return next((leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim), None)


def count_terms(output: Any, inputs: Any) -> int:
    """How many terms a mean loss on `output` has: one per vector along its last axis."""
    if (tensor := predictions(output)) is not None:
        return tensor.shape[: max(1, tensor.ndim - 1)].numel()
    tensor = predictions(inputs)
    return 1 if tensor is None else len(tensor)


# Each gives a random gradient by the outputs, whose covariance is the Hessian of one term of the
# loss. The last two scale as torch's losses do, which also average over the last axis.


def _categorical(logits: Tensor, generator: torch.Generator) -> Tensor:
    chances = logits.softmax(-1)
    # The exponential race, unlike `multinomial`, does not raise on NaN: the step reports that.
    labels = (chances / torch.empty_like(chances).exponential_(generator=generator)).argmax(
        -1, True
    )
    return chances - torch.zeros_like(chances).scatter_(-1, labels, 1)


def _bernoulli(logits: Tensor, generator: torch.Generator) -> Tensor:
    chances = logits.sigmoid()
    labels = torch.empty_like(chances).uniform_(generator=generator) < chances
    return (chances - labels.to(chances.dtype)) / math.sqrt(logits.shape[-1])


def _gaussian(means: Tensor, generator: torch.Generator) -> Tensor:
    return torch.empty_like(means).normal_(generator=generator) * math.sqrt(2 / means.shape[-1])


NAMED = {"categorical": _categorical, "bernoulli": _bernoulli, "gaussian": _gaussian}


def sampled_loss(likelihood: Likelihood, output: Any, seed: int) -> Tensor:
    """A scalar with the gradient of the summed loss on targets drawn from `output`."""
    if callable(likelihood):
        return likelihood(output)
    tensor = predictions(output)
    if tensor is None or not tensor.requires_grad:
        raise TypeError(
            f"likelihood={likelihood!r} needs a module that returns its predictions first. "
            "Pass a function from the output to a sampled loss, or fisher='empirical'."
        )
    if tensor.ndim == 1:
        tensor = tensor[None] if likelihood == "categorical" else tensor[:, None]
    if likelihood == "categorical" and tensor.shape[-1] == 1:
        raise ValueError(
            "likelihood='categorical' needs logits along the last axis, which has one entry. "
            "Pass likelihood='gaussian' or 'bernoulli'."
        )
    generator = torch.Generator(tensor.device).manual_seed(seed)
    wide = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
    return (tensor * NAMED[likelihood](wide, generator)).sum()
