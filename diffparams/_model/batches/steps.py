"""A batch for each step, of any shapes, from a sequence, a DataLoader or a function."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from diffparams._model import trees
from diffparams._model.batches import checks
from diffparams._model.batches.per_step import PerStep


@dataclasses.dataclass(frozen=True, eq=False)
class Listed:
    """Steps whose batches are at hand. It is a pytree of them."""

    batches: list[Any]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)


class Called:
    """Steps whose batches a function of the step's number makes, each when its turn comes."""

    def __init__(self, function: Callable[[int], Any], times: range) -> None:
        self.function, self.times = function, times

    def __len__(self) -> int:
        return len(self.times)

    def __iter__(self) -> Iterator[Any]:
        return (self.function(time) for time in self.times)


class Unread:
    """Steps from an iterable, which each call reads anew."""

    def __init__(self, source: Iterable[Any], length: int | None, epochs: int) -> None:
        self.source, self.length, self.epochs = source, length, epochs


Steps = Listed | Called | Unread


def steps(source: Any, *, length: int | None = None, epochs: int = 1) -> Steps:
    """Mark a source as giving one batch per step. The batches may differ in shape.

    Args:
        source: A sequence of batches, whose tensors are differentiated. Or a DataLoader or other
            iterable, which a call reads once per epoch before its first step, and keeps. Or a
            function of the step's number, which a method that replays calls again, and checks.
        length: How many steps to take in all; by default, every batch of every epoch. A function
            needs it.
        epochs: How often to go through the source.

    Returns:
        A wrapper to pass as the batch of a verb that trains, or as the `xs` of `unroll`.

    Example:
        >>> loader = torch.utils.data.DataLoader(torch.randn(10, 2), batch_size=4, shuffle=True)
        >>> batches, sgd = dp.steps(loader, epochs=2), dp.updaters.SGD(0.1)
        >>> dp.adapt(lambda net, x: net(x).mean(), nn.Linear(2, 1), sgd, batches).losses.shape
        torch.Size([6])
    """
    checks.check_count(length, "length", least=0)
    if epochs is None:
        raise TypeError("epochs must be an int, not None.")
    checks.check_count(epochs, "epochs", least=1)
    if isinstance(source, (Tensor, Mapping, str, bytes, PerStep)):
        raise TypeError(
            f"steps() takes a source of batches, not a {type(source).__name__}. For tensors with "
            "a time axis, use per_step()."
        )
    if isinstance(source, Dataset) and not isinstance(source, IterableDataset):
        raise TypeError("steps() takes batches, and a Dataset holds examples. Pass a DataLoader.")
    if isinstance(source, Sequence):
        return _listed(itertools.chain(*[source] * epochs), length)
    if isinstance(source, Iterator) and epochs > 1:
        raise ValueError(
            f"source is an iterator, which can be read once and not for {epochs} epochs. "
            "Pass the DataLoader itself, or a list."
        )
    if isinstance(source, Iterable):
        return Unread(source, length, epochs)
    if not callable(source):
        raise TypeError(
            "source must be a sequence of batches, a DataLoader or a function of the step's "
            f"number, not {type(source).__name__}."
        )
    if length is None or epochs != 1:
        raise ValueError("A function has no epochs and no end: pass steps(function, length=n).")
    return Called(source, range(length))


def read(batch: Any) -> Any:
    """`batch`, with `Unread` steps made `Listed`, and anything else as it is."""
    if not isinstance(batch, Unread):
        return batch
    epochs = itertools.chain.from_iterable(itertools.repeat(batch.source, batch.epochs))
    # A loader may fill one buffer again and again, and each tensor of its workers holds a file.
    found = _listed((trees.map_tensors(torch.clone, one) for one in epochs), batch.length)
    if not found and batch.length is None and isinstance(batch.source, Iterator):
        raise ValueError(
            "steps() got an iterator that is used up. Pass a list or a DataLoader, which every "
            "call can read."
        )
    return found


def read_whole(batch: Any) -> Any:
    """`read`, for the verbs over clients, which take even a function's batches apart."""
    if isinstance(batch, Called):
        batch = Unread(batch, None, 1)
    return read(batch)


def count_steps(batch: Listed | Called, name: str, expected: int | None, option: str) -> int:
    """The number of steps, which must be the `expected` value of the verb's `option`, if any."""
    if expected not in (None, len(batch)):
        raise ValueError(
            f"{name} has {len(batch)} steps but the argument {option} is {expected}. Leave it out, "
            f"and pass steps(source, length={expected})."
        )
    return len(batch)


def _listed(batches: Iterable[Any], length: int | None) -> Listed:
    found = list(itertools.islice(batches, length))
    if length is not None and len(found) < length:
        raise ValueError(
            f"steps() has length={length}, but its source ended after {len(found)} batches. "
            "Pass more epochs, or a smaller length."
        )
    return Listed(found)
