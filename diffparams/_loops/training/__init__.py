"""The inner loop that the verbs share: a gradient, then an update, for one model or a stack.

Make a state with `initial_state` or `initial_states`, and pass it to `train`.
"""

from diffparams._loops.training.factored import described
from diffparams._loops.training.history import History, Record
from diffparams._loops.training.in_place import can_use_factors
from diffparams._loops.training.recorder import Recorder, new_recorder
from diffparams._loops.training.records import (
    Adapted,
    InnerLoop,
    StepOutputs,
    TrainInputs,
    TrainState,
)
from diffparams._loops.training.results import alike, formed_state, model_and_state, when_read
from diffparams._loops.training.run import count_inner_steps, last_step, train
from diffparams._loops.training.start import initial_state, initial_states

__all__ = [
    "Adapted",
    "History",
    "InnerLoop",
    "Record",
    "Recorder",
    "StepOutputs",
    "TrainInputs",
    "TrainState",
    "alike",
    "can_use_factors",
    "count_inner_steps",
    "described",
    "formed_state",
    "initial_state",
    "initial_states",
    "last_step",
    "model_and_state",
    "new_recorder",
    "train",
    "when_read",
]
