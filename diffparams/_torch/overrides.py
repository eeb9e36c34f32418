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


class _Overriding(threading.local):
    """A context in which the replacements act for this thread. It may be nested.

    Attributes:
        depth: How many such blocks this thread is in.
        lingers: Whether the replacements stay installed between two blocks, until `release`. They
            then do what torch's own members do. Replacing a class's member anew each time is slow.
    """

    depth = 0
    lingers = False

    def __enter__(self) -> None:
        if not self.depth:
            with _lock:
                if not _threads:
                    _install()
                _threads.add(threading.get_ident())
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1
        if not self.lingers:
            self.release()

    def release(self) -> None:
        self.lingers = False
        if self.depth == 0 and threading.get_ident() in _threads:
            with _lock:
                _threads.discard(threading.get_ident())
                while _undo and not _threads:
                    _undo.pop()()


overriding = _Overriding()
_lock = threading.Lock()
_threads: set[int] = set()
_undo: list[Callable[[], object]] = []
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


def _install() -> None:
    _replace(CheckpointFunction, "apply", _APPLY)
    # `checkpoint` runs what it finds under this name on the function that it wraps. Without that,
    # torch's own runs, which gives the same values or raises.
    plain = private.find("utils.checkpoint.checkpoint.__wrapped__")
    if plain is not None:
        _replace(plain, "__dynamo_disable", functools.partial(_any_checkpoint, plain))
    for cls, name, value in _replacements:
        _replace(cls, name, value)
    if "torch._dynamo" in sys.modules:
        _turn_compiler_off()
    else:
        # Importing it takes a second, so that is left to code that compiles, as `torch.cond` does.
        _replace(torch, "compile", functools.partial(_first_compile, torch.compile))


def _first_compile(torch_compile: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `torch.compile` in a call that began before the compiler was imported."""
    compiled = torch_compile(*args, **kwargs)
    with _lock:
        if _threads and "torch._dynamo" in sys.modules:
            _turn_compiler_off()
    return compiled


def _turn_compiler_off() -> None:
    stance = private.find("_dynamo.eval_frame.DynamoStance")
    if stance is not None and "stance" in vars(stance):
        _replace(stance, "stance", _STANCE)
    else:
        # The public switch, which other threads feel too.
        switch = torch.compiler.set_stance("force_eager")
        _undo.append(functools.partial(switch.__exit__, None, None, None))


def _replace(owner: object, name: str, value: object) -> None:
    if name in vars(owner):
        _undo.append(functools.partial(setattr, owner, name, vars(owner)[name]))
    else:
        _undo.append(functools.partial(delattr, owner, name))
    setattr(owner, name, value)
