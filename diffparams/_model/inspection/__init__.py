"""The trial run that tells what a loss needs, how large it is, and whether `vmap` gets it right."""

from diffparams._model.inspection.comparison import LossResult
from diffparams._model.inspection.effects import without_effects
from diffparams._model.inspection.function_trial import FunctionTrial
from diffparams._model.inspection.plain_run import LossCall
from diffparams._model.inspection.sizes import LinearMap, Profile
from diffparams._model.inspection.trial import Computed, Inspection, inspect, profile
from diffparams._model.inspection.weight_rows import WeightRows, weight_rows

__all__ = [
    "Computed",
    "FunctionTrial",
    "Inspection",
    "LinearMap",
    "LossCall",
    "LossResult",
    "Profile",
    "WeightRows",
    "inspect",
    "profile",
    "weight_rows",
    "without_effects",
]
