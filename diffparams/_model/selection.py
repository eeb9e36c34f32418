"""`only=`: a Model whose `params` are just the chosen parameters.

A verb narrows its model on entry, and from there on treats the other parameters as it treats frozen
ones. Those keep their graph, and so still get a meta-gradient. A Model that goes back to the user
is widened again.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TypeAlias, TypeVar

from diffparams._model import patterns, sharing
from diffparams._model.model import (
    Model,
    bases_of,
    did_you_mean,
    spec_of,
    unformed,
)
from diffparams._model.module_spec import ModuleSpec

Only: TypeAlias = str | Iterable[str] | None
"""A parameter's name, a glob pattern, or several of those. None means all that are trainable."""
Item = TypeVar("Item")

_MOST_SELECTIONS_KEPT = 16


def narrowed(model: Model, only: Only) -> Model:
    """Return the model with the parameters that `only` picks as its `params`."""
    if only is None:
        return model
    spec = spec_of(model)
    keys = _as_keys(only)
    narrow = spec.narrowings.get(keys)
    if narrow is None:
        narrow = _narrow_spec(spec, _chosen_names(spec, keys))
        if len(spec.narrowings) >= _MOST_SELECTIONS_KEPT:
            spec.narrowings.clear()
        spec.narrowings[keys] = narrow
    bases, changes = unformed(model)
    changes = {narrow.slots[spec.names[slot]]: change for slot, change in changes.items()}
    return Model(narrow, _reordered(bases, spec, narrow), changes)


def widened(result: Model, original: Model) -> Model:
    """Return a `result` that was made from a narrowed model, in the form of the `original`.

    The trainable parameters that were left out are copied, since an optimiser may step the module.
    """
    narrow = spec_of(result)
    spec = spec_of(original)
    tensors, changes = unformed(result)
    if narrow.param_names == spec.param_names:
        return Model(spec, tensors, changes)
    tensors = list(tensors)
    left_out = slice(narrow.params.stop, narrow.trainable_count)
    tensors[left_out] = sharing.copy_if_shared(tensors[left_out], bases_of(original)[spec.params])
    changes = {spec.slots[narrow.names[slot]]: change for slot, change in changes.items()}
    return Model(spec, _reordered(tensors, narrow, spec), changes)


def _as_keys(only: object) -> tuple[str, ...]:
    if isinstance(only, str):
        return (only,)
    keys = tuple(only) if isinstance(only, Iterable) else (only,)
    for key in keys:
        if not isinstance(key, str):
            raise TypeError(
                "only takes the names of parameters, or patterns such as 'head.*', and not a "
                f"{type(key).__name__}."
            )
    if not keys:
        raise ValueError("only is empty, so there is nothing to differentiate by.")
    return keys


def _chosen_names(spec: ModuleSpec, keys: Sequence[str]) -> set[str]:
    """Return what the `keys` pick. Only an exact name can pick a frozen parameter."""
    parameters = dict.fromkeys(spec.names[: spec.frozen.stop])
    chosen = set()
    for key in keys:
        matches = [key] if key in parameters else patterns.matching(key, spec.param_names)
        if not matches:
            raise ValueError(
                f"only has {key!r}, which matches no trainable parameter of {spec.class_name}. "
                + _hint(spec, key)
            )
        chosen.update(matches)
    return chosen


def _hint(spec: ModuleSpec, key: str) -> str:
    frozen = patterns.matching(key, spec.names[spec.frozen])
    if frozen:
        return f"To pick a frozen one, such as {frozen[0]!r}, give its exact name."
    tied = patterns.matching(key, spec.aliases)
    if tied:
        return f"{tied[0]!r} is tied to {spec.aliases[tied[0]]!r}: use that name."
    if patterns.matching(f"{key}.*", spec.param_names):
        return f"For all of that module's parameters, write '{key}.*'."
    return did_you_mean(key, spec.param_names)


def _narrow_spec(spec: ModuleSpec, chosen: set[str]) -> ModuleSpec:
    """Renumber the parameters: the `chosen` ones, the other trainable ones, and the frozen ones."""
    slots = [index for part in spec.parts for index in part.params.values() if index is not None]
    picked = [index for index in dict.fromkeys(slots) if spec.names[index] in chosen]
    others = [index for index in range(spec.frozen.stop) if spec.names[index] not in chosen]
    order = [*picked, *others]
    new_indices = {old: new for new, old in enumerate(order)}

    def renumbered(index: int) -> int:
        return new_indices.get(index, index)

    def in_order(items: Sequence[Item]) -> list[Item]:
        return [*(items[index] for index in order), *items[len(order) :]]

    parts = []
    for part in spec.parts:
        present = {name: index for name, index in part.params.items() if index is not None}
        params = part.params | {name: renumbered(index) for name, index in present.items()}
        thawed = {name for name, index in present.items() if spec.names[index] in chosen}
        parts.append(part._replace(params=params, trainable=part.trainable | thawed))
    overlaps = [sorted(map(renumbered, pair)) for pair in spec.overlaps]
    return dataclasses.replace(
        spec,
        parts=parts,
        names=in_order(spec.names),
        shapes=in_order(spec.shapes),
        originals={key: (renumbered(i), value) for key, (i, value) in spec.originals.items()},
        params=slice(0, len(picked)),
        frozen=slice(len(picked), spec.frozen.stop),
        left_out=sum(index < spec.trainable_count for index in others),
        kinds=in_order(spec.kinds),
        sources=in_order(spec.sources) if spec.sources else (),
        overlaps=[(first, second) for first, second in overlaps],
        pins=(),
    )


def _reordered(tensors: Sequence[Item], old: ModuleSpec, new: ModuleSpec) -> list[Item]:
    """Return the `tensors` of a model with the spec `old` in the order of the spec `new`."""
    count = old.frozen.stop
    return [*(tensors[old.slots[name]] for name in new.names[:count]), *tensors[count:]]
