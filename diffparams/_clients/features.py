"""What `client_stats` takes from each chunk's gradients: numbers per client, and sums."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from diffparams._clients import gradients, term_sketch, weighting
from diffparams._clients.gradients import Gradients, Outputs
from diffparams._clients.hashing import Hashes
from diffparams._map.executor import Copies
from diffparams._map.job import Job
from diffparams._model.batches import rows
from diffparams._ops import terms
from diffparams._utils.numerics import added, safe_sqrt


class Wanted(NamedTuple):
    """The checked options. Each list has an entry for each parameter."""

    clip: Tensor | list[Tensor] | None
    gram: bool
    per_parameter: bool
    queries: list[Tensor] | None
    hashes: list[Hashes] | None
    squares: bool


class Features(NamedTuple):
    """Of each client, along axis 0. What is not wanted is None."""

    norms: Tensor
    parameter_norms: Tensor | None = None
    dots: Tensor | None = None
    sketch: Tensor | None = None


class Totals(NamedTuple):
    outputs: Outputs
    features: Features
    sums: Sequence[Tensor | None]
    """For each parameter its sum; and then, if they are wanted, for each its squares."""
    kept: Any
    """For the Gram matrix, the terms: of a chunk, or for each chunk beside its clients."""


def of_own_clients(job: Job, weights: Tensor | None, wanted: Wanted) -> Totals:
    """Run this process's clients. The caller has entered a `Scope`."""
    templates = job.templates
    totals: list[Tensor | None] = [None] * (len(templates) * (1 + wanted.squares))
    if job.is_idle:
        outputs = Outputs(templates[0].real.new_zeros(0), None, {})
        none = weighting.as_tensor([], templates)
        return Totals(outputs, _features([None] * len(templates), none, wanted)[0], totals, [])
    # Compiled code cannot add to the totals in place, and so gives each chunk's own sums.
    running = None if job.options.compile else totals
    shared = (templates, wanted, weighting.has_zeros(weights), running)
    small: list[rows.Part] = []
    kept, copies = [], Copies(partial(_muted, templates), _dropped)
    for positions, found in gradients.run(job, _reduce, *shared, own=weights, copies=copies):
        totals[:] = found.sums if running else map(added, totals, found.sums)
        kept += [(positions, found.kept)] * wanted.gram
        small.append((positions, found[:2]))
        # Small tensors that outlive their chunks split up the heap, which then grows with them.
        while len(small) > 3 and len(small[-4][0]) <= 2 * len(small[-1][0]):
            small[-4:] = [rows.joined(small[-4:], "result")]
    outputs, features = rows.in_order(small, "result")
    weighting.check_finite(features.norms.isfinite(), weights, "gradient")
    return Totals(outputs, features, totals, kept)


def _muted(templates: Sequence[Tensor], weights: Tensor | None, real: int, size: int) -> Tensor:
    """A chunk with no copies gets weights too, and so runs the same program."""
    if weights is None:
        weights = torch.ones(size, dtype=weighting.dtype_for(templates), device=templates[0].device)
    return weights if real == size else F.pad(weights[:real], (0, size - real))


def _dropped(found: Totals, real: rows.Positions) -> Totals:
    return rows.select(found._replace(sums=()), real)._replace(sums=found.sums)


def _features(
    own: Sequence[terms.Compact | None], like: Tensor, wanted: Wanted
) -> tuple[Features, Tensor | None]:
    """Also the norm of each parameter's gradient, if it is needed. `like` has a number a client."""
    squared = [None if term is None else terms.squared_norms(term) for term in own]
    used = [part for part in squared if part is not None] or [like]
    norms = safe_sqrt(sum(used[1:], used[0]))
    apart = dots = sketch = None
    if wanted.per_parameter or isinstance(wanted.clip, list):
        zeros = torch.zeros_like(norms)
        apart = safe_sqrt(torch.stack([zeros if part is None else part for part in squared], 1))
    if wanted.queries:
        pairs = zip(own, wanted.queries, strict=True)
        zeros = norms.new_zeros(len(norms), len(wanted.queries[0]))
        dots = sum((terms.dots(term, queries) for term, queries in pairs if term), zeros)
    if wanted.hashes:
        maps = zip(own, wanted.hashes, strict=True)
        zeros = norms.new_zeros(len(norms), wanted.hashes[0].size)
        sketch = sum((term_sketch.sketch(term, hashes) for term, hashes in maps if term), zeros)
    return Features(norms, apart if wanted.per_parameter else None, dots, sketch), apart


def _reduce(
    found: Gradients,
    weights: Tensor | None,
    templates: Sequence[Tensor],
    wanted: Wanted,
    has_zeros: bool,
    totals: Sequence[Tensor | None] | None,
) -> Totals:
    kept = compacted(found, templates)
    wide = [terms.widen(own[0]) if own else None for own in kept]
    features, apart = _features(wide, found.outputs.losses, wanted)
    norms, clip = features.norms, wanted.clip
    shares = torch.ones_like(norms) if weights is None else weights
    if isinstance(clip, list):
        assert apart is not None
        factors = shares * weighting.clip_factors(apart, torch.stack(clip)).T
    else:
        factors = shares if clip is None else shares * weighting.clip_factors(norms, clip)
    if has_zeros and weights is not None:
        ignored = weighting.ignored(weights, norms.isfinite())
        factors = factors.masked_fill(ignored, 0)
        wide = [t and terms.map_tensors(partial(weighting.zeroed, chosen=ignored), t) for t in wide]
    old = totals or [None] * 2 * len(wide)
    each = factors.unbind() if factors.ndim == 2 else [factors] * len(wide)
    sums = [
        total if term is None else terms.accumulate(total, term, own)
        for term, total, own in zip(wide, old, each, strict=False)
    ]
    if wanted.squares:
        pairs = zip(wide, old[len(wide) :], strict=True)
        sums += [
            total if term is None else added(total, terms.weighted_squares(term, shares))
            for term, total in pairs
        ]
    return Totals(found.outputs, features, sums, kept if wanted.gram else None)


def compacted(found: Gradients, templates: Sequence[Tensor]) -> list[list[terms.Compact]]:
    """At most one term for each parameter."""
    count = len(found.outputs.losses)
    return [
        terms.compact(own, like, count) for own, like in zip(found.terms, templates, strict=True)
    ]
