"""Call a step without the function mode and the checks, which cost more than a scalar op does.

That is right for a step that calls the same ops each time, if its first run had no use for a rule.
"""

from __future__ import annotations

from torch import Tensor

from diffparams._loops.forward_mode.rules import ForwardRules, under_rules
from diffparams._loops.scan import Loop
from diffparams._loops.step_checks import Step
from diffparams._model import trees
from diffparams._ops.mode import rule_for
from diffparams._ops.watch import Arguments, Keywords, TorchFunction
from diffparams._torch import engine
from diffparams._utils import accelerators, call_context, objects, pytrees, reachability
from diffparams._utils.pytrees import PyTree


def may_run_bare(loop: Loop) -> bool:
    """Return whether every step of `loop` is sure to call the ops that the first one calls."""
    _, carry_spec = trees.split(loop.carry)
    # A rule may depend on a Python number in the carry.
    if any(carry_spec.leaves) or not call_context.is_eager() or not accelerators.enabled():
        return False
    leaves, _ = pytrees.flatten((loop.step, loop.xs, loop.args))
    return all(reachability.repeats_its_ops(leaf) for leaf in leaves)


class BareSteps:
    """Learns from the first step of a loop whether the later ones need `ForwardRules`."""

    def __init__(self) -> None:
        self._needs_rules: bool | None = None

    def wrap(self, step: Step, carry: PyTree) -> Step:
        """Return what `under_rules` does, but without the rules from when they prove idle."""
        if self._needs_rules is None:
            return self._wrap_first(step, carry)
        if self._needs_rules:
            return under_rules(step, carry, ForwardRules())
        return step

    def _wrap_first(self, step: Step, carry: PyTree) -> Step:
        detector = _RuleDetector()
        ruled_step = under_rules(step, carry, detector)

        def step_until_bare(carry: PyTree, x: PyTree, *args: PyTree) -> tuple[PyTree, PyTree]:
            if self._needs_rules is False:
                return step(carry, x, *args)
            result = ruled_step(carry, x, *args)
            self._needs_rules = detector.was_needed
            return result

        return step_until_bare


class _RuleDetector(ForwardRules):
    """`ForwardRules` that note whether any op was rewritten, or wrote in place."""

    was_needed = False

    def __torch_function__(
        self,
        func: TorchFunction,
        types: object,
        args: Arguments = (),
        kwargs: Keywords | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if (
            self.was_needed
            or func is engine.SET_GRAD_ENABLED
            or self.has_scalar_overload(func, args, kwargs)
            or engine.checkpointing()
        ):
            self.was_needed = True
            return super().__torch_function__(func, types, args, kwargs)

        versions = _versions([args, kwargs])
        rule = rule_for(func)
        if rule is not None:
            result = rule(self, *args, **kwargs)
            if result is not NotImplemented:
                self.was_needed = True
                return result
        result = func(*args, **kwargs)
        self.was_needed = bool(self.memo) or versions != _versions([args, kwargs])
        return result


def _versions(operands: list[object]) -> list[int]:
    tensors = [value for value in objects.nested(operands, set()) if isinstance(value, Tensor)]
    return [engine.version(tensor) for tensor in tensors if not tensor.is_inference()]
