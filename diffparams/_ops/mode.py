"""The function mode that applies the rewrites, for one call on one thread."""

from __future__ import annotations

import contextvars
import functools
import itertools
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from diffparams._ops import protection
from diffparams._ops.protection import Protection, writes, written
from diffparams._torch import engine, functorch, internals
from diffparams._torch.overrides import overriding
from diffparams._utils import objects, scope

Rewrite = Callable[..., Any]
"""`rule(mode, *args, **kwargs)`: the op's result, or `NotImplemented` to run the op itself."""
R = TypeVar("R", bound=Rewrite)

_RULES: dict[Any, Rewrite] = {}
CASTS: dict[Any, Callable[[Any], Any]] = {}
"""For each function, what autocast would do to an argument if `vmap` let it see the call."""
OPERATORS = object()
"""Stands for all of `torch.ops`. Its entry takes such an op, and gives the rule for it or None."""
_PLAIN = frozenset(map(type, (torch.add, Tensor.add, Tensor.shape.__get__, torch.norm)))  # type: ignore[attr-defined]
_innermost: contextvars.ContextVar[Rewrites | None] = contextvars.ContextVar(
    "diffparams.mode", default=None
)
_RELAYS = ("torch._tensor", "torch.overrides", "diffparams._ops")
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim", "x": "input"}
"""Keywords that torch's native functions also accept."""


class HigherOrder(BaseException):
    """The code takes a gradient of its own, of ops that were chosen for one derivative only.

    It must run again with more `passes` for the mode that is this signal's argument; its own
    `except Exception` must not stop that.
    """


class NeedsLevel(RuntimeError):
    """The code takes a gradient under `vmap`, where only a level of `torch.func.grad` records."""


class Uncopied(RuntimeError):
    """The code differentiates by a tensor from outside the transform, such as its batch."""


def rewrites(*functions: Any) -> Callable[[R], R]:
    """Register a rule for the given torch functions."""

    def register(rule: R) -> R:
        _RULES.update(dict.fromkeys(functions, rule))
        return rule

    return register


def rule_for(function: Any) -> Rewrite | None:
    """The rule that is registered for a torch function."""
    return _RULES.get(function)


def innermost() -> Rewrites | None:
    """The mode of the running code, for the calls that do not pass through it."""
    return _innermost.get()


def caller() -> tuple[str, str]:
    """The package and the name of the function that called the intercepted op."""
    for frame, _line in traceback.walk_stack(sys._getframe(1)):
        module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if name != "__torch_function__" and not module.startswith(_RELAYS):
            return module.partition(".")[0], name
    return "", ""


