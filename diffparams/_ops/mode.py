"""The function mode that applies the rewrites, for one call on one thread."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from diffparams._ops import protection
from diffparams._ops.needs import NO_NEEDS, Needs
from diffparams._ops.protection import Protection
from diffparams._ops.uses import GRAPH_ACCESS
from diffparams._ops.watch import Arguments, Keywords, TorchFunction
from diffparams._torch import calls, engine, functorch, internals
from diffparams._torch.overrides import overriding
from diffparams._utils import call_context, objects
from diffparams._utils.fallbacks import Unsupported

Rewrite = Callable[..., Any]
"""`rule(mode, *args, **kwargs)` returns the op's result, or `NotImplemented` to let the op run."""
SomeRewrite = TypeVar("SomeRewrite", bound=Rewrite)

_RULES: dict[object, Rewrite] = {}
CASTS: dict[object, Callable[[Any], Any]] = {}
"""For each function, what autocast would do to an argument if `vmap` let it see the call."""
OPERATORS = object()
"""Stands for all of `torch.ops`. Its entry takes such an op, and gives the rule for it or None."""

_PLAIN_FUNCTION_TYPES = frozenset(
    map(type, (torch.add, Tensor.add, vars(Tensor.__base__)["shape"].__get__, torch.norm))
)
"""The types of the functions that are certainly not from `torch.ops`."""
_INDEXING = frozenset({Tensor.__getitem__, Tensor.__setitem__})
_RELAYING_MODULES = ("torch._tensor", "torch.overrides", "diffparams._ops")
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "x": "input"}
"""Keywords that torch's native functions also accept."""

_innermost: contextvars.ContextVar[Rewrites | None] = contextvars.ContextVar(
    "diffparams.mode", default=None
)


def rewrites(*functions: object) -> Callable[[SomeRewrite], SomeRewrite]:
    """Register the decorated rule for the given torch functions."""

    def register(rule: SomeRewrite) -> SomeRewrite:
        _RULES.update(dict.fromkeys(functions, rule))
        return rule

    return register


def rule_for(function: object) -> Rewrite | None:
    """Return the rule that is registered for a torch function, if there is one."""
    return _RULES.get(function)


def innermost() -> Rewrites | None:
    """Return the mode of the running code, for the calls that do not pass through it."""
    return _innermost.get()


def caller() -> tuple[str, str]:
    """Return the package and the name of the function that called the intercepted op."""
    for frame, _line in traceback.walk_stack(sys._getframe(1)):
        module = frame.f_globals.get("__name__", "")
        function = frame.f_code.co_name
        if function != "__torch_function__" and not module.startswith(_RELAYING_MODULES):
            return module.partition(".")[0], function
    return "", ""


def is_called_by_us() -> bool:
    """Return whether the intercepted op comes from this library, and not from the user's code."""
    package, _ = caller()
    return package == "diffparams"


