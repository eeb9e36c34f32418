"""A backward pass that leaves the gradients of linear maps, convolutions and lookups factored."""

from diffparams._model.factoring.listener import FactorListener
from diffparams._model.factoring.probe import TermProbe
from diffparams._model.factoring.recorder import FactorRecorder

__all__ = ["FactorListener", "FactorRecorder", "TermProbe"]
