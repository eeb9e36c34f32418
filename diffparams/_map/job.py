"""A checked call of a verb over clients or tasks, which is what the planner is asked about."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from diffparams._map.distributed.joint import Joint
from diffparams._model.gradient import Objective
from diffparams._model.model import Model, parts


class Options(NamedTuple):
    """The arguments that change a call's cost, and never its value."""

    vmap: bool | None = None
    chunk_size: int | None = None
    compile: bool = False
    progress: bool = False


class Demand(NamedTuple):
    """What a verb does with each client.

    Attributes:
        trains: Whether it takes steps, and so soon has weights of its own.
        scores: Whether each batch is a pair, of whose parts the second is scored at the end.
        unfactored: Why the gradients cannot stay factored, if the verb knows of a reason.
        by_step: Whether `vmap` and `compile` go inside the loop over the steps, and not around it.
        in_stages: Whether clients with unequal steps can take those of one shape together.
        graphs: If each chunk is differentiated and then freed, how many passes' graphs it holds.
        differentiates: Whether it takes a gradient at all.
        alone: If a program for one client could give that client's whole result, its steps.
        by_programs: Whether the backward pass of compiled steps is that of their programs alone.
    """

    trains: bool = False
    scores: bool = False
    unfactored: str | None = None
    by_step: bool = False
    in_stages: bool = False
    graphs: int | None = None
    differentiates: bool = True
    alone: int | None = None
    by_programs: bool = True


class Job(NamedTuple):
    """The arguments that all verbs over clients have.

    Attributes:
        batches: A pytree with the clients along axis 0, or `clients(...)`.
        expected: The number of clients, if it is known, and the argument that says so.
        joint: With `group=`, the call that the ranks make together.
        updaters: A stack of updaters, if each client has its own.
        only: The clients that are to run, if not all are.
    """

    objective: Objective
    model: Model
    batches: Any
    client_args: tuple[Any, ...]
    options: Options
    expected: tuple[int, str] | None
    joint: Joint | None = None
    demand: Demand = Demand()
    updaters: Model | None = None
    only: Sequence[int] | None = None

    @property
    def is_idle(self) -> bool:
        """Whether this process has no clients."""
        return self.expected is not None and not self.expected[0]

    @property
    def templates(self) -> list[Tensor]:
        """For each parameter, a tensor with the shape, dtype and device of one client's."""
        module_spec, tensors = parts(self.model)
        pairs = zip(tensors[module_spec.params], module_spec.shapes, strict=False)
        return [param[0] if param.ndim > len(shape) else param for param, shape in pairs]

    @property
    def like(self) -> Tensor:
        """A tensor with the model's dtype and device."""
        return parts(self.model)[1][0]
