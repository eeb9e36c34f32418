"""Per-client gradients and differentiable updates for unchanged PyTorch models."""

import gc as _gc

# These imports make no garbage, but enough objects to set off a collection over all of torch's.
_collecting = _gc.isenabled()
_gc.disable()
try:
    from diffparams import methods, plot, updaters
    from diffparams._clients.batches import clients
    from diffparams._clients.grads import client_grads
    from diffparams._clients.results import ClientGrads
    from diffparams._clients.stats import ClientStats, client_stats
    from diffparams._compile.function import compile
    from diffparams._core.accumulate import accumulate
    from diffparams._core.model import Model, functional
    from diffparams._core.per_step import per_step
    from diffparams._core.stacking import detach, ravel, stack, unstack
    from diffparams._curvature.kfac import KFAC
    from diffparams._recipes.adapt import adapt
    from diffparams._recipes.check import check
    from diffparams._recipes.federated import Round, federated_round
    from diffparams._recipes.inner import Adapted
    from diffparams._recipes.maml import Tasks, maml
    from diffparams._recipes.report import Report
    from diffparams._taps.gradient import Gradient, gradient
    from diffparams._taps.taps import Taps, tap
    from diffparams._unroll.pes import PES
    from diffparams._unroll.step_grads import iter_step_grads, step_grads
    from diffparams._unroll.unroll import unroll
    from diffparams.updaters._base import Updater
finally:
    if _collecting:
        _gc.enable()

__all__ = [
    "KFAC",
    "PES",
    "Adapted",
    "ClientGrads",
    "ClientStats",
    "Gradient",
    "Model",
    "Report",
    "Round",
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
    "detach",
    "federated_round",
    "functional",
    "gradient",
    "iter_step_grads",
    "maml",
    "methods",
    "per_step",
    "plot",
    "ravel",
    "stack",
    "step_grads",
    "tap",
    "unroll",
    "unstack",
    "updaters",
]
