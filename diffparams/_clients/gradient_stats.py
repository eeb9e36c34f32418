"""What `client_stats` takes from each chunk's gradients: some numbers per client, and sums."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._clients import term_sketch, weighting
from diffparams._clients.gram import ChunkTerms
from diffparams._clients.hashing import Hashes
from diffparams._clients.nonfinite_policy import Reduced, reduce_finite
from diffparams._clients.sketch import Sketch, hashes_for
from diffparams._clients.weighted_sum import Addend, Measures, WeightedSum, add_totals
from diffparams._map import Epilogue, Job, make_plan, map_clients
from diffparams._map.ranks import Chained, Gathered, Local, Summed
from diffparams._model.batches import rows
from diffparams._model.batches.rows import Part
from diffparams._model.gradient_terms import GradientTerms, gradient_terms
from diffparams._model.model import spec_of
from diffparams._model.named_grads import Grad, shape_of
from diffparams._model.taps.probe import Records
from diffparams._ops import terms
from diffparams._ops.terms import Compact
from diffparams._utils.numerics import as_real, safe_sqrt, wide_dtype
from diffparams._utils.pytrees import PyTree

_PARTS_PER_MERGE = 4
_QUICKLY_FORMED_BYTES = 2**24
"""An accelerator forms gradients of up to this size sooner than it launches the kernels that their
factors would need."""


class StatsRequest(NamedTuple):
    """The checked options of `client_stats`. A list has an entry for each parameter."""

    weights: Local[Tensor | None]
    clip: float | Tensor | dict[str, float | Tensor] | None
    gram: bool
    per_parameter: bool
    dot: list[Grad] | None
    sketch: Sketch | None
    squares: bool
    nonfinite: str


class Features(NamedTuple):
    """The numbers of each client, along axis 0. What was not asked for is None.

    Attributes:
        parameter_norms: Shape `[clients, parameters]`.
        dots: Shape `[clients, queries]`.
    """

    losses: Tensor
    norms: Tensor
    parameter_norms: Tensor | None
    dots: Tensor | None
    sketch: Tensor | None


class Stats(NamedTuple):
    """The clients' features, and for each parameter their sums in at least single precision.

    Attributes:
        kept_weight: With `nonfinite="drop"`, the sum of the other clients' absolute weights.
        unused: For each process with clients, the indices of the parameters that none has used.
        gram_terms: If the Gram matrix was asked for, the chunks of each process.
    """

    features: Gathered[Features]
    dropped: Gathered[Tensor]
    kept_weight: Summed[Tensor | None]
    unused: Chained[list[list[int]]]
    sums: Summed[list[Tensor]]
    squares: Summed[list[Tensor] | None]
    gram_terms: Chained[list[list[ChunkTerms]]]
    aux: PyTree = None
    taps: Records | None = None


class _Settings(NamedTuple):
    """What each chunk is reduced with. A compiled program takes its tensors as inputs."""

    templates: list[Tensor]
    clip: Tensor | dict[int, Tensor] | None
    has_zero_weights: bool
    drop_nonfinite: bool
    keep_terms: bool
    per_parameter: bool
    queries: list[Grad] | None
    hashes: list[Hashes] | None
    squares: bool


class _StatsRows(NamedTuple):
    """What is left of some clients after they have been added up."""

    features: Features
    finite: Tensor
    aux: PyTree
    taps: Records
    terms: list[Compact | None]


def compute_stats(job: Job, request: StatsRequest) -> Stats:
    """Run the clients of `job`, and reduce their gradients a chunk at a time."""
    job = job._replace(extras=request.weights)
    settings = _make_settings(job, request)
    reduced = reduce_finite(
        functools.partial(_reduce_clients, settings=settings),
        job,
        request.weights,
        has_zero_weights=settings.has_zero_weights,
        drop_nonfinite=settings.drop_nonfinite,
        what="gradient",
    )
    parts = reduced.parts
    if not parts:
        # A Poisson sample may have no clients.
        parts = [(range(0), _no_rows(settings))]

    gram_terms = []
    if request.gram:
        gram_terms.append([ChunkTerms(positions, part.terms) for positions, part in parts])
        parts = [(positions, part._replace(terms=[])) for positions, part in parts]
    result: _StatsRows
    if reduced.parts:
        result = rows.in_order(parts, "result")
    else:
        _, result = parts[0]

    templates = settings.templates
    squares = None
    if request.squares:
        real_templates = [template.real for template in templates]
        squares = _fill_in(reduced.totals, real_templates, first_key=len(templates))
    unused = []
    if reduced.parts:
        unused.append([index for index in range(len(templates)) if index not in reduced.totals])
    dropped = torch.zeros_like(result.finite)
    kept_weight = None
    if settings.drop_nonfinite:
        dropped = ~result.finite
        weights = request.weights
        if weights is None:
            weights = weighting.ones(len(dropped), templates)
        kept_weight = weights.detach().abs().masked_fill(dropped, 0).sum()
    return Stats(
        features=result.features,
        dropped=dropped,
        kept_weight=kept_weight,
        unused=unused,
        sums=_fill_in(reduced.totals, templates, first_key=0),
        squares=squares,
        gram_terms=gram_terms,
        aux=result.aux,
        taps=result.taps,
    )


def _make_settings(job: Job, request: StatsRequest) -> _Settings:
    templates = job.templates
    clip: Tensor | dict[int, Tensor] | None = None
    if isinstance(request.clip, Mapping):
        bounds = enumerate(request.clip.values())
        clip = {index: weighting.as_tensor(bound, templates) for index, bound in bounds}
    elif request.clip is not None:
        clip = weighting.as_tensor(request.clip, templates)

    hashes = None
    if request.sketch is not None:
        hashes = [
            hashes_for(request.sketch, name, as_real(template).shape, template.device)
            for name, template in zip(spec_of(job.model).param_names, templates, strict=True)
        ]
    return _Settings(
        templates=templates,
        clip=clip,
        has_zero_weights=weighting.may_be_zero(request.weights),
        drop_nonfinite=request.nonfinite == "drop",
        keep_terms=request.gram,
        per_parameter=request.per_parameter,
        queries=request.dot,
        hashes=hashes,
        squares=request.squares,
    )


def _reduce_clients(job: Job, settings: _Settings) -> Reduced[int]:
    """Run the clients, and add up their gradients.

    With `n` parameters, the key `i` has the total of parameter `i`, and `n + i` its squares'.
    """
    totals: dict[int, Tensor] = {}
    # Compiled code cannot add to the totals in place, and so returns each chunk's sums.
    running_totals = None if job.options.compile else totals
    epilogue = Epilogue(_reduce_chunk, args=(settings, running_totals))
    plan = make_plan(job)

    parts: list[Part] = []
    for chunk in map_clients(gradient_terms, plan, job, args=(job.objective,), epilogue=epilogue):
        if running_totals is None:
            add_totals(totals, chunk.totals)
        parts.append((chunk.positions, chunk.rows))
        if not settings.keep_terms:
            _merge_last_parts(parts)
    return Reduced(parts=parts, totals=totals)


def _merge_last_parts(parts: list[Part]) -> None:
    """Join parts of similar length: small tensors that outlive their chunks split up the heap."""
    while len(parts) >= _PARTS_PER_MERGE:
        last = parts[-_PARTS_PER_MERGE:]
        sizes = [len(positions) for positions, _ in last]
        if sizes[0] > 2 * sizes[-1]:
            return
        parts[-_PARTS_PER_MERGE:] = [rows.joined(last, "result")]


def _reduce_chunk(
    gradients: GradientTerms,
    weights: Tensor | None,
    is_real: Tensor | None,
    settings: _Settings,
    totals: dict[int, Tensor] | None,
) -> tuple[_StatsRows, dict[int, Tensor]]:
    """Take the features of one chunk, and add it to `totals`, or else to new ones."""
    count = len(gradients.loss)
    if weights is None:
        weights = weighting.ones(count, settings.templates)
    if is_real is not None:
        weights = weights * is_real

    compact = _compact_terms(gradients, settings.templates)
    used = {index: terms.widen(term) for index, term in enumerate(compact) if term is not None}
    weighted_sum = WeightedSum(
        clip=settings.clip,
        has_zero_weights=settings.has_zero_weights,
        drop_nonfinite=settings.drop_nonfinite,
        totals=totals,
    )
    addends = [Addend(index, term) for index, term in used.items()]
    measures, scales = weighted_sum.add_clients(addends, weights)
    if settings.squares:
        for index, term in used.items():
            squares = terms.weighted_squares(scales.mask(term), scales.weights)
            add_totals(weighted_sum.totals, {len(compact) + index: squares})

    chunk_rows = _StatsRows(
        features=_take_features(gradients.loss, used, measures, settings),
        finite=measures.finite,
        aux=gradients.aux,
        taps=gradients.taps,
        terms=compact if settings.keep_terms else [],
    )
    return chunk_rows, weighted_sum.totals


def _compact_terms(gradients: GradientTerms, templates: Sequence[Tensor]) -> list[Compact | None]:
    """Return one term for each parameter, or None where the loss does not use it."""
    count = len(gradients.loss)
    compact: list[Compact | None] = []
    for addends, template in zip(gradients.terms, templates, strict=True):
        if addends and not template.is_cpu and count * template.nbytes <= _QUICKLY_FORMED_BYTES:
            addends = [terms.Dense(terms.dense(addends, template, count))]
        at_most_one = terms.compact(addends, template, count)
        compact.append(at_most_one[0] if at_most_one else None)
    return compact


def _take_features(
    losses: Tensor, used: dict[int, Compact], measures: Measures[int], settings: _Settings
) -> Features:
    norms = measures.norms
    parameter_norms = None
    if settings.per_parameter:
        zeros = torch.zeros_like(norms)
        indices = range(len(settings.templates))
        squared = [measures.squared_norms.get(index, zeros) for index in indices]
        parameter_norms = safe_sqrt(torch.stack(squared, dim=1))

    dots = None
    if settings.queries is not None:
        dots = norms.new_zeros(len(norms), shape_of(settings.queries[0])[0])
        for index, term in used.items():
            dots = dots + terms.dots(term, settings.queries[index])

    sketch = None
    if settings.hashes is not None:
        sketch = norms.new_zeros(len(norms), settings.hashes[0].size)
        for index, term in used.items():
            sketch = sketch + term_sketch.sketch(term, settings.hashes[index])
    return Features(
        losses=losses, norms=norms, parameter_norms=parameter_norms, dots=dots, sketch=sketch
    )


def _no_rows(settings: _Settings) -> _StatsRows:
    """Reduce a chunk of no clients."""
    gradients = GradientTerms(
        terms=[[] for _ in settings.templates],
        buffers=[],
        loss=settings.templates[0].real.new_zeros(0),
        aux=None,
        taps={},
    )
    chunk_rows, _ = _reduce_chunk(gradients, None, None, settings, None)
    return chunk_rows


def _fill_in(
    totals: dict[int, Tensor], templates: Sequence[Tensor], *, first_key: int
) -> list[Tensor]:
    """Return a total for each template, with zeros where no client has used the parameter."""
    filled = []
    for key, template in enumerate(templates, start=first_key):
        dtype = wide_dtype(template.dtype)
        if key in totals:
            filled.append(totals[key].to(dtype))
        else:
            filled.append(template.new_zeros(template.shape, dtype=dtype))
    return filled
