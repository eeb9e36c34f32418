"""Mark data that holds one batch per step."""

from __future__ import annotations

from diffparams._utils.cells.shown import Shown
from diffparams._utils.pytrees import PyTree, record


@record
class PerStep(Shown):
    """The result of `per_step`."""

    batches: PyTree


def per_step(batches: PyTree) -> PerStep:
    """Mark a pytree as holding one batch for each step. Unmarked, every step would get all of it.

    The time axis comes first, or second after a client or task axis.

    Returns:
        A wrapper to pass as the batch of `adapt`, `maml` or `federated_round`.

    Example:
        >>> batches = dp.per_step(torch.randn(5, 8, 2))  # 5 steps of 8 examples
        >>> sgd = dp.updaters.SGD(0.1)
        >>> dp.adapt(lambda net, x: net(x).mean(), nn.Linear(2, 1), sgd, batches).losses.shape
        torch.Size([5])
    """
    if isinstance(batches, PerStep):
        return batches
    return PerStep(batches)
