"""Per-client gradients and differentiable updates for unchanged PyTorch models."""

from diffparams import methods, plot, updaters
from diffparams._clients.adapt import adapt
from diffparams._clients.client_grads import client_grads
from diffparams._clients.client_stats import ClientStats, client_stats
from diffparams._clients.evaluate import evaluate
from diffparams._clients.federated_round import Round, federated_round
from diffparams._clients.jacobian import jacobian
from diffparams._clients.maml import Tasks, maml
from diffparams._clients.results import ClientGrads
from diffparams._clients.sketch import Sketch
from diffparams._compile.function import compile
from diffparams._curvature.curvature import Curvature, curvature
from diffparams._curvature.kfac import KFAC
from diffparams._loops.pes import PES
from diffparams._loops.step_grads import iter_step_grads, step_grads
from diffparams._loops.training import Adapted, Record
from diffparams._loops.unroll import unroll
from diffparams._map.clients import clients
from diffparams._map.examples import examples
from diffparams._map.picking import put, take
from diffparams._map.plan import Plan
from diffparams._model.accumulate import accumulate
from diffparams._model.batches.micro_batches import micro_batches
from diffparams._model.batches.per_step import per_step
from diffparams._model.batches.shared import shared
from diffparams._model.batches.stacking import detach, ravel, stack, unstack
from diffparams._model.batches.steps import steps
from diffparams._model.gradient_verb import Gradient, gradient
from diffparams._model.model import Model, functional
from diffparams._model.taps.taps import Taps, tap
from diffparams._ops.low_rank import LowRank
from diffparams._tools.check.check import check
from diffparams._tools.check.report import Report
from diffparams._tools.explain import explain
from diffparams._tools.smoothness import smoothness
from diffparams.updaters._base import Updater

__version__ = "0.3.0"

__all__ = [
    "KFAC",
    "PES",
    "Adapted",
    "ClientGrads",
    "ClientStats",
    "Curvature",
    "Gradient",
    "LowRank",
    "Model",
    "Plan",
    "Record",
    "Report",
    "Round",
    "Sketch",
    "Taps",
    "Tasks",
    "Updater",
    "accumulate",
    "adapt",
    "check",
    "client_grads",
    "client_stats",
    "clients",
    "compile",
    "curvature",
    "detach",
    "evaluate",
    "examples",
    "explain",
    "federated_round",
    "functional",
    "gradient",
    "iter_step_grads",
    "jacobian",
    "maml",
    "methods",
    "micro_batches",
    "per_step",
    "plot",
    "put",
    "ravel",
    "shared",
    "smoothness",
    "stack",
    "step_grads",
    "steps",
    "take",
    "tap",
    "unroll",
    "unstack",
    "updaters",
]