class Rewrites(TorchFunctionMode):
    """Replaces an op only where the transforms and the order of derivatives need it.

    It also keeps the code inside from writing to the model's parameters, which are the user's.

    Args:
        passes: How many backward passes of plain autograd may follow, one through another.
        names: The names of `parameters`.
        parameters: The tensors to protect.
        trainable: How many of them, from the first, are trainable.
        batch_new: Under `vmap`, give each client its own of the tensors that the code creates.
    """

    def __init__(
        self,
        passes: int,
        names: Sequence[str] = (),
        parameters: Sequence[Tensor] = (),
        trainable: int = 0,
        batch_new: bool = False,
    ) -> None:
        self.passes = passes
        self.batch_new = batch_new
        self._recording = torch.is_grad_enabled()
        self._names = names
        self._parameters = parameters
        self.trainable = parameters[:trainable]
        self.has_model = bool(parameters)
        self.used = not trainable
        """Whether any op has been given a trainable parameter."""
        self.traced = scope.tracing()
        self.refused: tuple[int, bool] | None = None
        """Of the last write that failed: the error's id, and whether clients share the target."""
        self.start = engine.next_node_number()
        self.hidden: dict[int, Tensor] = {}
        """By their memory, the tensors in the graph whose `.data` was taken."""
        self._caught: Exception | None = None
        self._is_lossy = self.traced or functorch.transforms_active()
        """Whether an op may fail here that would not in a loop of plain torch."""
        self.memo: dict[int, Any] = {}
        """What one rule leaves for another, by the id of a tensor that the entry keeps alive."""

    @property
    def orders(self) -> int:
        """How many derivatives may be taken of the running op."""
        levels = functorch.transforms()
        return self.passes + levels.grad + levels.jvp

    @property
    def exact(self) -> bool:
        """Whether more is asked than the one backward pass that every kernel gets right."""
        return self.orders > 1 or functorch.forward_mode_active()

    @property
    def batched(self) -> bool:
        return functorch.transforms().vmap > 0

    @property
    def ordinary(self) -> bool:
        """Whether this is what a training loop does, so that any fused kernel is safe."""
        return not (self.traced or functorch.transforms_active() or self.exact)

    @contextmanager
    def applied(self) -> Any:
        """Enter the mode."""
        through = internals.tracing_through_compiled_functions if self.traced else nullcontext
        token = _innermost.set(self)
        try:
            with through(), self, engine.allowing_checkpoints(), overriding:
                yield
            if self._caught is not None:
                # The code went on past it, down a branch that a loop might not have taken.
                raise self._caught
        finally:
            self._caught = None
            _innermost.reset(token)
        if "protection" in vars(self):
            self.protection.check_lent()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self.used:
            operands = itertools.chain(args, objects.nested([args, kwargs], set()))
            self.used = not set(map(id, self.trainable)).isdisjoint(map(id, operands))
        if engine.checkpointing():
            # A recomputation would run outside this mode and these transforms.
            if functorch.transforms_active():
                with engine.without_checkpointing():
                    return self.__torch_function__(func, types, args, kwargs)
            if self.ordinary:
                return func(*args, **kwargs)
            engine.cancel_checkpoint()
        targets = protection.targets(func, args, kwargs) if kwargs or written(func) else ()
        if targets and self._parameters:
            self.protection.check(func, targets)
        try:
            if kwargs and kwargs.get("generator") is not None and self.has_model and self.batched:
                raise RuntimeError("it draws from a generator that is not torch's default one.")
            if self.hidden and any(functorch.storage_id(t) in self.hidden for t in targets):
                raise RuntimeError("a write through .data needs plain autograd.")
            if self._parameters and functorch.forward_mode_active() and self._is_constant():
                return self._without_tangents(func, args, kwargs)
            return self._call(func, args, kwargs)
        except Exception as error:
            lossy = self._is_lossy and (self.traced or self.batched)
            counts = lossy and not isinstance(error, TypeError | AttributeError)
            if counts and _innermost.get() is self and caller()[0] != "diffparams":
                self._caught = self._caught or error
            if targets or isinstance(error, Uncopied):
                own = all(map(functorch.is_batched, targets))
                self.refused = id(error), self.batched and not own
            raise

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        cast = CASTS.get(func)
        # The rule for a sparse product knows its matrix by identity.
        if (
            cast
            and engine.any_autocast()
            and self.batched
            and not (args and id(args[0]) in self.memo and args[0].is_sparse)
        ):
            args, kwargs = [*map(cast, args)], {name: cast(v) for name, v in kwargs.items()}
        rule = _RULES.get(func)
        if rule is None and type(func) not in _PLAIN:
            rule = _RULES[OPERATORS](func)
        if rule is not None:
            named = kwargs and {_NUMPY_NAMES.get(name, name): v for name, v in kwargs.items()}
            if (result := rule(self, *args, **named)) is not NotImplemented:
                return result
        return func(*args, **kwargs)

    def _is_constant(self) -> bool:
        return self._recording and not torch.is_grad_enabled() and caller()[0] != "diffparams"

    def _without_tangents(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Forward mode ignores a model's own `no_grad`, and would disagree with `backward`."""
        if writes(func):
            return self._call(func, (args[0], *_detached(args[1:], ())), kwargs)
        return _detached(self._call(func, args, kwargs), args)

    @functools.cached_property
    def protection(self) -> Protection:
        return Protection(self._names, self._parameters, len(self.trainable))


def _detached(value: Any, keep: Sequence[Any]) -> Any:
    if isinstance(value, Tensor):
        return value if any(value is kept for kept in keep) else value.detach()
    if type(value) in (list, tuple) or type(value).__module__ == "torch.return_types":
        return type(value)([_detached(item, keep) for item in value])
    return value
