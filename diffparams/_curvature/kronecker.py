"""The passes over the clients that make K-FAC's and EK-FAC's approximations of their Fisher."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffparams._clients import features, gradients, weighting
from diffparams._clients.gradients import Gradients
from diffparams._curvature import blocks, eigen
from diffparams._curvature.blocks import Layout
from diffparams._curvature.eigen import Basis, Eigen, Spectrum
from diffparams._curvature.moments import Moments
from diffparams._curvature.probe import Seen, UseProbe
from diffparams._curvature.products import losses_of
from diffparams._curvature.rotation import rotated_squares
from diffparams._map import executor
from diffparams._map.executor import Chunk, Route, Work
from diffparams._map.job import Demand, Job
from diffparams._model import trees
from diffparams._model.gradient import Objective, differentiate
from diffparams._model.vectorise import vmapped
from diffparams._ops import terms
from diffparams._torch import engine

Mask = Callable[[Any], Tensor] | None


class _Pass(NamedTuple):
    losses: Tensor
    grads: list[Tensor | None]
    uses: list[Seen]


def approximation(job: Job, mask: Mask, largest: int, corrected: bool) -> Eigen:
    """K-FAC; or if it is `corrected`, EK-FAC. Grad mode is off."""
    sums = _Sums(dict(zip(job.model.params, job.templates, strict=True)), largest)

    def together(_: Route, chunk: Chunk) -> Tensor:
        return sums.add(vmapped(_one, chunk, job.objective, mask))

    def alone(_: Route, chunk: Chunk) -> Tensor:
        return sums.add(trees.map_tensors(lambda t: t[None], _one(chunk, job.objective, mask)))[0]

    watched = job._replace(demand=Demand(unfactored="the factors' own probe watches the uses"))
    count = len(losses_of(executor.run(watched, Work(together, alone, ()))))
    weighting.check_finite(torch.cat(sums.finite), None, "gradient")
    if mask is not None and not sums.has_masked:
        raise ValueError(
            "No linear map or lookup has one row for each entry of mask(batch), so the mask would "
            "have no effect. Return one flag per token, such as batch['attention_mask']."
        )
    found = {}
    for layout, moments in sums.moments.items():
        moments.terms = count
        found[layout] = eigen.of_factors(*moments.factors(sampled=True))
    if corrected:
        found = _corrected(job, found)
    return Eigen(found, {name: total / count for name, total in sums.squares.items()})


def _one(chunk: Chunk, objective: Objective, mask: Mask) -> _Pass:
    real = mask and mask(chunk.batch)
    if mask and not isinstance(real, Tensor):
        raise TypeError(f"mask(batch) must return a tensor, not {type(real).__name__}.")
    real = real != 0 if isinstance(real, Tensor) else None
    probe, args = UseProbe(objective.loss, list(chunk.model.params), real), objective.args
    options: Any = {"has_aux": objective.has_aux, "probes": [probe]}
    found = differentiate(probe.loss, chunk.model, chunk.batch, args + chunk.client_args, **options)
    return _Pass(found.loss, found.grads, found.probed[0])


class _Sums:
    """Each block's moments, and the squared gradients of what lies outside the blocks."""

    def __init__(self, templates: dict[str, Tensor], largest: int) -> None:
        self._largest, self._layouts = largest, dict[str, list[Layout]]()
        self.moments: dict[Layout, Moments] = {}
        self.squares = {
            n: weighting.at_least_single(t.new_zeros(t.shape)) for n, t in templates.items()
        }
        self.finite: list[Tensor] = []
        self.has_masked = False

    def add(self, found: _Pass) -> Tensor:
        with engine.without_autocast():
            for use in found.uses:
                self._add_use(use)
            named = zip(self.squares.items(), found.grads, strict=True)
            for (name, total), grad in named:
                covered = sum(own.stop - own.start for own in self._layouts.get(name, ()))
                if grad is not None and not (covered and covered == len(total)):
                    total.add_(grad.to(total.dtype).square().sum(0))
        self.finite.append(weighting.finite_rows(g for g in found.grads if g is not None))
        return found.losses

    def _add_use(self, use: Seen) -> None:
        if (layout := blocks.block_for(self._layouts, use.layout)) is None:
            return
        if layout not in self.moments:
            shape = layout.shape(self.squares[layout.weight].shape)
            self.moments[layout] = Moments(shape, layout.bias is not None, self._largest)
        input, grad = (t.flatten(0, 1) if t.ndim > 2 else t for t in (use.input, use.grad))
        real = None if use.real is None else use.real.flatten()
        self.moments[layout].add(use.op, input, grad, use.layout == layout, real)
        self.has_masked |= real is not None


def _corrected(job: Job, found: dict[Layout, Spectrum]) -> dict[Layout, Spectrum]:
    """With the mean squares of the rotated gradients as the eigenvalues."""
    templates = dict(zip(job.model.params, job.templates, strict=True))

    def add(chunk: Gradients, _: None) -> Tensor:
        count, kept = len(chunk.outputs.losses), features.compacted(chunk, job.templates)
        named = {
            name: list(map(terms.widen, own)) for name, own in zip(templates, kept, strict=True)
        }

        def formed(name: str) -> Tensor:
            return weighting.at_least_single(terms.dense(named[name], templates[name], count))

        def plain(layout: Layout, basis: Basis) -> Tensor:
            own = {name: formed(name) for name in (layout.weight, layout.bias) if name is not None}
            return basis.rotated(eigen.matrices(layout, own)).square().sum(0)

        for layout, (basis, total) in found.items():
            squares = None
            if named[layout.weight]:
                bias = None if layout.bias is None else formed(layout.bias)
                squares = rotated_squares(named[layout.weight][0], bias, layout, basis)
            total.add_(plain(layout, basis) if squares is None else squares)
        return chunk.outputs.losses

    for _, values in found.values():
        values.zero_()
    count = len(losses_of(gradients.run(job, add)))
    return {layout: Spectrum(basis, total / count) for layout, (basis, total) in found.items()}
