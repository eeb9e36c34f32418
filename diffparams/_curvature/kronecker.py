"""The passes over the clients that make K-FAC's and EK-FAC's approximations of their Fisher."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._clients import finiteness
from diffparams._curvature.eigen import Eigenbasis, KroneckerMatrix, Spectrum, stacked_matrices
from diffparams._curvature.layout import BlockLayout, BlockPartition, KroneckerFactors
from diffparams._curvature.moments import Moments
from diffparams._curvature.passes import WeightedJob, run_pass
from diffparams._curvature.probe import BlockUse, UseProbe
from diffparams._curvature.rotation import rotated_squares
from diffparams._map import ClientInputs
from diffparams._model.gradient import Objective, differentiate
from diffparams._model.gradient_terms import GradientTerms
from diffparams._ops import terms
from diffparams._ops.uses import Convolution
from diffparams._utils.numerics import widen
from diffparams._utils.pytrees import PyTree

MaskFunction = Callable[[PyTree], Tensor]


def approximate(
    weighted: WeightedJob, mask: MaskFunction | None, max_size: int, *, fit_eigenvalues: bool
) -> KroneckerMatrix:
    """Return K-FAC's approximation, or with `fit_eigenvalues` EK-FAC's. Grad mode must be off."""
    sums = _Sums(_named_templates(weighted), max_size)
    job = weighted.job._replace(factoring_obstacle="K-FAC's probe watches the uses itself")
    fn = functools.partial(_client_uses, mask=mask)
    total_weight = run_pass(weighted._replace(job=job), sums.add_chunk, fn).weights.sum()
    finiteness.check_finite(torch.cat(sums.is_finite), None, "gradient")
    if mask is not None and not sums.has_masked:
        raise ValueError(
            "No linear map or lookup has one row for each entry of mask(batch), so the mask would "
            "have no effect. Return one flag per token, such as batch['attention_mask']."
        )

    blocks = {}
    for layout, moments in sums.moments.items():
        factors = KroneckerFactors(
            inputs=moments.sums.inputs / moments.row_count,
            grads=moments.sums.grads / total_weight,
        )
        blocks[layout] = Spectrum.of(factors)
    if fit_eigenvalues:
        blocks = _with_fitted_eigenvalues(weighted, blocks)
    diagonal = {name: squares / total_weight for name, squares in sums.squares.items()}
    return KroneckerMatrix(blocks, diagonal)


def _named_templates(weighted: WeightedJob) -> dict[str, Tensor]:
    return dict(zip(weighted.job.model.params, weighted.job.templates, strict=True))


class _ClientUses(NamedTuple):
    loss: Tensor
    grads: list[Tensor | None]
    uses: list[BlockUse]


def _client_uses(
    client: ClientInputs, objective: Objective, *, mask: MaskFunction | None
) -> _ClientUses:
    token_mask = None
    if mask is not None:
        flags = mask(client.batch)
        if not isinstance(flags, Tensor):
            raise TypeError(f"mask(batch) must return a tensor, not {type(flags).__name__}.")
        token_mask = flags != 0

    probe = UseProbe(objective.loss, list(client.model.params), token_mask)
    result = differentiate(
        probe.loss,
        client.model,
        client.batch,
        objective.args + client.client_args,
        has_aux=objective.has_aux,
        probes=[probe],
    )
    return _ClientUses(loss=result.loss, grads=result.grads, uses=result.probed[0])


class _Sums:
    """Adds up each block's moments, and the squared gradients of the entries outside the blocks.

    Attributes:
        is_finite: For each chunk, which clients' gradients are finite.
        has_masked: Whether the mask has applied to any use.
    """

    def __init__(self, templates: dict[str, Tensor], max_size: int) -> None:
        self._max_size = max_size
        self._partition = BlockPartition()
        self.moments: dict[BlockLayout, Moments] = {}
        self.squares = {
            name: widen(template.new_zeros(template.shape)) for name, template in templates.items()
        }
        self.is_finite: list[Tensor] = []
        self.has_masked = False

    def add_chunk(self, chunk: _ClientUses, weights: Tensor) -> None:
        for use in chunk.uses:
            self._add_use(use, weights)
        for (name, total), grad in zip(self.squares.items(), chunk.grads, strict=True):
            is_covered = total.ndim > 0 and self._partition.covered_rows(name) == len(total)
            if grad is not None and not is_covered:
                total.add_(terms.weighted_squares(terms.Dense(widen(grad)), weights))
        grads = [grad for grad in chunk.grads if grad is not None]
        self.is_finite.append(finiteness.finite_rows(grads))

    def _add_use(self, use: BlockUse, weights: Tensor) -> None:
        layout = self._partition.block_for(use.layout)
        if layout is None:
            return
        if layout not in self.moments:
            shape = self.squares[layout.weight].shape
            self.moments[layout] = Moments(layout, shape, self._max_size)

        input = use.input
        grad = _weigh_for_squares(widen(use.grad), weights)
        if isinstance(use.op, Convolution):
            input = input.flatten(0, 1)
            grad = grad.flatten(0, 1)
        mask = None
        if use.mask is not None:
            mask = use.mask.flatten()
            self.has_masked = True
        self.moments[layout].add(use.op, input, grad, adds_bias=use.layout == layout, mask=mask)


def _weigh_for_squares(stacked: Tensor, weights: Tensor) -> Tensor:
    """Scale each client's row of `stacked` so that its square counts by the client's weight."""
    shape = [-1] + [1] * (stacked.ndim - 1)
    return stacked * weights.sqrt().view(shape).to(stacked.dtype)


def _with_fitted_eigenvalues(
    weighted: WeightedJob, blocks: dict[BlockLayout, Spectrum]
) -> dict[BlockLayout, Spectrum]:
    """Replace the eigenvalues by the mean squares of the rotated gradients, in place."""
    templates = _named_templates(weighted)

    def add_chunk(chunk: GradientTerms, weights: Tensor) -> None:
        grads = {}
        for (name, template), addends in zip(templates.items(), chunk.terms, strict=True):
            grads[name] = terms.compact(addends, template, len(weights))
        for layout, block in blocks.items():
            block.values.add_(_rotated_squares(layout, block.basis, grads, templates, weights))

    for block in blocks.values():
        block.values.zero_()
    total_weight = run_pass(weighted, add_chunk).weights.sum()
    for block in blocks.values():
        block.values.div_(total_weight)
    return blocks


def _rotated_squares(
    layout: BlockLayout,
    basis: Eigenbasis,
    grads: dict[str, list[terms.Compact]],
    templates: dict[str, Tensor],
    weights: Tensor,
) -> Tensor:
    """Return one chunk's weighted sum of the squares of a block's rotated gradients."""

    def dense_grads(name: str) -> Tensor:
        addends = [terms.widen(term) for term in grads[name]]
        return widen(terms.dense(addends, templates[name], len(weights)))

    formed = {}
    bias_grads = None
    if layout.bias is not None:
        bias_grads = dense_grads(layout.bias)
        formed[layout.bias] = bias_grads
    if grads[layout.weight]:
        (term,) = grads[layout.weight]
        squares = rotated_squares(terms.widen(term), bias_grads, layout, basis, weights)
        if squares is not None:
            return squares

    formed[layout.weight] = dense_grads(layout.weight)
    rotated = basis.rotate(stacked_matrices(layout, formed))
    return terms.weighted_squares(terms.Dense(rotated), weights)
