"""Find and name the clients whose results are NaN or infinite."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from diffparams._utils.numerics import is_readable, wide_dtype

_MOST_CLIENTS_NAMED = 8


def finite_rows(stacks: Iterable[Tensor]) -> Tensor:
    """Return, for each client, whether its row of every tensor in `stacks` is finite."""
    sums = []
    for stack in stacks:
        rows = stack.detach().reshape(len(stack), stack.shape[1:].numel())
        # A sum is finite only if its terms are, and is several times quicker than `isfinite`.
        sums.append(rows.sum(1, dtype=wide_dtype(rows.dtype)))
    return torch.stack(sums).isfinite().all(0)


def all_finite(tensors: Iterable[Tensor]) -> bool:
    """Return whether no value of `tensors` is known to be NaN or infinite."""
    finite = finite_rows(tensor[None] for tensor in tensors)
    return not is_readable(finite) or bool(finite)


def check_finite(finite: Tensor, weights: Tensor | None, what: str) -> None:
    """Raise if a client whose weight is not zero is not `finite`. `what` names its result."""
    if not is_readable(finite) or finite.all():
        return
    spoiled = ~finite
    if weights is not None:
        spoiled = spoiled & (weights != 0)
    if is_readable(spoiled) and spoiled.any():
        raise ValueError(
            f"The {what} is NaN or infinite for {name_clients(spoiled)}, and would spoil the sum "
            "over clients. Check that data; a weight of 0 leaves a client out."
        )


def check_policy(nonfinite: object) -> None:
    """Refuse an unknown value of the option `nonfinite`."""
    if nonfinite not in ("raise", "drop"):
        raise ValueError(f'nonfinite must be "raise" or "drop", not {nonfinite!r}.')


def check_some_kept(kept_weight: Tensor, dropped: Tensor, what: str) -> None:
    """Raise if clients were `dropped`, and the others have no weight. `what` names their result."""
    if is_readable(kept_weight) and kept_weight == 0 and dropped.any():
        raise ValueError(
            f"Every client with a weight was dropped: the {what} is NaN or infinite for "
            f"{name_clients(dropped)}. Check their data, or lower the learning rate."
        )


def name_clients(chosen: Tensor) -> str:
    """List the first few clients for which the boolean vector `chosen` is true, for an error."""
    positions = [position for position, flag in enumerate(chosen.tolist()) if flag]
    text = ", ".join(f"client {position}" for position in positions[:_MOST_CLIENTS_NAMED])
    if len(positions) > _MOST_CLIENTS_NAMED:
        text += f" and {len(positions) - _MOST_CLIENTS_NAMED} more"
    return text
