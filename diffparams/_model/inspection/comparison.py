"""Compare what a faster path gave for a client with that client's run in plain torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._model.inspection.plain_run import PlainRun
from diffparams._torch import engine, samples
from diffparams._utils import numerics

_COMPARED_ENTRIES = 2**12
"""About so many entries of each parameter's gradient are compared."""


class LossResult(NamedTuple):
    """What a run of the loss gave, under whatever transforms are active.

    Attributes:
        outputs: The tensors that it returned, or just the first of them, which is the loss.
        grads: Returns the gradient by each trainable parameter, None if it is unused, for the
            client that it is given or for all. It is itself None if no gradient was taken.
    """

    outputs: Sequence[Tensor]
    grads: Callable[[int], Iterable[Tensor | None]] | None = None


def agrees(result: LossResult, client: int, plain: PlainRun) -> bool | None:
    """Return whether `client` has the results of `plain`, or None if those are not finite.

    The caller has stepped `functorch.aside`.
    """
    with torch.no_grad(), engine.without_autocast():
        pairs = []
        for output, plain_output in zip(result.outputs, plain.outputs, strict=False):
            if output.shape != plain_output.shape:
                return False
            expected = _entries(plain_output, 0)
            # Masked logits, say, are infinite in part.
            is_finite = expected.isfinite()
            if is_finite.any():
                pairs.append((_entries(output, client)[is_finite], expected[is_finite]))
        if not pairs:
            return None

        scale = max(1.0, float(pairs[0][1].abs().max()))
        if result.grads is not None:
            actual, expected = _gradient_entries(result.grads(client), client, plain.grads)
            if not expected.isfinite().all():
                return None
            pairs.append((actual, expected))

        for actual, expected in pairs:
            eps = plain.seen.epsilon
            if not numerics.close(actual, expected, same_kernels=False, scale=scale, eps=eps):
                return False
    return True


def _gradient_entries(
    grads: Iterable[Tensor | None], client: int, plain_grads: Sequence[Tensor | None]
) -> tuple[Tensor, Tensor]:
    """Return the same entries of both gradients as two vectors. An absent gradient is zero."""
    actual = [torch.zeros(1, dtype=torch.float64, device="cpu")]
    expected = list(actual)
    for grad, plain_grad in zip(grads, plain_grads, strict=True):
        if grad is not None:
            actual.append(_entries(grad, client))
        if plain_grad is not None:
            expected.append(_entries(plain_grad, 0))
        if len(actual) < len(expected):
            actual.append(torch.zeros_like(expected[-1]))
        elif len(expected) < len(actual):
            expected.append(torch.zeros_like(actual[-1]))
    return torch.cat(actual), torch.cat(expected)


def _entries(tensor: Tensor, client: int) -> Tensor:
    flat = samples.sample_at(tensor, client).to_dense().flatten()
    # An odd stride does not stay in the same columns of a matrix whose width is a power of two.
    stride = (len(flat) // _COMPARED_ENTRIES) | 1
    dtype = torch.complex128 if flat.is_complex() else torch.float64
    return flat[::stride].cpu().to(dtype)
