"""The findings of the results that have a row for each client, task or member."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
from torch import Tensor

from diffparams._clients.client_stats import ClientStats
from diffparams._clients.federated_round import Round
from diffparams._clients.maml import Tasks
from diffparams._clients.results import ClientGrads
from diffparams._loops.training import Adapted
from diffparams._model.model import Model
from diffparams._model.result import ClientResult, Result, client_fields, has_client_axis
from diffparams._tools.views.models import gradient_facts, not_finite_tensors, zero_tensors
from diffparams._utils import wording
from diffparams._utils.cells import findings as facts
from diffparams._utils.cells.findings import Fact, Findings, findings
from diffparams._utils.cells.leaves import Section, fields, leaves, sections
from diffparams._utils.cells.measures import Array, as_array, values_of
from diffparams._utils.cells.tree import Node

Trees = Mapping[str, Node]


@sections.register
def _sections_of_result(result: Result) -> list[Section]:
    return list(_each_section(result))


def _each_section(result: Result) -> Iterator[Section]:
    """Yield a section for each field, and for each field of a Model or a result inside."""
    stacked = {}
    if isinstance(result, ClientResult) and has_client_axis(result):
        stacked = client_fields(result)
    for name, value in fields(result).items():
        if isinstance(value, Model | Result):
            for section in sections(value):
                yield Section(f"{name}.{section.name}", section.leaves)
        else:
            yield Section(name, list(leaves(value, stacked=name in stacked)))


@findings.register
def _findings_of_grads(result: ClientGrads, trees: Trees) -> Findings:
    losses = _rows(result, result.losses)
    grads = trees.get("grads")
    if losses is None or grads is None or grads.measure.norms is None:
        lines = _scalars(loss=result.losses) + (gradient_facts(grads) if grads else [])
        return Findings("ClientGrads", facts=lines, main="grads")
    norms = grads.measure.norms
    return Findings(
        title=_title("ClientGrads", losses, "client"),
        quantiles=facts.quantiles({"gradient norm": norms, "loss": losses}),
        facts=[*_norm_facts(norms, losses), *zero_tensors(grads)],
        main="grads",
    )


@findings.register
def _findings_of_stats(result: ClientStats, trees: Trees) -> Findings:
    main = "parameter_norms" if "parameter_norms" in trees else "sum"
    losses = _rows(result, result.losses)
    norms = _rows(result, result.norms)
    if losses is None or norms is None:
        lines = _scalars(loss=result.losses, norm=result.norms)
        return Findings("ClientStats", facts=lines, main=main)

    dots = _rows(result, result.dots)
    if dots is not None and dots.ndim != 1:
        dots = None
    if isinstance(result.clip, Mapping):
        lines = _norm_facts(norms, losses) + _clipped_by_parameter(result, result.clip)
    else:
        lines = _norm_facts(norms, losses, clip=as_array(result.clip))
    lines += _dropped(result, result.dropped)
    return Findings(
        title=_title("ClientStats", losses, "client"),
        quantiles=facts.quantiles({"gradient norm": norms, "loss": losses, "dot": dots}),
        facts=lines,
        main=main,
    )


@findings.register
def _findings_of_round(result: Round, trees: Trees) -> Findings:
    losses = _rows(result, result.losses)
    norms = _rows(result, result.norms)
    if losses is None or norms is None:
        lines = _scalars(loss=result.losses, norm=result.norms)
        return Findings("Round", facts=lines, main="model.params")

    lines = _norm_facts(norms, losses, clip=as_array(result.clip), quantity="update norm")
    lines += _dropped(result, result.dropped)
    return Findings(
        title=_title("Round", losses, "client"),
        quantiles=facts.quantiles({"update norm": norms, "loss": losses}),
        facts=lines,
        main="model.params",
    )


@findings.register
def _findings_of_tasks(result: Tasks, trees: Trees) -> Findings:
    main = _weights("adapted.model", trees)
    losses = _rows(result, result.losses)
    support = as_array(result.adapted.losses)
    if losses is None or support is None:
        lines = _scalars(query_loss=result.losses)
        if support is not None and support.ndim == 1:
            lines += _run_facts("support loss", support)
        return Findings("Tasks", facts=lines, main=main)

    return Findings(
        title=_title("Tasks", losses, "task"),
        quantiles=facts.quantiles(
            {"query loss": losses, **_first_and_last("support loss", support)}
        ),
        facts=[
            *facts.histogram("query loss", losses, "task"),
            *facts.ranking("largest", losses, "task"),
            *_median_curve("median support loss", support),
            *facts.flagged("not finite", ~np.isfinite(losses), "task", is_alarm=True),
        ],
        main=main,
        noun="task",
    )


@findings.register
def _findings_of_adapted(result: Adapted, trees: Trees) -> Findings:
    main = _weights("model", trees)
    losses = as_array(result.losses)
    if losses is None or losses.ndim not in (1, 2):
        return Findings("Adapted", main=main)
    steps = wording.counted(losses.shape[-1], "step")
    if losses.ndim == 1:
        lines = _run_facts("loss", losses)
        if main in trees:
            lines += not_finite_tensors(trees[main])
        return Findings(f"Adapted: {steps}", facts=lines, main=main)

    lines = []
    if losses.size:
        last = losses[:, -1]
        lines += facts.histogram("last loss", last, "member")
        lines += facts.ranking("lowest", last, "member", lowest=True)
        lines += facts.ranking("largest", last, "member")
        lines += _median_curve("median loss", losses)
        lines += facts.flagged("not finite", ~np.isfinite(losses.sum(1)), "member", is_alarm=True)
    return Findings(
        title=f"{_title('Adapted', losses, 'member')}, {steps}",
        quantiles=facts.quantiles(_first_and_last("loss", losses)),
        facts=lines,
        main=main,
        noun="member",
    )


def _weights(field: str, trees: Trees) -> str:
    """Return the section of the trained weights, whether `field` is a Model or another pytree."""
    return field if field in trees else f"{field}.params"


def _rows(result: ClientResult, field: Tensor | None) -> Array | None:
    """Return a field's numbers, or None unless they can be read and have the client axis."""
    if not has_client_axis(result):
        return None
    return as_array(field)


