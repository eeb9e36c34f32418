"""The cells of a Model and of one gradient."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from diffparams._model.gradient_verb import Gradient
from diffparams._model.model import Model, spec_of, unformed
from diffparams._tools.views.factors import FactoredParameter
from diffparams._utils import wording
from diffparams._utils.cells import findings as facts
from diffparams._utils.cells.findings import Fact, Findings, findings
from diffparams._utils.cells.leaves import (
    Leaf,
    Path,
    Section,
    attributes,
    children,
    name_of,
    path_of,
    sections,
)
from diffparams._utils.cells.measures import is_tensor, values_of
from diffparams._utils.cells.tree import Node, joint_norms, share

_GROUPS = {"params": "trainable", "frozen": "frozen", "buffers": "in buffers"}
_NAMED_TENSORS = 3


@sections.register
def _sections_of_model(model: Model) -> list[Section]:
    spec = spec_of(model)
    tensors, changes = unformed(model)
    leaves = []
    for slot, (tensor, shape) in enumerate(zip(tensors, spec.shapes, strict=False)):
        # `tree_map` may have put anything in the tensors' places.
        stacked = is_tensor(tensor) and tensor.ndim > len(shape)
        leaf = Leaf(path_of(spec.names[slot]), tensor, stacked)
        if slot in changes:
            parameter = FactoredParameter(tensor, changes[slot], shape)
            leaf = Leaf(leaf.path, parameter, stacked or bool(changes[slot].batch_shape))
        leaves.append(leaf)
    return [Section(group, leaves[getattr(spec, group)]) for group in _GROUPS]


@attributes.register
def _attributes_of_model(model: Model) -> dict[str, object]:
    return {
        section.name: {".".join(leaf.path): leaf.value for leaf in section.leaves}
        for section in sections(model)
    }


@children.register
def _children_of_model(model: Model) -> list[tuple[Path, object]]:
    return [((name,), group) for name, group in attributes(model).items()]


@findings.register
def _findings_of_model(model: Model, trees: Mapping[str, Node]) -> Findings:
    spec = spec_of(model)
    sizes = []
    for group, adjective in _GROUPS.items():
        count = sum(shape.numel() for shape in spec.shapes[getattr(spec, group)])
        if count:
            sizes.append(f"{count:,} {adjective}")
    size = Fact("numbers", ", ".join(sizes) or "none")

    main = next(iter(trees), "")
    all_norms = [tree.measure.norms for tree in trees.values()]
    total = joint_norms([norms for norms in all_norms if norms is not None])
    if total is None or total.ndim == 0:
        title = f"Model of {spec.class_name}"
        return Findings(title, facts=[size, *not_finite_tensors(*trees.values())], main=main)

    norms = np.broadcast_to(all_norms[0] if all_norms[0] is not None else total, total.shape)
    return Findings(
        title=f"Model of {spec.class_name}: {wording.counted(len(total), 'member')}",
        quantiles=facts.quantiles({"weight norm": norms}),
        facts=[
            *facts.histogram("weight norm", norms, "member"),
            *facts.ranking("largest", norms, "member"),
            *facts.flagged("not finite", ~np.isfinite(total), "member", is_alarm=True),
            size._replace(text=f"{size.text}, in each"),
        ],
        main=main,
        noun="member",
    )


@findings.register
def _findings_of_gradient(gradient: Gradient, trees: Mapping[str, Node]) -> Findings:
    lines = [Fact("loss", values_of(gradient.loss))]
    if "grads" in trees:
        lines += gradient_facts(trees["grads"])
    return Findings("Gradient", facts=[line for line in lines if line.text], main="grads")


def gradient_facts(grads: Node) -> list[Fact]:
    """Return the norm of one gradient, and its tensors that are largest, zero or not finite."""
    total = grads.measure.norms
    if total is None or total.ndim > 0:
        return []
    lines = [Fact("gradient norm", wording.number(float(total)))]

    shares = {name: share(norms, total) for name, norms in _norms_by_name(grads).items()}
    ranked = sorted(((part, name) for name, part in shares.items() if part), reverse=True)
    if len(ranked) > 1:
        named = [f"{name} ({wording.percent(part)})" for part, name in ranked[:_NAMED_TENSORS]]
        lines.append(Fact("largest", ", ".join(named)))
    return [*lines, *zero_tensors(grads), *not_finite_tensors(grads)]


def zero_tensors(grads: Node) -> list[Fact]:
    """Name the tensors whose gradient is zero for every client."""
    norms_by_name = _norms_by_name(grads)
    names = [name for name, norms in norms_by_name.items() if norms.size and not norms.any()]
    if not names:
        return []
    return [Fact("zero gradient", wording.listed(names, _NAMED_TENSORS - 1))]


def not_finite_tensors(*trees: Node) -> list[Fact]:
    """Name the tensors that have NaN or an infinity."""
    names = []
    for tree in trees:
        names += [
            name for name, norms in _norms_by_name(tree).items() if not np.isfinite(norms).all()
        ]
    if not names:
        return []
    return [Fact("not finite", wording.listed(names, _NAMED_TENSORS), is_alarm=True)]


def _norms_by_name(tree: Node) -> dict[str, np.ndarray]:
    return {
        wording.shortened(name_of(node.path), 100): node.measure.norms
        for node in tree.leaf_nodes()
        if node.measure.norms is not None
    }
