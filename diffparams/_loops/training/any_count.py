"""A compiled training step for a stack whose number of clients changes, as from stage to stage.

A small model on a CPU has one client's program, which a native loop runs for any number. Otherwise
copies of a client fill the stack up to one of a few sizes, so no graph may be kept.
"""

from __future__ import annotations

import contextlib

from diffparams._compile.function import compiled
from diffparams._loops.step_checks import pure_step
from diffparams._loops.training.records import InnerLoop, StepOutputs, TrainInputs, TrainState
from diffparams._loops.training.step import vmapped_training_step
from diffparams._map import native
from diffparams._model import trees
from diffparams._model.batches import checks, rows
from diffparams._model.model import Model
from diffparams._utils.fallbacks import Unsupported
from diffparams._utils.pytrees import PyTree

_GROWTH = 4
"""Each size that gets a program is so many times the one before."""


def compiled_training_step(
    states: TrainState, batches: PyTree, inputs: TrainInputs, inner_loop: InnerLoop
) -> tuple[TrainState, StepOutputs]:
    """Take `vmapped_training_step` by a program that serves other numbers of clients too."""
    if inputs.updater is None and native.suits_model(inputs.model):
        # After an error, the other program leads to the uncompiled step, which explains it.
        with contextlib.suppress(Unsupported):
            own = (states, batches, inputs.client_args)
            result = native.run_stacked(
                _step_of_one, (own, inputs.model, inner_loop), checks.TRAINING_STEP
            )
            if result is not None:
                return result

    count = len(trees.tensors_in(batches)[0])
    size = _GROWTH
    while size < count:
        size *= _GROWTH
    if size > count:
        positions = rows.with_copies(count, size - count)
        states, batches, inputs = rows.select((states, batches, inputs), positions)
    arguments = (states, batches, vmapped_training_step, (inputs, inner_loop))
    return rows.select(compiled(pure_step, *arguments, name=checks.TRAINING_STEP), range(count))


def _step_of_one(own: PyTree, model: Model, inner_loop: InnerLoop) -> PyTree:
    states, batches, client_args = own
    inputs = TrainInputs(model=model, batch=None, client_args=client_args)
    return pure_step(states, batches, vmapped_training_step, (inputs, inner_loop))
