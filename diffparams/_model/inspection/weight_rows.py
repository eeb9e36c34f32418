"""Count the rows that each weight is applied to, which are the rank of its gradient.

The loss runs once on factored weights under `vmap`. So the code that will keep a weight factored is
also the code that says whether it can.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._model import binding, loss_io, trees
from diffparams._model.inspection.plain_run import LossCall, PlainCall
from diffparams._model.inspection.trial import inspect, job_key, source_of
from diffparams._model.model import Model, spec_of
from diffparams._model.vectorise import vmapped
from diffparams._ops.factored import Change
from diffparams._ops.uses import Lookup, Use
from diffparams._torch import engine, functorch
from diffparams._utils import call_context, recording
from diffparams._utils.cache import Cache
from diffparams._utils.fallbacks import Unsupported
from diffparams._utils.pytrees import PyTree


class WeightRows(NamedTuple):
    """The rows that one forward pass has `mapped` by a weight, and `looked_up` in it."""

    mapped: int
    looked_up: int


_known: Cache[Mapping[int, WeightRows]] = Cache(maxsize=4096)


def weight_rows(
    loss: Callable[..., object],
    model: Model,
    args: tuple[PyTree, ...],
    shapes: Sequence[torch.Size],
    sample: Callable[[], LossCall],
    *,
    slots: tuple[int, ...],
) -> Mapping[int, WeightRows]:
    """Return the rows of those weights at `slots` that the loss does not need formed.

    Args:
        args, shapes: As in `profile`.
        sample: Returns one client's call, if a trial is needed.
    """
    job = (job_key(loss, model, args), source_of(spec_of(model)), engine.any_autocast())
    key = (job, slots, *shapes)
    rows = _known.get(key)
    if rows is not None:
        return rows
    if call_context.is_tracing():
        # A compiled function has been tried on real tensors before.
        return {}
    call = sample()
    rows = {}
    if not inspect(call).reads_graph:
        rows = recording.recordable(_count, call, slots)
    _known[key] = rows
    return rows


@recording.unrecorded
def _count(call: LossCall, slots: tuple[int, ...]) -> Mapping[int, WeightRows]:
    counter = _RowCounter(slots)
    with functorch.aside(), torch.enable_grad():
        plain = PlainCall.for_client(call, 0)
        batch = trees.map_tensors(lambda tensor: tensor.detach()[None], plain.batch)

        def run(inputs: tuple[PyTree, Tensor]) -> None:
            client_batch, _ = inputs
            binding.run(
                plain.spec,
                plain.tensors,
                loss_io.call_maker(plain.loss, client_batch, plain.args, always_copy_batch=True),
                passes=2,
                around=counter.restarted,
                changes=dict.fromkeys(slots, Change()),
                listener=counter,
            )

        effects = plain.side_effects()
        try:
            with effects.watching():
                # A batch need not have a tensor.
                vmapped(run, (batch, torch.empty(1, device="cpu")))
        except Unsupported:
            return {}
        finally:
            effects.undo()
    return counter.rows()


class _RowCounter:
    """The `UseListener` of the trial."""

    def __init__(self, slots: Collection[int]) -> None:
        self.slots = slots
        self.restarted()

    def restarted(self) -> binding.Context:
        """Forget all uses, since the loss is about to start."""
        self._mapped: collections.Counter[int] = collections.Counter()
        self._looked_up: collections.Counter[int] = collections.Counter()
        self._formed: set[int] = set()
        return contextlib.nullcontext()

    def add_use(self, use: Use, output: Tensor) -> None:
        counts = self._looked_up if isinstance(use.op, Lookup) else self._mapped
        counts[use.slot] += use.input.shape[0]

    def add_formed(self, slot: int, weight: Tensor) -> None:
        self._formed.add(slot)

    def rows(self) -> dict[int, WeightRows]:
        """Return the rows of the weights that were never formed."""
        return {
            slot: WeightRows(mapped=self._mapped[slot], looked_up=self._looked_up[slot])
            for slot in self.slots
            if slot not in self._formed
        }
