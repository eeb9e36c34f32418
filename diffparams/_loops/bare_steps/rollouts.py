"""Run a rollout's steps without the function mode, which costs more than a scalar op does.

That is right for a step that calls the same ops each time, if its first run had no use for a rule.
"""

from __future__ import annotations

import dis
import functools
import types
from typing import Any

from torch import Tensor

from diffparams._loops.forward_rules import ForwardRules
from diffparams._loops.loop import Step, take_step
from diffparams._loops.tangents import RunSteps, run_steps
from diffparams._model import trees
from diffparams._ops.mode import rule_for
from diffparams._torch import engine
from diffparams._utils import objects, pytrees


def runner(step_and_inputs: Any) -> RunSteps:
    """What runs the steps of one rollout, whose carry holds no Python value."""
    repeats = all(map(repeats_its_ops, pytrees.flatten(step_and_inputs)[0]))
    return BareSteps() if repeats else run_steps


class BareSteps:
    def __init__(self) -> None:
        self._needs_rules: bool | None = None

    def __call__(self, step: Step, args: tuple[Any, ...], carry: Any, xs: list[Any]) -> Any:
        ys: list[Any] = []
        if self._needs_rules is None:
            with (watch := _Watch()).applied():
                out = step(carry, xs[0], *args)
            self._needs_rules = watch.needed
            (carry, ys), xs = run_steps(lambda *_: out, (), carry, [None]), xs[1:]
        if self._needs_rules:
            carry, rest = run_steps(step, args, carry, xs)
            return carry, ys + rest
        # A check costs a tenth of a scalar step, and each step does what the first one did.
        like = trees.split(carry)
        for x in xs:
            carry, y = step(carry, x, *args)
            ys.append(y)
        tensors, tree_spec = take_step(lambda *_: (carry, None), like, None, ())[0]
        return tree_spec.fill(tensors), ys


class _Watch(ForwardRules):
    """`needed` turns true when an op is rewritten or writes in place."""

    needed = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        special = func is engine.SET_GRAD_ENABLED or self.by_number(func, args, kwargs)
        if self.needed or special or engine.checkpointing():
            self.needed = True
            return super().__torch_function__(func, types, args, kwargs)
        operands = [t for t in objects.nested([args, kwargs], set()) if isinstance(t, Tensor)]
        versions = _versions(operands)
        rule = rule_for(func)
        result = NotImplemented if rule is None else rule(self, *args, **kwargs)
        self.needed = result is not NotImplemented
        if not self.needed:
            result = func(*args, **kwargs)
            self.needed = bool(self.memo) or versions != _versions(operands)
        return result


def _versions(tensors: list[Tensor]) -> list[int]:
    return [engine.version(tensor) for tensor in tensors if not tensor.is_inference()]


def repeats_its_ops(value: Any, depth: int = 4) -> bool:
    """Whether `value` is data, or a function that calls the same ops each time it runs.

    That holds for code without a branch that can reach only data, torch and more such code.
    """
    if isinstance(value, types.ModuleType):
        return value.__name__ in ("torch", "torch.nn.functional", "math")
    if not isinstance(value, types.FunctionType):
        return isinstance(value, Tensor | int | float | None)
    names = _globals_if_straight(value.__code__)
    if names is None or not depth:
        return False
    reached = [value.__globals__.get(name, ...) for name in names]
    reached += map(objects.cell_value, value.__closure__ or ())
    reached += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    return all(repeats_its_ops(item, depth - 1) for item in reached)


@functools.lru_cache(maxsize=256)
def _globals_if_straight(code: types.CodeType) -> tuple[str, ...] | None:
    ops = list(dis.get_instructions(code))
    forks = ("MAKE_FUNCTION", "IMPORT_NAME", "PUSH_EXC_INFO")
    if any(op.opcode in dis.hasjrel or op.opname in forks for op in ops):
        return None
    # `(torch.sin, torch.cos)[t](y)` chooses an op without a jump.
    names = [op.opname for op in ops]
    picks = any(op.opname == "BINARY_SUBSCR" or op.argrepr == "[]" for op in ops)
    if picks and any(name.startswith("BUILD_") and name != "BUILD_SLICE" for name in names[:-2]):
        return None
    return tuple(op.argval for op in ops if op.opname == "LOAD_GLOBAL")