def _title(kind: str, losses: Array, noun: str) -> str:
    return f"{kind}: {wording.counted(len(losses), noun)}"


def _scalars(**named: object) -> list[Fact]:
    lines = [Fact(name.replace("_", " "), values_of(value)) for name, value in named.items()]
    return [line for line in lines if line.text]


def _norm_facts(
    norms: Array, losses: Array, *, clip: Array | None = None, quantity: str = "gradient norm"
) -> list[Fact]:
    """Return the histogram of the norms, and the clients that stand out."""
    bound = np.inf if clip is None or clip.ndim > 0 else float(clip)
    lines = facts.histogram(quantity, norms, "client", marked_above=bound)
    lines += facts.ranking("largest", norms, "client")
    if bound < np.inf:
        is_clipped = np.isfinite(norms) & (norms > bound)
        lines.append(Fact("clipped", f"{_how_many(is_clipped)}, to {wording.number(bound)}"))
    lines += facts.flagged("zero", norms == 0, "client")

    is_finite = np.isfinite(norms)
    if losses.shape == norms.shape:
        is_finite = is_finite & np.isfinite(losses)
    return lines + facts.flagged("not finite", ~is_finite, "client", is_alarm=True)


def _dropped(result: ClientResult, mask: Tensor | None) -> list[Fact]:
    dropped = _rows(result, mask)
    if dropped is None:
        return []
    return facts.flagged("dropped", dropped.astype(bool), "client", is_alarm=True)


def _clipped_by_parameter(result: ClientStats, bounds: Mapping[str, Tensor]) -> list[Fact]:
    if result.parameter_norms is None:
        return [Fact("clipped", "by parameter; per_parameter=True would show how often")]
    masks = []
    for name, bound in bounds.items():
        norms = as_array(result.parameter_norms[name])
        limit = as_array(bound)
        if norms is None or limit is None:
            return []
        masks.append(np.isfinite(norms) & (norms > limit))
    return [Fact("clipped", f"{_how_many(np.any(masks, axis=0))}, in at least one parameter")]


def _how_many(mask: np.ndarray) -> str:
    share = mask.sum() / max(len(mask), 1)
    return f"{mask.sum():,} of {len(mask):,} ({wording.percent(share)})"


def _first_and_last(label: str, losses: Array) -> dict[str, Array]:
    """Return the losses of the first and the last step, given those of `[clients, steps]`."""
    if losses.ndim != 2 or losses.shape[1] == 0:
        return {}
    if losses.shape[1] == 1:
        return {label: losses[:, 0]}
    return {f"last {label}": losses[:, -1], f"first {label}": losses[:, 0]}


def _median_curve(label: str, losses: Array) -> list[Fact]:
    """Return the median loss at each step, of the clients whose losses are all finite."""
    if losses.ndim != 2 or losses.shape[1] < 2:
        return []
    finite = losses[np.isfinite(losses).all(1)]
    if len(finite) == 0:
        return []
    return facts.curve(label, np.median(finite, axis=0))


def _run_facts(label: str, losses: Array) -> list[Fact]:
    """Return the curve of one run's losses, and the step at which it diverged."""
    lines = facts.curve(label, losses)
    diverged = np.flatnonzero(~np.isfinite(losses))
    if len(diverged):
        lines.append(
            Fact("diverged", f"the loss is not finite at step {diverged[0]}", is_alarm=True)
        )
    return lines
