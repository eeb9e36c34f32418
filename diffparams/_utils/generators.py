"""Random generators, for a run that is no part of any result."""

from __future__ import annotations

import contextlib
import pickle
import random
import re
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from diffparams._utils.recording import Recording

KINDS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_DRAWS = frozenset({"random", "rvs", *dir(random), *dir(np.random)}) - {"torch", "os", "np"}
_TORCH_DRAWS = re.compile(
    r"rand|drop|bernoulli|normal_?$|uniform|nomial|poisson|exponential|gumbel|sample|rrelu|seed|rng"
    r"|attention|lstm|gru|rnn|cauchy|geometric|gamma|dirichlet|fractional",
    re.IGNORECASE,
)
_SEEDS = ("manual_seed", "_manual_seed_impl", "seed", "set_rng_state")


def forked(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """A block that uses up none of torch's random numbers."""
    if device.type in ("cpu", "meta"):
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=[device], device_type=device.type)


def is_seeded(recording: Recording) -> bool:
    """Whether the code that ran has set the state of one of torch's default generators."""
    return "default_generator" in recording.names() or any(
        code.co_name in _SEEDS and re.fullmatch(r"torch\.(\w+\.)?random", scope.get("__name__", ""))
        for code, scope in recording.ran.items()
    )


def _state(generator: Any) -> Any:
    if generator is random or isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    return generator.get_state(legacy=False)


def _restore(generator: Any, state: Any) -> None:
    if generator is random or isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        own = isinstance(generator, torch.Generator)
        generator.set_state(torch.from_numpy(state) if own else state)


def default_generators(device: torch.device) -> list[torch.Generator]:
    """torch's own, on the CPU and for `device`."""
    theirs = getattr(getattr(torch, device.type, None), "default_generators", ())
    return [torch.default_generator, *theirs[device.index or 0 :][:1]]


class Marks:
    """Where Python's, NumPy's and some other generators stand now."""

    def __init__(self, others: Iterable[Any] = ()) -> None:
        self._states: dict[int, tuple[Any, Any]] = {}
        # Each module stands for its own hidden generator, which an alias may also reach.
        hidden = random.random.__self__, np.random.random.__self__  # type: ignore[attr-defined]
        for generator in (random, np.random, *(g for g in others if g not in hidden)):
            self.add(generator)

    def add(self, generator: Any) -> None:
        if id(generator) not in self._states:
            self._states[id(generator)] = generator, _state(generator)

    def rewind(self, recording: Recording) -> list[Any]:
        """Put back those that the recorded code has drawn from, and return them.

        Another thread may draw too, and must not get its numbers twice. If there is one, a
        generator counts only if the code names a function that draws.
        """
        alone, moved = threading.active_count() == 1, []
        for generator, state in self._states.values():
            changed = pickle.dumps(_state(generator)) != pickle.dumps(state)
            if changed and (alone or _may_draw(recording, generator)):
                _restore(generator, state)
                moved.append(generator)
        return moved


def _may_draw(recording: Recording, generator: Any) -> bool:
    names = recording.names()
    if isinstance(generator, torch.Generator):
        layers = (
            c for c, scope in recording.ran.items() if "torch.nn" in scope.get("__name__", "")
        )
        return any(map(_TORCH_DRAWS.search, names.union(*(code.co_names for code in layers))))
    aliases = (scope.get(name) for code, scope in recording.users_code() for name in code.co_names)
    drawing = any(isinstance(getattr(f, "__self__", None), KINDS) for f in aliases if callable(f))
    return drawing or any(name[0] != "_" for name in names & _DRAWS)
