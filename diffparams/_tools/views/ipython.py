"""Two things that IPython has no method for: the cell of `found.grads`, and `model.params["<tab>`.

Those dicts are plain ones, because a subclass would be another pytree for `torch.func` and optree.
So the shell is asked to hand us its dicts, and all that are not ours show as they did before.
"""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Iterator
from typing import Any

from diffparams._model.model import Model, spec_of
from diffparams._model.result import Result
from diffparams._utils.cells.leaves import Leaf, Section, leaves, sections
from diffparams._utils.cells.measures import is_tensor
from diffparams._utils.cells.shown import Shown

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


def _as_shown(value: object, namespace: dict[str, object]) -> Tensors | None:
    """Return a long dict's cell, if it is keyed like a field of a variable that holds a result."""
    if type(value) is not dict or len(value) <= _MOST_PRINTED:
        return None
    for known in _sections_in(namespace):
        if len(known.leaves) < len(value):
            continue
        own = list(leaves(value, stacked=False))
        if [leaf.path for leaf in own] == [leaf.path for leaf in known.leaves]:
            return Tensors(Section("dict", list(map(_with_axis_of, own, known.leaves))))
    return None


def _sections_in(namespace: dict[str, object]) -> Iterator[Section]:
    for variable in list(namespace.values()):
        if issubclass(type(variable), Model | Result):
            yield from sections(variable)


def _with_axis_of(leaf: Leaf, known: Leaf) -> Leaf:
    """Tell from a tensor of the same name whether `leaf` has a client axis."""
    if not (is_tensor(leaf.value) and is_tensor(known.value)):
        return leaf._replace(stacked=known.stacked)
    axes_of_one = known.value.ndim - known.stacked
    return leaf._replace(stacked=leaf.value.ndim > axes_of_one)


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
