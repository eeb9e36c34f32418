"""The gradient at a fixed point, by the implicit function theorem.

At `z = step(z, args)`, a cotangent `g` of `z` gives `args` the cotangent `(d step / d args)^T u`,
where `u = g + (d step / d z)^T u`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from diffparams._loops import digests, stretches
from diffparams._loops.attach import attach
from diffparams._loops.loop import Loop, Method
from diffparams._loops.replay import Grads, Replay, Tensors, detached, inputs_of
from diffparams._loops.reverse import Reverse
from diffparams._loops.stretches import STRIDE, Mark
from diffparams._model.batches import checks
from diffparams._torch import functorch
from diffparams._utils.numerics import epsilon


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
        if not self.fixed_point_tol > 0 or not (self.tol is None or self.tol > 0):
            raise ValueError("fixed_point_tol and tol must be positive.")

    def _cuts_start(self, length: int) -> bool:
        return True

    def _run(self, loop: Loop) -> tuple[Any, Any]:
        if functorch.forward_mode_active():
            raise RuntimeError("Implicit has no forward-mode derivative. Use Reverse() under jvp.")
        if not torch.is_grad_enabled():
            return Reverse()._run(loop)
        replay, inputs, length = Replay(loop, self), inputs_of(loop), loop.length
        if loop.xs is not None:
            raise ValueError(
                "Implicit needs the same step each time, so no xs, per_step() or steps(). "
                "Pass the data in args, or as one batch."
            )
        if any(tensor.is_complex() for tensor in inputs[: replay.carried]):
            raise TypeError("Implicit takes no complex carry. Use Checkpoint().")
        values, middle = detached(inputs), length // 2
        stops = sorted({*range(STRIDE, length, STRIDE), middle, length} - {0})
        halfway: Tensors = []

        def keep(mark: Mark) -> None:
            if mark.time == middle:
                halfway.extend(mark.carry)

        outputs = stretches.record(replay, values, stops, keep)
        last, random = outputs[: replay.carried], replay.replay_context.random_state()
        after = last
        if any(map(functorch.needs_grad, inputs)):
            tree_spec = replay.result
            after = self._converged(replay, values, halfway, last, length - middle)
            replay.result = tree_spec
            replay.replay_context.set_random_state(random)

        def backward(inputs: Tensors, saved: Tensors, cotangents: Grads) -> Grads:
            replay.replay_context.set_random_state(random)
            return self._backward(replay, inputs, saved, cotangents)

        return attach(replay, inputs, outputs, last + after, backward)

    def _converged(
        self, replay: Replay, inputs: Tensors, earlier: Tensors, last: Tensors, apart: int
    ) -> Tensors:
        """The carry one step past `last`, which must be near the end of a geometric series."""

        def step(carry: Tensors) -> Tensors:
            return replay.advance(inputs, carry, range(1))[: replay.carried]

        start, after = inputs[: replay.carried], step(last)
        scales = _scales(start, step(start), last, after)

        def gap(a: Tensors, b: Tensors) -> Tensor:
            return ((_vector(a) - _vector(b)) / scales).norm()

        now, before = gap(after, last), gap(step(earlier), earlier)
        distance = now / (1 - (now / before) ** (1 / apart)).clamp(min=0)
        eps = max(epsilon(tensor) for tensor in last if tensor.is_floating_point())
        # Coarse rounding, as of TF32, leaves the carry wandering: many steps go as far as one.
        wanders = (apart >= 8) & (gap(last, earlier) <= 3 * now) & (now <= self.fixed_point_tol)
        if not _everywhere((now <= 4 * eps) | wanders | (distance <= self.fixed_point_tol)):
            raise RuntimeError(
                f"Implicit needs a fixed point, but after {replay.length} steps the carry is still "
                f"an estimated {_largest(distance):.2g} of its size away from one, over "
                f"fixed_point_tol={self.fixed_point_tol}. Take more steps, turn dropout off, or "
                "use Checkpoint()."
            )
        return after

    def _backward(
        self, replay: Replay, inputs: Tensors, saved: Tensors, cotangents: Grads
    ) -> Grads:
        size = replay.carried
        if any(cotangent is not None for cotangent in cotangents[size:]):
            raise RuntimeError(
                "Implicit differentiates the last carry alone, not the steps' outputs or losses. "
                "Compute the loss from the last carry, or use Checkpoint()."
            )
        replay.check_surroundings()
        point, absent = saved[:size], [None] * (len(cotangents) - size)
        with replay.linearised(inputs, point, range(1)) as step:

            def pulled(vector: Tensor) -> Grads:
                return step.pullback(_unvector(vector, point) + absent)

            def residual_map(vector: Tensor) -> Tensor:
                return vector - _vector(point, pulled(vector)[:size])

            with replay.bar("solve") as bar:
                bar.reset(self.max_iter)
                solution = self._solve(residual_map, _vector(point, cotangents[:size]), bar)
            grads, outputs = step.release(pulled(solution)), step.release(step.outputs)
        digests.check_replayed(self, replay.differences(outputs[:size], saved[size:]))
        return [None] * size + grads[size:]

    def _solve(self, apply: Callable[[Tensor], Tensor], target: Tensor, bar: Any) -> Tensor:
        """BiCGSTAB, which needs neither a symmetric matrix nor memory for its iterates."""
        tol = self.tol or torch.finfo(target.dtype).eps ** 0.6
        scale = target.norm()
        target = _ratio(target, scale)
        if self.tol is None:
            # The map is linear but for its rounding, which TF32 or autocast make much coarser.
            rounding = (apply(0.7 * target) / 0.7 - apply(target)).norm()
            tol = max(tol, min(8 * _largest(rounding), 0.03))
        solution, residual = torch.zeros_like(target), target
        shadow = direction = residual
        rho = shadow @ residual
        for iteration in range(1, self.max_iter + 1):
            moved = apply(direction)
            alpha = _ratio(rho, shadow @ moved)
            half = residual - alpha * moved
            smoothed = apply(half)
            omega = _ratio(smoothed @ half, smoothed @ smoothed)
            solution = solution + alpha * direction + omega * half
            residual = half - omega * smoothed
            bar.update()
            if iteration % _RESTART == 0 or _everywhere(residual.norm() <= tol):
                # The recurrence drifts from the true residual, and may have broken down.
                shadow = direction = residual = target - apply(solution)
                rho = shadow @ residual
                floor = 8 * torch.finfo(target.dtype).eps * solution.norm()
                if _everywhere(residual.norm() <= floor.clamp(min=tol, max=max(tol, 1e-3))):
                    return solution * scale
            else:
                rho, previous = shadow @ residual, rho
                beta = _ratio(rho, previous) * _ratio(alpha, omega)
                direction = residual + beta * (direction - omega * moved)
        raise RuntimeError(
            f"Implicit's linear solve has not converged: the relative residual is "
            f"{_largest(residual.norm()):.2g} after max_iter={self.max_iter}, over tol={tol:.2g}. "
            "The fixed point may not be isolated: add weight decay or proximal=, or use "
            "Checkpoint()."
        )


_RESTART = 100


def _scales(start: Tensors, second: Tensors, last: Tensors, after: Tensors) -> Tensor:
    """For each entry of the carry's vector, the size by which its distance is judged.

    That is the size of its own tensor, so that a large one hides no other, and of the entries that
    move, so that a constant hides nothing. A tensor that is smaller than most gets their size.
    """
    rows = [
        row for row in zip(start, second, last, after, strict=True) if row[0].is_floating_point()
    ]
    norms = []
    for first, *later in rows:
        moves = (later[1] != first) | (later[2] != later[1])
        parts = (later[1], later[1] - first, later[0] - first)
        norms.append(torch.stack([torch.where(moves, p, 0).norm() for p in parts]).max())
    sizes = torch.stack(norms)
    usual = torch.where(sizes > 0, sizes, torch.nan).nanmedian().nan_to_num(1)
    sizes = torch.maximum(sizes, usual) * len(rows) ** 0.5
    return torch.cat([size.expand(row[0].numel()) for size, row in zip(sizes, rows, strict=True)])


def _vector(like: Tensors, values: Grads | None = None) -> Tensor:
    """The floating-point entries of `like` as one vector; or of `values`, with zeros for None."""
    pairs = zip(like, like if values is None else values, strict=True)
    parts = [torch.zeros_like(t) if v is None else v for t, v in pairs if t.is_floating_point()]
    return torch.cat([part.reshape(-1) for part in parts])


def _unvector(vector: Tensor, like: Tensors) -> Grads:
    pieces = iter(vector.split([t.numel() for t in like if t.is_floating_point()]))
    return [
        next(pieces).reshape(t.shape).to(t.dtype) if t.is_floating_point() else None for t in like
    ]


def _ratio(a: Tensor, b: Tensor) -> Tensor:
    """`a / b`, or zero where the solve is exact already."""
    return torch.where(b == 0, 0, a / b)


def _everywhere(condition: Tensor) -> bool:
    return functorch.on_plain(lambda plain: bool(plain.all()), condition)


def _largest(value: Tensor) -> float:
    return functorch.on_plain(lambda plain: plain.max().item(), value)
