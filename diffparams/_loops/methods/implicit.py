"""The gradient at a fixed point, by the implicit function theorem.

At `z = step(z, args)`, a cotangent `g` of `z` gives `args` the cotangent `(d step / d args)^T u`,
where `u = g + (d step / d z)^T u`.
"""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor

from diffparams._loops.method import Method, Reverse
from diffparams._loops.methods import bicgstab
from diffparams._loops.methods.attach import any_needs_grad
from diffparams._loops.methods.bicgstab import holds_everywhere, largest
from diffparams._loops.methods.replay import Pullback, Replay
from diffparams._loops.methods.segments import LoopState, run_forwards
from diffparams._loops.scan import Loop
from diffparams._model import trees
from diffparams._model.batches import checks
from diffparams._ops.derivatives import Grads, detached
from diffparams._ops.recompute import BackwardPass
from diffparams._torch import functorch
from diffparams._utils.numerics import epsilon
from diffparams._utils.pytrees import PyTree


@dataclasses.dataclass(frozen=True, kw_only=True)
class Implicit(Method):
    """The gradient of the point that the loop converges to, in the memory and time of few steps.

    The step must be the same each time. The first carry gets no gradient, and the outputs `y` have
    none. If the loop or the linear solve has not converged, it raises.

    At a fixed point `c = step(c, a)`, the derivative is `dc/da = (I - d step/dc)^-1 d step/da`.

    Args:
        fixed_point_tol: The largest estimated distance from the fixed point, relative to its size.
        tol: The largest relative residual of the linear solve; by default it suits the dtype.
        max_iter: The most iterations of that solve, each of two backward passes through one step.

    Example:
        >>> square = torch.tensor(4.0, requires_grad=True)
        >>> def newton(root, _, square):
        ...     return (root + square / root) / 2, None
        >>> method = dp.methods.Implicit()
        >>> root, _ = dp.unroll(newton, torch.ones(()), args=(square,), length=10, method=method)
        >>> root.backward()
        >>> square.grad
        tensor(0.2500)
    """

    fixed_point_tol: float = 1e-3
    tol: float | None = None
    max_iter: int = 500

    def __post_init__(self) -> None:
        checks.check_count(self.max_iter, "max_iter", least=1)
        is_tol_valid = self.tol is None or self.tol > 0
        if not (self.fixed_point_tol > 0 and is_tol_valid):
            raise ValueError("fixed_point_tol and tol must be positive.")

    def _cuts_start(self, length: int) -> bool:
        return True

    def _run(self, loop: Loop) -> tuple[PyTree, PyTree]:
        if functorch.forward_mode_active():
            raise RuntimeError("Implicit has no forward-mode derivative. Use Reverse() under jvp.")
        if not torch.is_grad_enabled():
            return Reverse()._run(loop)
        _check_loop(loop)
        replay = Replay(loop, self)
        inputs, _ = loop.split()
        values = detached(inputs)

        states: list[LoopState] = []
        outputs = run_forwards(replay, values, {loop.length // 2}, states.append)
        random_state = replay.random_state()
        next_carry = outputs.carry
        if any_needs_grad(inputs):
            next_carry = replay.advance(values, outputs.carry, range(1)).carry
            self._check_converged(replay, values, states.pop(), outputs.carry, next_carry)
            random_state.restore()

        def schedule(backward: BackwardPass) -> Grads:
            random_state.restore()
            return self._backward(replay, backward)

        return replay.result(inputs, outputs, outputs.carry + next_carry, schedule)

    def _check_converged(
        self,
        replay: Replay,
        inputs: list[Tensor],
        halfway: LoopState,
        last: list[Tensor],
        after_last: list[Tensor],
    ) -> None:
        """Raise unless the `last` carry is near the end of a geometric series of moves."""
        first = replay.divide(inputs).carry
        earlier = halfway.carry.take()
        second = replay.advance(inputs, first, range(1)).carry
        after_earlier = replay.advance(inputs, earlier, range(1)).carry
        scales = _scales(first, second, last, after_last)

        def distance(one: list[Tensor], other: list[Tensor]) -> Tensor:
            return ((_to_vector(one) - _to_vector(other)) / scales).norm()

        steps_between = replay.length - halfway.time
        last_move = distance(after_last, last)
        contraction = (last_move / distance(after_earlier, earlier)) ** (1 / steps_between)
        remaining = last_move / (1 - contraction).clamp(min=0)

        # Only a convolution has a weight of more than two axes.
        convolves = any(tensor.ndim > 2 for tensor in last)
        floats = [tensor for tensor in last if tensor.is_floating_point()]
        eps = max(epsilon(tensor, convolves=convolves) for tensor in floats)
        has_converged = (last_move <= 4 * eps) | (remaining <= self.fixed_point_tol)
        if steps_between >= 8:
            # Coarse rounding, as of TF32, leaves the carry wandering: many steps go as far as one.
            wanders = distance(last, earlier) <= 3 * last_move
            has_converged = has_converged | (wanders & (last_move <= self.fixed_point_tol))
        if not holds_everywhere(has_converged):
            raise RuntimeError(
                f"Implicit needs a fixed point, but after {replay.length} steps the carry is still "
                f"an estimated {largest(remaining):.2g} of its size away from one, over "
                f"fixed_point_tol={self.fixed_point_tol}. Take more steps, turn dropout off, or "
                "use Checkpoint()."
            )

    def _backward(self, replay: Replay, backward: BackwardPass) -> Grads:
        carry_cotangents, y_cotangents = replay.divide_outputs(backward.cotangents)
        if any(cotangent is not None for cotangent in y_cotangents):
            raise RuntimeError(
                "Implicit differentiates the last carry alone, not the steps' outputs or losses. "
                "Compute the loss from the last carry, or use Checkpoint()."
            )
        point, expected_carry = replay.divide_outputs(backward.saved)
        target = _grads_to_vector(carry_cotangents, point)

        def solve(outputs: list[Tensor], pullback: Pullback) -> tuple[Grads, list[Tensor]]:
            def pull(vector: Tensor) -> Grads:
                return pullback(_from_vector(vector, point) + y_cotangents)

            def apply_matrix(vector: Tensor) -> Tensor:
                return vector - _grads_to_vector(replay.divide(pull(vector)).carry, point)

            with replay.progress_bar("solve", self.max_iter) as bar:
                solution = bicgstab.solve(
                    apply_matrix, target, tol=self.tol, max_iter=self.max_iter, bar=bar
                )
            return pull(solution), outputs

        grads, outputs = replay.linearise(backward.inputs, point, range(1), solve)
        replayed_carry, _ = replay.divide_outputs(outputs)
        check = replay.new_check()
        replay.compare(check, replayed_carry, expected_carry)
        check.verify(wait=True)
        return [None] * len(point) + grads[len(point) :]


def _check_loop(loop: Loop) -> None:
    if loop.xs is not None:
        raise ValueError(
            "Implicit needs the same step each time, so no xs, per_step() or steps(). "
            "Pass the data in args, or as one batch."
        )
    carry, _ = trees.split(loop.carry)
    if any(tensor.is_complex() for tensor in carry):
        raise TypeError("Implicit takes no complex carry. Use Checkpoint().")


def _scales(
    first: list[Tensor], second: list[Tensor], last: list[Tensor], after_last: list[Tensor]
) -> Tensor:
    """Return for each entry of the carry's vector the size to which its distance is compared.

    That is the size of its tensor, so that a large one hides no other, and of the entries that
    move, so that a constant hides nothing. A tensor that is smaller than most gets their size.
    """
    indices = [index for index, tensor in enumerate(first) if tensor.is_floating_point()]
    norms = []
    for index in indices:
        moves = (last[index] != first[index]) | (after_last[index] != last[index])
        candidates = (last[index], last[index] - first[index], second[index] - first[index])
        candidate_norms = [torch.where(moves, candidate, 0).norm() for candidate in candidates]
        norms.append(torch.stack(candidate_norms).max())

    sizes = torch.stack(norms)
    median = torch.where(sizes > 0, sizes, torch.nan).nanmedian().nan_to_num(1)
    sizes = torch.maximum(sizes, median) * len(indices) ** 0.5
    pairs = zip(sizes, indices, strict=True)
    return torch.cat([size.expand(first[index].numel()) for size, index in pairs])


def _to_vector(carry: list[Tensor]) -> Tensor:
    """Return the floating-point entries of a carry as one vector."""
    return torch.cat([tensor.reshape(-1) for tensor in carry if tensor.is_floating_point()])


def _grads_to_vector(grads: Grads, carry: list[Tensor]) -> Tensor:
    """Return the gradients of a carry as one vector, with zeros for None."""
    pairs = zip(grads, carry, strict=True)
    dense = [torch.zeros_like(tensor) if grad is None else grad for grad, tensor in pairs]
    return _to_vector(dense)


def _from_vector(vector: Tensor, carry: list[Tensor]) -> Grads:
    """Cut a vector into cotangents of `carry`."""
    sizes = [tensor.numel() for tensor in carry if tensor.is_floating_point()]
    pieces = iter(vector.split(sizes))
    cotangents: Grads = []
    for tensor in carry:
        if tensor.is_floating_point():
            cotangents.append(next(pieces).reshape(tensor.shape).to(tensor.dtype))
        else:
            cotangents.append(None)
    return cotangents
