"""What must be prepared before some code starts, as it is too late when the code gets there."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True)
class Needs:
    """What a loss needs beyond a copy of the module. Each need has a cost, so most have none.

    Attributes:
        inner_gradient: It calls `torch.autograd.grad`, which under `vmap` works only inside a
            level of `torch.func.vjp`.
        second_order: It calls that with `create_graph=True`, so the ops before that call must be
            ones that have a second derivative.
        copied_batch: It writes to its batch or differentiates by it, which a transform allows only
            for a copy that is made inside.
        per_client_state: It writes one client's values to a buffer or a tensor attribute, so under
            `vmap` each client needs a copy of those.
        per_client_new: It writes one client's values to a tensor that it creates, such as the
            result of `torch.zeros`, so under `vmap` each client needs a copy of those too.
        formed_weights: It needs a weight itself, or reads the graph, so that no weight can be kept
            as factors.
    """

    inner_gradient: bool = False
    second_order: bool = False
    copied_batch: bool = False
    per_client_state: bool = False
    per_client_new: bool = False
    formed_weights: bool = False

    def union(self, other: Needs) -> Needs:
        """Return the needs that either record has."""
        return Needs(**{name: need or getattr(other, name) for name, need in vars(self).items()})


NO_NEEDS = Needs()