class Rewrites(TorchFunctionMode):
    """Replaces an op only where the transforms and the order of derivatives require it.

    It also keeps the code inside from writing to the model's parameters, and notes what that code
    turns out to need. Enter it with `applied()`.

    Args:
        passes: How many backward passes of plain autograd may follow, one through another.
        protection: The guard of the model's parameters, if the code is a loss or a Model's call.
        needs: What has been prepared for the code.
        state: The model's buffers and tensor attributes.
        has_factored_weights: Whether some of the model's parameters are kept as factors.

    Attributes:
        wanted: `needs`, and whatever else the code has turned out to need. If it is more, the
            results are not valid, and the code must start again.
        used_params: Whether any op has been given a trainable parameter.
        traced: Whether the code runs on the stand-ins of a trace.
        started_batched: Whether all of the code is under `vmap`, and not just a part by its own.
        first_node: The number of the first autograd node that the code makes.
        data_sources: By their memory, the tensors in the graph whose `.data` was taken.
        memo: What one rule leaves for another, by the id of a tensor that the entry keeps alive.
    """

    def __init__(
        self,
        passes: int,
        protection: Protection | None = None,
        needs: Needs = NO_NEEDS,
        state: Sequence[Tensor] = (),
        *,
        has_factored_weights: bool = False,
    ) -> None:
        self.passes = passes
        self.has_factored_weights = has_factored_weights
        self.protection = protection or Protection()
        self.has_model = bool(self.protection.parameters)
        self.needs = needs
        self.wanted = needs
        self.used_params = not self.protection.trainable_ids
        self.traced = call_context.is_tracing()
        self.first_node = engine.next_node_number()
        self.data_sources: dict[int, Tensor] = {}
        self.memo: dict[int, Any] = {}
        self._steps: list[tuple[object, ...]] = []
        # A fused kernel would hide its linear maps from a pass that takes their factors.
        self._shows_uses = any(probe.covers_params for probe in call_context.probes.get() or ())
        self._state_has_graph = any(tensor.requires_grad for tensor in state)
        self._started_with_grad = torch.is_grad_enabled()
        self._started_transformed = functorch.transforms_active()
        self.started_batched = self._started_transformed and self.batched
        self._first_failure: Exception | None = None
        self._failed_write: Exception | None = None
        self._failed_write_was_shared = False
        while needs.second_order and not self.beyond_one_backward:
            self.passes += 1

    @property
    def path(self) -> int:
        """A hash of the ops that the code has called. Another branch gives another one."""
        return hash(tuple(self._steps))

    @property
    def orders(self) -> int:
        """How many derivatives may be taken of the running op."""
        levels = functorch.transforms()
        return self.passes + levels.grad + levels.jvp

    @property
    def beyond_one_backward(self) -> bool:
        """Whether forward mode or a second derivative is asked for, which kernels may get wrong."""
        return self.orders > 1 or functorch.forward_mode_active()

    @property
    def batched(self) -> bool:
        """Whether the running op is under `vmap`."""
        return functorch.transforms().vmap > 0

    @property
    def ordinary(self) -> bool:
        """Whether this is what a training loop does, so that any fused kernel is safe."""
        if self.traced or self._shows_uses:
            return False
        return not (functorch.transforms_active() or self.beyond_one_backward)

    @property
    def allows_plain_checkpoints(self) -> bool:
        """Whether a checkpointed block can do without the rules, as its recomputation has to.

        Torch's norm layers refuse running statistics that have a graph.
        """
        return self.ordinary and not self._state_has_graph

    def want(self, **needs: bool) -> None:
        """Note that the code needs more than has been prepared, by the fields of `Needs`."""
        self.wanted = dataclasses.replace(self.wanted, **needs)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Apply the rewrites to the code in this block."""
        token = _innermost.set(self)
        try:
            with self._through_compiled(), self, engine.allowing_checkpoints(), overriding:
                if self._must_see_functions():
                    overriding.add(calls.FUNCTION_WATCH)
                yield
            if self._first_failure is not None:
                # The code went on past it, down a branch that a loop might not have taken.
                raise self._first_failure
        except RuntimeError as error:
            if error is self._failed_write and functorch.transforms_active():
                self._want_writable_target()
            raise
        finally:
            # An error's traceback holds this mode, and the cycle would keep the activations.
            self._first_failure = None
            self._failed_write = None
            _innermost.reset(token)
        self.protection.check_at_end()

    def _must_see_functions(self) -> bool:
        """Return whether it matters if the code applies an `autograd.Function` in plain autograd.

        A transform shows each one to the mode. One that is missed has no second derivative, and
        gives a factored weight no gradient.
        """
        if self._started_transformed:
            return False
        if self.has_factored_weights:
            return True
        is_in_a_gradient = call_context.probes.get() is not None
        return is_in_a_gradient or self.traced or self.beyond_one_backward

    def _through_compiled(self) -> contextlib.AbstractContextManager[object]:
        if self.traced:
            return internals.tracing_through_compiled_functions()
        return contextlib.nullcontext()

    def _want_writable_target(self) -> None:
        """Ask for the cheapest further kind of copy that may be the target of a failed write."""
        if self.batched and (self._failed_write_was_shared or self.needs.copied_batch):
            self.want(per_client_state=True, per_client_new=self.needs.per_client_state)
        self.want(copied_batch=True)

    def __torch_function__(
        self,
        func: TorchFunction,
        types: object,
        args: Arguments = (),
        kwargs: Keywords | None = None,
    ) -> object:
        kwargs = kwargs or {}
        # The line stands for the op's Python arguments, whose values may follow the batch's size.
        step = (func, sys._getframe(1).f_lineno)
        self._steps.append((*step, *_index_form(args[1])) if func in _INDEXING else step)
        if not self.used_params:
            self.used_params = _has_any(args, kwargs, self.protection.trainable_ids)
        if self.has_factored_weights and func in GRAPH_ACCESS:
            # A backward pass applies the weights too, and nobody is told of those uses.
            self.want(formed_weights=True)
            raise Unsupported("a hook or a gradient inside the code needs formed weights.")

        targets: Sequence[Tensor] = ()
        if kwargs or protection.written_arguments(func):
            targets = protection.targets(func, args, kwargs)
        if targets and self.has_model and func not in protection.SETTERS:
            self.protection.check(func, targets)

        try:
            if self.protection.set_aside:
                self.protection.check_not_set_aside(func, args, kwargs)
            if engine.has_saved_tensor_hooks():
                return self._call_under_hooks(func, args, kwargs, targets)
            if kwargs or targets or _may_be_rewritten(func):
                return self._call(func, args, kwargs, targets)
            return func(*args)
        except Exception as error:
            self._note_failure(error, targets)
            raise

    def _call_under_hooks(
        self, func: TorchFunction, args: Arguments, kwargs: Keywords, targets: Sequence[Tensor]
    ) -> object:
        """Call an op while hooks, such as a checkpoint's, decide what autograd saves."""
        if functorch.transforms_active():
            # A recomputation would run outside this mode and these transforms.
            with engine.without_checkpointing():
                if self.beyond_one_backward and engine.has_saved_tensor_hooks():
                    raise RuntimeError("saved-tensor hooks would cut the second derivative.")
                return self._call(func, args, kwargs, targets)
        if engine.checkpointing():
            if not self.allows_plain_checkpoints:
                engine.cancel_checkpoint()
            elif func not in protection.SETTERS:
                # The recomputation will run without the rules, and must save the same tensors.
                return func(*args, **kwargs)
        return self._call(func, args, kwargs, targets)

    def _call(
        self, func: TorchFunction, args: Arguments, kwargs: Keywords, targets: Sequence[Tensor]
    ) -> object:
        if kwargs and kwargs.get("generator") is not None and self.has_model and self.batched:
            raise RuntimeError("it draws from a generator that is not torch's default one.")
        if self.data_sources and any(functorch.storage_id(t) in self.data_sources for t in targets):
            raise RuntimeError("a write through .data needs plain autograd.")
        if functorch.forward_mode_active() and self._user_turned_grad_off():
            return self._call_without_tangents(func, args, kwargs, targets)
        return self._call_rule(func, args, kwargs)

    def _call_rule(self, func: TorchFunction, args: Arguments, kwargs: Keywords) -> object:
        """Call the rule for an op, or the op itself if it has none or the rule declines."""
        cast = CASTS.get(func)
        if cast is not None and self._must_cast(args):
            args = [cast(value) for value in args]
            kwargs = {name: cast(value) for name, value in kwargs.items()}

        rule = _RULES.get(func)
        if rule is None and type(func) not in _PLAIN_FUNCTION_TYPES:
            rule = _RULES[OPERATORS](func)
        if rule is not None:
            keywords = {_NUMPY_KEYWORDS.get(name, name): value for name, value in kwargs.items()}
            result = rule(self, *args, **keywords)
            if result is not NotImplemented:
                return result
        return func(*args, **kwargs)

    def _must_cast(self, args: Arguments) -> bool:
        if not (engine.any_autocast() and self.batched):
            return False
        # The rule for a sparse product knows its matrix by identity.
        return not (args and id(args[0]) in self.memo and args[0].is_sparse)

    def _user_turned_grad_off(self) -> bool:
        """Return whether the user's code itself has turned grad mode off."""
        if torch.is_grad_enabled() or not (self.has_model and self._started_with_grad):
            return False
        return not is_called_by_us()

    def _call_without_tangents(
        self, func: TorchFunction, args: Arguments, kwargs: Keywords, targets: Sequence[Tensor]
    ) -> object:
        """Make forward mode respect `no_grad`, or it would disagree with `backward`."""
        if not (args and targets and args[0] is targets[0]):
            return _detached(self._call_rule(func, args, kwargs), keep=args)
        if protection.writes_metadata(func):
            return self._call_rule(func, args, kwargs)
        # Backward mode does not see such a write at all, so the target keeps its tangent.
        target, *others = [_detached(value) for value in args]
        result = self._call_rule(func, [target, *others], kwargs)
        if result is target:
            return args[0]
        return result

    def _note_failure(self, error: Exception, targets: Sequence[Tensor]) -> None:
        """Remember an op's error, for when the block ends."""
        if targets:
            self._failed_write = error
            self._failed_write_was_shared = not all(map(functorch.is_batched, targets))

        may_work_in_a_loop = self.traced or (self._started_transformed and self.batched)
        if not may_work_in_a_loop or isinstance(error, TypeError | AttributeError):
            return
        if self._first_failure is None and _innermost.get() is self and not is_called_by_us():
            self._first_failure = error


