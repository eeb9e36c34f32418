"""Two things that IPython has no method for: the cell of `found.grads`, and `model.params["<tab>`.

Those dicts are plain ones, because a subclass would be another pytree for `torch.func` and optree.
So the shell is asked to hand us its dicts, and all that are not ours show as they did before.
"""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from diffparams._model import named_grads
from diffparams._model.model import Model, spec_of
from diffparams._model.result import Result
from diffparams._ops.low_rank import LowRank
from diffparams._tools.views.factors import FactoredParameter
from diffparams._tools.views.models import not_finite_tensors
from diffparams._utils import wording
from diffparams._utils.cells.findings import Findings, findings
from diffparams._utils.cells.leaves import Leaf, Section, leaves, sections
from diffparams._utils.cells.measures import is_tensor
from diffparams._utils.cells.shown import Shown
from diffparams._utils.cells.tree import Node

_MOST_PRINTED = 8
"""A dict with no more tensors than this shows their entries, as any dict does."""
_UNFINISHED_KEY = re.compile(r"""([\w.]+)\.(params|frozen|buffers)\[['"]([^'"]*)$""")


def extend(shell: Any) -> None:
    """Register the display of our dicts, and the completion of a Model's names, with `shell`."""
    plain_text = shell.display_formatter.formatters["text/plain"]
    usual_printer = plain_text.lookup_by_type(dict)

    def print_dict(value: dict[Any, Any], printer: Any, is_cycle: bool) -> None:
        shown = _as_shown(value, shell.user_ns)
        if shown is None:
            usual_printer(value, printer, is_cycle)
        else:
            printer.text(str(shown))

    def bundle_of_dict(value: dict[Any, Any]) -> Any:
        shown = _as_shown(value, shell.user_ns)
        if shown is not None:
            return {"text/html": shown._repr_html_()}
        # A subclass comes here too, in place of its own method.
        if hasattr(type(value), "_repr_mimebundle_"):
            return value._repr_mimebundle_(include=None, exclude=None)  # type: ignore[attr-defined]
        return None

    def complete_name(context: Any) -> dict[str, Any]:
        return _completions(context.text_until_cursor, shell.user_ns)

    plain_text.for_type(dict, print_dict)
    shell.display_formatter.mimebundle_formatter.for_type(dict, bundle_of_dict)
    vars(complete_name)["matcher_api_version"] = 2
    shell.Completer.custom_matchers.append(complete_name)


@dataclasses.dataclass(repr=False)
class Tensors(Shown):
    """A dict of tensors, as a value that has a cell."""

    section: Section


@sections.register
def _sections_of_tensors(tensors: Tensors) -> list[Section]:
    return [tensors.section]


@findings.register
def _findings_of_tensors(tensors: Tensors, trees: Mapping[str, Node]) -> Findings:
    title = f"dict of {wording.counted(len(tensors.section.leaves), 'tensor')}"
    return Findings(title, facts=not_finite_tensors(*trees.values()), main=tensors.section.name)


def _as_shown(value: object, namespace: dict[str, object]) -> Tensors | None:
    """Return a long dict's cell, if it is like a field of a Model or a result in `namespace`."""
    if type(value) is not dict or len(value) <= _MOST_PRINTED:
        return None
    for variable in list(namespace.values()):
        if issubclass(type(variable), Model | Result):
            for section in sections(variable):
                if matched := _matched(leaves(value, stacked=False), section.leaves):
                    return Tensors(Section("all", matched))
    return None


def _matched(own: Iterable[Leaf], known: list[Leaf]) -> list[Leaf] | None:
    """Return the leaves if they have the `known` names and shapes, with any client axis or none."""
    matched = []
    for leaf, other in itertools.zip_longest(own, known):
        if leaf is None or other is None or leaf.path != other.path:
            return None
        shape = _shape_of_one(leaf)
        expected = _shape_of_one(other)
        if shape is None or expected not in (shape, shape[1:]):
            return None
        matched.append(leaf._replace(stacked=shape != expected))
    return matched


def _shape_of_one(leaf: Leaf) -> torch.Size | None:
    """Return a leaf's shape without the client axis, or None if it is no tensor and no factors."""
    if isinstance(leaf.value, FactoredParameter):
        return leaf.value.shape
    if is_tensor(leaf.value) or isinstance(leaf.value, LowRank):
        return named_grads.shape_of(leaf.value)[leaf.stacked :]
    return None


def _completions(line: str, namespace: dict[str, object]) -> dict[str, Any]:
    """Complete a Model's names. IPython itself reads no property, lest that run the user's code."""
    matched = _UNFINISHED_KEY.search(line)
    if matched is None:
        return {"completions": []}
    expression, group, start = matched.groups()
    variable, *attributes = expression.split(".")
    model = namespace.get(variable)
    for attribute in attributes:
        model = inspect.getattr_static(model, attribute, None)
    if not isinstance(model, Model):
        return {"completions": []}

    from IPython.core.completer import SimpleCompletion

    spec = spec_of(model)
    names = [name for name in spec.names[getattr(spec, group)] if name.startswith(start)]
    return {
        "completions": [SimpleCompletion(name, type="dict key") for name in names],
        "matched_fragment": start,
        "suppress": True,
    }
