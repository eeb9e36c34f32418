"""A batch for each step, of any shapes, from a sequence, a DataLoader or a function."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from diffparams._model import trees
from diffparams._model.batches import checks
from diffparams._model.batches.per_step import PerStep
from diffparams._utils.pytrees import PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class ListedSteps:
    """Steps whose batches are at hand. It is a pytree of them."""

    batches: list[PyTree]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[PyTree]:
        return iter(self.batches)


class CalledSteps:
    """Steps whose batches a function of the step's number makes, each when its turn comes."""

    def __init__(self, function: Callable[[int], PyTree], times: range) -> None:
        self.function = function
        self.times = times

    def __len__(self) -> int:
        return len(self.times)

    def __iter__(self) -> Iterator[PyTree]:
        return (self.function(time) for time in self.times)


class UnreadSteps:
    """Steps from an iterable, which each call reads anew."""

    def __init__(self, source: Iterable[PyTree], length: int | None, epochs: int) -> None:
        self.source = source
        self.length = length
        self.epochs = epochs


Steps = ListedSteps | CalledSteps | UnreadSteps


def steps(
    source: Iterable[PyTree] | Callable[[int], PyTree],
    *,
    length: int | None = None,
    epochs: int = 1,
) -> Steps:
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
        return _listed(_repeated(source, epochs), length)
    if isinstance(source, Iterator) and epochs > 1:
        raise ValueError(
            f"source is an iterator, which can be read once and not for {epochs} epochs. "
            "Pass the DataLoader itself, or a list."
        )
    if isinstance(source, Iterable):
        return UnreadSteps(source, length, epochs)
    if not callable(source):
        raise TypeError(
            "source must be a sequence of batches, a DataLoader or a function of the step's "
            f"number, not {type(source).__name__}."
        )
    if length is None or epochs != 1:
        raise ValueError("A function has no epochs and no end: pass steps(function, length=n).")
    return CalledSteps(source, range(length))


def read(batch: PyTree) -> PyTree:
    """Read `UnreadSteps` steps into `ListedSteps` ones. Return any other batch as it is."""
    if not isinstance(batch, UnreadSteps):
        return batch
    # A loader may fill one buffer again and again, and each tensor of its workers holds a file.
    copies = (trees.map_tensors(torch.clone, one) for one in _repeated(batch.source, batch.epochs))
    listed = _listed(copies, batch.length)
    if not listed and batch.length is None and isinstance(batch.source, Iterator):
        raise ValueError(
            "steps() got an iterator that is used up. Pass a list or a DataLoader, which every "
            "call can read."
        )
    return listed


def read_whole(batch: PyTree) -> PyTree:
    """Do as `read`, and also make all batches of a function, so that they can be split up."""
    if isinstance(batch, CalledSteps):
        batch = UnreadSteps(batch, length=None, epochs=1)
    return read(batch)


def count_steps(
    batch: ListedSteps | CalledSteps, name: str, expected: int | None, option: str
) -> int:
    """Return the number of steps. It must equal `expected`, the verb's `option`, if that is set."""
    if expected not in (None, len(batch)):
        raise ValueError(
            f"{name} has {len(batch)} steps but the argument {option} is {expected}. Leave it out, "
            f"and pass steps(source, length={expected})."
        )
    return len(batch)


def _repeated(source: Iterable[PyTree], epochs: int) -> Iterator[PyTree]:
    for _ in range(epochs):
        yield from source


def _listed(batches: Iterable[PyTree], length: int | None) -> ListedSteps:
    taken = list(itertools.islice(batches, length))
    if length is not None and len(taken) < length:
        raise ValueError(
            f"steps() has length={length}, but its source ended after {len(taken)} batches. "
            "Pass more epochs, or a smaller length."
        )
    return ListedSteps(taken)