def _index_form(index: object) -> Iterator[type]:
    """Return the types of an index's entries, which decide how torch indexes."""
    return map(type, index if isinstance(index, tuple) else (index,))


def _may_be_rewritten(func: TorchFunction) -> bool:
    if func in _RULES or type(func) not in _PLAIN_FUNCTION_TYPES:
        return True
    return functorch.forward_mode_active() or (func in CASTS and engine.any_autocast())


def _has_any(args: Arguments, kwargs: Keywords, ids: frozenset[int]) -> bool:
    """Return whether an op's arguments, or the containers among them, hold one of these objects."""
    if not ids.isdisjoint(map(id, args)):
        return True
    if not kwargs and not any(isinstance(value, objects.CONTAINERS) for value in args):
        return False
    return not ids.isdisjoint(map(id, objects.nested([args, kwargs], set())))


def _detached(value: object, keep: Arguments = ()) -> object:
    """Detach a tensor, or the tensors in a list or tuple, apart from those in `keep`."""
    if isinstance(value, Tensor):
        if any(value is kept for kept in keep):
            return value
        return value.detach()
    is_sequence = type(value) in (list, tuple) or type(value).__module__ == "torch.return_types"
    if is_sequence and isinstance(value, list | tuple):
        return type(value)([_detached(item, keep) for item in value])
    return value
