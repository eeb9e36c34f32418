"""One batch in pieces, for a step that accumulates gradients."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
import operator
from collections.abc import Iterable, Mapping

from torch import Tensor

from diffparams._model import trees
from diffparams._model.batches.per_step import PerStep
from diffparams._model.batches.steps import ListedSteps, Steps
from diffparams._torch import functorch
from diffparams._utils.pytrees import PyTree

_ONLY_PLAIN_PIECES = (
    "The pieces of micro_batches() are plain batches. For several steps, write "
    "steps([micro_batches(...), ...])."
)


@dataclasses.dataclass(frozen=True, eq=False)
class MicroBatches:
    """The result of `micro_batches`. It is a pytree of its pieces and of their weights."""

    pieces: tuple[PyTree, ...]
    shares: tuple[float | Tensor, ...]
    """The weights, which sum to one."""


def micro_batches(
    batches: Iterable[PyTree], *, weights: Iterable[float | Tensor] | None = None
) -> MicroBatches:
    """Mark some batches as the pieces of one, whose loss is the weighted mean of theirs.

    One piece's activations exist at a time, in a backward pass through the step too. Buffers pass
    from piece to piece, as in a loop that accumulates gradients. An `aux` becomes a list, with an
    entry for each piece.

    Args:
        batches: The pieces.
        weights: A number or 0-d tensor for each piece, such as its count of examples or of tokens.
            They are normalised. Without them, the pieces must have equal shapes.

    Returns:
        A wrapper that goes wherever one batch does.

    Example:
        >>> x, net = torch.randn(5, 2), nn.Linear(2, 1)
        >>> def loss(net, x):
        ...     return net(x).square().mean()
        >>> pieces = dp.micro_batches(x.split(3), weights=[3, 2])
        >>> torch.allclose(dp.gradient(loss, net, pieces).loss, loss(net, x))
        True
    """
    if isinstance(batches, (Tensor, Mapping, str)) or not isinstance(batches, Iterable):
        raise TypeError(
            f"micro_batches() takes a sequence of batches, not a {type(batches).__name__}. "
            "Split the batch first, as in x.split(size)."
        )
    if isinstance(batches, Steps):
        raise TypeError(_ONLY_PLAIN_PIECES)
    pieces = tuple(batches)
    if not pieces:
        raise ValueError("micro_batches() got no batches, and needs at least one.")
    if any(isinstance(piece, Steps | PerStep | MicroBatches) for piece in pieces):
        raise TypeError(_ONLY_PLAIN_PIECES)
    if weights is None:
        _check_equal(pieces)
        weights = [1] * len(pieces)
    return MicroBatches(pieces, _shares(weights, len(pieces)))


def has_pieces(batch: PyTree) -> bool:
    """Return whether a batch, or that of any of its steps, is `micro_batches`."""
    if isinstance(batch, ListedSteps):
        return any(isinstance(step_batch, MicroBatches) for step_batch in batch)
    if isinstance(batch, PerStep):
        batch = batch.batches
    return isinstance(batch, MicroBatches)


def _check_equal(pieces: tuple[PyTree, ...]) -> None:
    first = _shapes(pieces[0])
    for index, piece in enumerate(pieces):
        shapes = _shapes(piece)
        if shapes != first:
            raise ValueError(
                f"micro_batches() got pieces of unequal length: batches[{index}] has the shapes "
                f"{shapes} and batches[0] has {first}, so the mean of their losses would not be "
                "the batch's. Pass weights=, with each piece's count of examples or of tokens."
            )


def _shapes(piece: PyTree) -> list[tuple[int, ...]]:
    tensors, _ = trees.split(piece)
    return [tuple(tensor.shape) for tensor in tensors]


def _shares(weights: object, count: int) -> tuple[float | Tensor, ...]:
    """Check the weights of `count` pieces, and scale them to a sum of one."""
    if not isinstance(weights, Iterable) or getattr(weights, "ndim", 1) == 0:
        raise TypeError(f"weights must have an entry for each piece, but is {weights!r}.")
    values = [_weight(weight) for weight in weights]
    if len(values) != count:
        raise ValueError(f"micro_batches() got {len(values)} weights for {count} pieces.")

    total = sum(values)
    rule = "The weights of micro_batches() must be finite, at least 0 and not all 0."
    conditions = [total > 0, total < math.inf, *(value >= 0 for value in values)]
    is_valid = functools.reduce(operator.and_, conditions)
    if isinstance(is_valid, Tensor):
        functorch.assert_all(is_valid, rule)
    elif not is_valid:
        raise ValueError(f"{rule} They are {values}.")
    return tuple(value / total for value in values)


def _weight(weight: object) -> float | Tensor:
    if isinstance(weight, numbers.Real):
        return float(weight)
    if not isinstance(weight, Tensor) or weight.ndim or weight.is_complex():
        raise TypeError(f"Each weight must be a number or a real 0-d tensor, not {weight!r:.60}.")
    if weight.is_floating_point() or weight.is_mps:
        return weight
    # Counts would divide in the default dtype, which may be narrower than the loss's.
    return weight.double()
