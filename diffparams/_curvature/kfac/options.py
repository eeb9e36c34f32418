"""The options of `KFAC`, and their checks."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from diffparams._curvature.kfac import likelihoods
from diffparams._curvature.kfac.likelihoods import Likelihood
from diffparams._model.batches import checks
from diffparams._model.taps import calls
from diffparams._utils.pytrees import PyTree

_UPPER_BOUNDS = {
    "lr": math.inf,
    "damping": math.inf,
    "decay": 1,
    "momentum": 1,
    "weight_decay": math.inf,
}


class Settings(NamedTuple):
    """The arguments of `KFAC` that hold for all groups of parameters."""

    module: nn.Module
    fisher: str
    likelihood: Likelihood
    max_factor_size: int


def check_settings(settings: Settings, *, has_process_group: bool) -> None:
    """Raise if `KFAC` cannot work with `settings`."""
    module = settings.module
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"KFAC watches a module, but got a {type(module).__name__}. "
            "Write KFAC(module, lr), and choose parameters or groups with params=."
        )
    is_ddp = any(isinstance(part, nn.parallel.DistributedDataParallel) for part in module.modules())
    if is_ddp and not has_process_group:
        raise TypeError(
            "Without group=, KFAC does not average its factors over processes, so the replicas of "
            "a DistributedDataParallel would drift apart. Pass group=; it needs no wrapper."
        )
    calls.check_watchable(module)

    if settings.fisher not in ("empirical", "sampled"):
        raise ValueError(f"fisher must be 'empirical' or 'sampled', not {settings.fisher!r}.")
    if not callable(settings.likelihood) and settings.likelihood not in likelihoods.NAMED:
        names = ", ".join(map(repr, likelihoods.NAMED))
        raise ValueError(f"likelihood must be {names} or a function, not {settings.likelihood!r}.")
    checks.check_count(settings.max_factor_size, "max_factor_size", least=0)


def check_param_group(group: Mapping[str, PyTree]) -> None:
    """Raise if an option of a group of parameters is out of its range."""
    for name, bound in _UPPER_BOUNDS.items():
        value = group[name]
        if not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a number, not {type(value).__name__}.")
        if not 0 <= float(value) < bound:
            raise ValueError(f"{name} must be at least 0 and below {bound}, not {value}.")
    if group["max_kl"] is not None and not group["max_kl"] > 0:
        raise ValueError(f"max_kl must be positive or None, not {group['max_kl']}.")
    checks.check_count(group["update_every"] or 0, "update_every", least=1)
