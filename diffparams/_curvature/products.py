"""Products with the Hessian or the Fisher matrix of all clients, in the memory of one chunk.

The vectors have a tensor of shape `[queries, *shape]` for each parameter. Both products are
weighted sums over the clients, which the caller divides by the sum of the weights.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from diffparams import _map
from diffparams._curvature.folding import folding_products
from diffparams._curvature.passes import PassResult, WeightedJob, run_pass
from diffparams._model import cotangents
from diffparams._model.gradient_terms import GradientTerms
from diffparams._model.model import params_of, with_tensors
from diffparams._ops import terms

_HESSIAN_GRAPHS = 2
"""A chunk holds the graph of its forward pass and that of its backward pass."""


def fisher(weighted: WeightedJob, vectors: list[Tensor]) -> tuple[list[Tensor], PassResult]:
    """Return the sum of `g (g . v)` over the clients' gradients `g`, and the pass's losses."""
    totals = [torch.zeros_like(vector) for vector in vectors]
    templates = weighted.job.templates

    def add_chunk(chunk: GradientTerms, weights: Tensor) -> None:
        # `compact` gives one term for a parameter, or none if it has no gradient.
        grads = {}
        for slot, addends in enumerate(chunk.terms):
            for term in terms.compact(addends, templates[slot], len(weights)):
                grads[slot] = terms.widen(term)
        dots = sum(terms.dots(term, vectors[slot]) for slot, term in grads.items())
        coefficients = weights[:, None] * dots
        for slot, term in grads.items():
            totals[slot].add_(terms.weighted_sums(term, coefficients))

    with torch.no_grad():
        return totals, run_pass(weighted, add_chunk)


def hessian(
    weighted: WeightedJob, vectors: list[Tensor], queries_at_once: int
) -> tuple[list[Tensor], PassResult]:
    """Return the products with the Hessian of the sum of the losses, and the pass's losses."""
    totals = [torch.zeros_like(vector) for vector in vectors]
    params = [param.detach().requires_grad_() for param in params_of(weighted.job.model)]
    model = with_tensors(weighted.job.model, params=params)
    job = weighted.job._replace(model=model, graphs_per_chunk=_HESSIAN_GRAPHS)

    def add_chunk(chunk: GradientTerms, weights: Tensor) -> None:
        grads = []
        directions = []
        for addends, vector in zip(chunk.terms, vectors, strict=True):
            for term in addends:
                grad = terms.weighted_sum(term, weights)
                if grad.requires_grad:
                    grads.append(grad)
                    directions.append(vector)
        if not grads:
            return

        def pull_back(seeds: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
            return torch.autograd.grad(grads, params, seeds, retain_graph=True, allow_unused=True)

        for start in range(0, len(vectors[0]), queries_at_once):
            queries = slice(start, start + queries_at_once)
            pairs = zip(grads, directions, strict=True)
            seeds = [direction[queries].to(grad.dtype) for grad, direction in pairs]
            with folding_products(seeds):
                products = cotangents.mapped(pull_back, seeds)
            for total, product in zip(totals, products, strict=True):
                if product is not None:
                    total[queries] += product

    with torch.enable_grad():
        return totals, run_pass(weighted._replace(job=job), add_chunk)


def hessian_queries_at_once(job: _map.Job) -> int:
    """Return how many queries may go through the graph of one of `hessian`'s chunks together."""
    with torch.enable_grad():
        return _map.queries_at_once(job._replace(graphs_per_chunk=_HESSIAN_GRAPHS))
