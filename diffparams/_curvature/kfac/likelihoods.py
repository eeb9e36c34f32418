"""Draw targets from the model's own predictions, for the sampled Fisher."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from diffparams._utils import pytrees
from diffparams._utils.numerics import widen
from diffparams._utils.pytrees import PyTree

Likelihood = str | Callable[[PyTree], Tensor]


def count_loss_terms(output: PyTree, inputs: PyTree) -> int:
    """Return how many terms a mean loss on a module's `output` has.

    There is one for each vector along the last axis of the predictions. If the module returns only
    a loss, there is one for each row of its first input.
    """
    predictions = _first_non_scalar(output)
    if predictions is None:
        first_input = _first_non_scalar(inputs)
        return 1 if first_input is None else len(first_input)
    if predictions.ndim == 1:
        return len(predictions)
    return predictions.shape[:-1].numel()


def sampled_loss(likelihood: Likelihood, output: PyTree, seed: int) -> Tensor:
    """Return a scalar with the gradient of the summed loss on targets drawn from `output`."""
    if callable(likelihood):
        return likelihood(output)
    predictions = _first_non_scalar(output)
    if predictions is None or not predictions.requires_grad:
        raise TypeError(
            f"likelihood={likelihood!r} needs a module that returns its predictions first. "
            "Pass a function from the output to a sampled loss, or fisher='empirical'."
        )
    if predictions.ndim == 1 and likelihood != "categorical":
        # The vector has one number for each example, and is not one example's logits.
        predictions = predictions[:, None]
    if likelihood == "categorical" and predictions.shape[-1] == 1:
        raise ValueError(
            "likelihood='categorical' needs logits along the last axis, which has one entry. "
            "Pass likelihood='gaussian' or 'bernoulli'."
        )

    generator = torch.Generator(predictions.device).manual_seed(seed)
    grads = NAMED[likelihood](widen(predictions.detach()), generator)
    return (predictions * grads).sum()


def _first_non_scalar(tree: PyTree) -> Tensor | None:
    """Return the first tensor of `tree` that has an axis, which a loss has not."""
    leaves, _ = pytrees.flatten(tree)
    return next((leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim > 0), None)


# Each function below gives a random gradient by the outputs, whose covariance is the Hessian of one
# term of the loss. The last two scale as torch's losses do, which also average over the last axis.


def _categorical(logits: Tensor, generator: torch.Generator) -> Tensor:
    probs = logits.softmax(-1)
    # The exponential race, unlike `multinomial`, does not raise on NaN: the step reports that.
    times = torch.empty_like(probs).exponential_(generator=generator)
    labels = (probs / times).argmax(-1, keepdim=True)
    return probs - torch.zeros_like(probs).scatter_(-1, labels, 1)


def _bernoulli(logits: Tensor, generator: torch.Generator) -> Tensor:
    probs = logits.sigmoid()
    labels = torch.empty_like(probs).uniform_(generator=generator) < probs
    return (probs - labels.to(probs.dtype)) / math.sqrt(logits.shape[-1])


def _gaussian(means: Tensor, generator: torch.Generator) -> Tensor:
    noise = torch.empty_like(means).normal_(generator=generator)
    return noise * math.sqrt(2 / means.shape[-1])


NAMED = {"categorical": _categorical, "bernoulli": _bernoulli, "gaussian": _gaussian}
