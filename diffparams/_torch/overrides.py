"""Decisions of torch's that no function mode sees, and that have no per-thread switch.

While threads are inside a call, each is replaced by a version that differs for those threads only.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from diffparams._torch import private


class Patch:
    """Some replacements, which are installed while any thread needs them.

    Args:
        install: Makes the replacements, by the methods of the patch that it is given.
    """

    def __init__(self, install: Callable[[Patch], None]) -> None:
        self.lock = threading.Lock()
        self.threads: set[int] = set()
        self.undo: list[Callable[[], object]] = []
        self._install = install

    def acquire(self) -> None:
        """Have the replacements installed until this thread calls `release`."""
        if threading.get_ident() in self.threads:
            return
        with self.lock:
            if not self.threads:
                self._install(self)
            self.threads.add(threading.get_ident())

    def release(self) -> None:
        """Put torch's own members back, unless another thread needs the replacements."""
        if threading.get_ident() not in self.threads:
            return
        with self.lock:
            self.threads.discard(threading.get_ident())
            while self.undo and not self.threads:
                self.undo.pop()()

    def replace(self, owner: object, name: str, value: object) -> None:
        """Have the member `name` of `owner` be `value`."""
        if name in vars(owner):
            self.undo.append(functools.partial(setattr, owner, name, vars(owner)[name]))
        else:
            self.undo.append(functools.partial(delattr, owner, name))
        setattr(owner, name, value)


class _Overriding(threading.local):
    """A context in which the replacements act for this thread. It may be nested.

    Attributes:
        depth: How many such blocks this thread is in.
        lingers: Whether the replacements stay installed between two blocks, until `release`. They
            then do what torch's own members do. Replacing a class's member anew each time is slow.
    """

    depth = 0
    lingers = False

    def __init__(self) -> None:
        self._patches: list[Patch] = []

    def __enter__(self) -> None:
        self.add(_usual_patch)
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1
        if not self.lingers:
            self.release()

    def add(self, patch: Patch) -> None:
        """Install a further patch, which goes when the usual one does."""
        if patch not in self._patches:
            self._patches.append(patch)
        patch.acquire()

    def release(self) -> None:
        self.lingers = False
        while self.depth == 0 and self._patches:
            self._patches[-1].release()
            self._patches.pop()


overriding = _Overriding()
_replacements: list[tuple[type, str, object]] = []


def replace_during_calls(cls: type, name: str, value: object) -> None:
    """Have the member `name` of a class be `value` while any thread is inside `overriding`."""
    _replacements.append((cls, name, value))


def _checkpoint(cls: Any, function: Callable[..., Any], preserve: bool, *args: Any) -> Any:
    """Run a reentrant checkpoint as the other kind.

    The reentrant kind raises under `autograd.grad`, or silently skips its block's weights.
    """
    if overriding.depth:
        return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve)
    return super(CheckpointFunction, cls).apply(function, preserve, *args)


_handlers: list[Callable[..., Any]] = []


def handle_checkpoints(handler: Callable[..., Any]) -> None:
    """Have `checkpoint(...)` inside a call run `handler(torch's own, ...)`, however imported."""
    _handlers[:] = [handler]


@functools.cache
def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compiler.disable(function)


def _any_checkpoint(plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if overriding.depth and _handlers:
        return _handlers[0](_uncompiled(plain), *args, **kwargs)
    return _uncompiled(plain)(*args, **kwargs)


def _stance(self: object) -> str:
    """Turn `torch.compile` off. Its code has no second derivative, and hides its ops from us."""
    if overriding.depth > 0:
        return "force_eager"
    return vars(self)["stance"]


_APPLY = classmethod(_checkpoint)
_STANCE = property(_stance, lambda self, value: vars(self).update(stance=value))


def _install(patch: Patch) -> None:
    patch.replace(CheckpointFunction, "apply", _APPLY)
    # `checkpoint` runs what it finds under this name on the function that it wraps. Without that,
    # torch's own runs, which gives the same values or raises.
    plain = private.find("utils.checkpoint.checkpoint.__wrapped__")
    if plain is not None:
        patch.replace(plain, "__dynamo_disable", functools.partial(_any_checkpoint, plain))
    for cls, name, value in _replacements:
        patch.replace(cls, name, value)
    if "torch._dynamo" in sys.modules:
        _turn_compiler_off(patch)
    else:
        # Importing it takes a second, so that is left to code that compiles, as `torch.cond` does.
        patch.replace(torch, "compile", functools.partial(_first_compile, torch.compile))


_usual_patch = Patch(_install)


def _first_compile(torch_compile: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `torch.compile` in a call that began before the compiler was imported."""
    compiled = torch_compile(*args, **kwargs)
    with _usual_patch.lock:
        if _usual_patch.threads and "torch._dynamo" in sys.modules:
            _turn_compiler_off(_usual_patch)
    return compiled


def _turn_compiler_off(patch: Patch) -> None:
    stance = private.find("_dynamo.eval_frame.DynamoStance")
    if stance is not None and "stance" in vars(stance):
        patch.replace(stance, "stance", _STANCE)
    else:
        # The public switch, which other threads feel too.
        switch = torch.compiler.set_stance("force_eager")
        patch.undo.append(functools.partial(switch.__exit__, None, None, None))
