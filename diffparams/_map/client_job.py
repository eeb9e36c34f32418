"""`Job`: the arguments of a verb over clients, as the planner and the map see them."""

from __future__ import annotations

import enum
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._model.batches.rows import Positions
from diffparams._model.gradient import Objective
from diffparams._model.model import Model, bases_of, spec_of
from diffparams._utils.pytrees import PyTree

NO_CLIENTS: PyTree = []
"""The batches of a process that has no clients, which is an error unless others have some."""


class Purpose(enum.Enum):
    """What a verb does with each client."""

    EVALUATE = enum.auto()
    """It runs a function, and takes no gradient."""
    GRADIENT = enum.auto()
    """It takes one gradient."""
    TRAIN = enum.auto()
    """It takes steps, after which the client has its own weights."""
    ADAPT_AND_SCORE = enum.auto()
    """It takes steps on the first of a pair of batches, and scores the second."""


class Options(NamedTuple):
    """The arguments that change a call's cost, and never its value."""

    vmap: bool | None = None
    chunk_size: int | None = None
    compile: bool = False
    progress: bool = False


class InnerSteps(NamedTuple):
    """What the planner must know of the steps that each client takes.

    Attributes:
        length: Their number, if it is the same for all clients.
        vmap_inside: Whether `vmap` and `compile` apply to each step, and not to the whole loop.
        in_stages: Whether clients with unequal steps may take those of one shape together.
        dense_because: Why no weight can stay factored through the steps, if none can.
        dense_slots: The parameters whose update is not a sum of multiples of gradients.
        replayed: Whether the steps run again in the backward pass, from carries of one size.
    """

    length: int | None = None
    vmap_inside: bool = False
    in_stages: bool = False
    dense_because: str | None = None
    dense_slots: frozenset[int] = frozenset()
    replayed: bool = False


class ClientCount(NamedTuple):
    """A number of clients, and the name of the argument that says so."""

    length: int
    source: str


class Job(NamedTuple):
    """One call of a verb over clients or tasks.

    Attributes:
        batches: A pytree with the clients along axis 0, or `clients(...)`.
        extras: Any further pytree with a client axis, such as weights or updater states.
        expected: The number of clients, unless it takes reading a generator. The checks fill it in.
        subset: The positions of the clients that are to run, if not all are.
        factoring_obstacle: Why the gradients cannot stay factored, if the verb knows of a reason.
        graphs_per_chunk: If each chunk is differentiated and then freed, how many forward passes'
            graphs it holds until then.
        allows_native: Whether one client's program could give that client's whole result.
        refuses_data_grad: Whether a generator's batch that requires grad is an error, because the
            caller has gradients on and the job keeps no graph.
        unit: What messages call the clients. The checks fill it in.
    """

    purpose: Purpose
    objective: Objective
    model: Model
    batches: PyTree
    client_args: tuple[PyTree, ...] = ()
    options: Options = Options()
    extras: PyTree = None
    expected: ClientCount | None = None
    subset: Positions | None = None
    steps: InnerSteps = InnerSteps()
    factoring_obstacle: str | None = None
    graphs_per_chunk: int | None = None
    allows_native: bool = False
    refuses_data_grad: bool = False
    unit: str = "clients"

    @property
    def client_count(self) -> int | None:
        """The number of clients, or None if a generator has yet to show it."""
        return None if self.expected is None else self.expected.length

    @property
    def trains(self) -> bool:
        """Whether the clients take steps."""
        return self.purpose in (Purpose.TRAIN, Purpose.ADAPT_AND_SCORE)

    @property
    def templates(self) -> list[Tensor]:
        """For each trainable parameter, a tensor with one client's shape, dtype and device."""
        templates = []
        spec = spec_of(self.model)
        for param, shape in zip(bases_of(self.model)[spec.params], spec.shapes, strict=False):
            if param.ndim == len(shape):
                templates.append(param)
            elif len(param) > 0:
                templates.append(param[0])
            else:
                templates.append(param.new_zeros(shape))
        return templates

    @property
    def user_objects(self) -> list[object]:
        """The objects whose state a trial run of the loss could change."""
        return [self.objective.loss, self.objective.args, spec_of(self.model)]

    @property
    def device(self) -> torch.device:
        """The model's device."""
        return bases_of(self.model)[0].device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the model's first tensor."""
        return bases_of(self.model)[0].dtype

    @property
    def is_on_cpu(self) -> bool:
        """Whether the model is on the CPU."""
        return bases_of(self.model)[0].is_cpu

    @property
    def weight_count(self) -> int:
        """How many numbers one client's parameters have, the frozen ones included."""
        spec = spec_of(self.model)
        return sum(shape.numel() for shape in spec.shapes[: spec.frozen.stop])

    @property
    def trainable_bytes(self) -> int:
        """The size of one client's trainable parameters."""
        spec = spec_of(self.model)
        return sum(shape.numel() for shape in spec.shapes[spec.params]) * self.dtype.itemsize
