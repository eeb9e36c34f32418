"""Persistent evolution strategies (Vicol, Metz and Sohl-Dickstein, 2021)."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from diffparams._compile import background
from diffparams._loops import unroll
from diffparams._loops.loop import Step, pure_step
from diffparams._map.distributed.collectives import ProcessGroup
from diffparams._map.distributed.joint import Joint, joint_if_any
from diffparams._model import binding, trees
from diffparams._model.batches import checks
from diffparams._model.trees import TreeSpec
from diffparams._model.vectorise import vectorise
from diffparams._utils import scope


class PES:
    """Estimate the gradient of a loop's summed loss by `args`, from short stretches, without bias.

    Each particle runs the loop with `args` perturbed anew in each stretch, and remembers the sum
    of its perturbations. The step need not be differentiable, and chaos does no harm.

    These are persistent evolution strategies (Vicol et al. 2021, arXiv 2112.13835): the estimate is
    the mean over the particles of `loss * sum of perturbations / sigma^2`.

    Args:
        step: `step(carry, x, *args) -> (carry, loss)`, with a scalar loss.
        carry: The first carry, which all particles start from.
        args: Their floating-point tensors and trainable parameters are perturbed, and are read
            anew at each `advance`. Let the step close over what is constant.
        particles: An even number: they come in pairs with opposite perturbations.
        sigma: The standard deviation of the perturbations.
        compile: Compile the step.
        group: A `torch.distributed` process group, whose ranks share out the `particles`. Every
            rank makes the same calls with the same arguments, and gets the whole result.

    Example:
        >>> shift = torch.tensor(0.0)
        >>> def step(x, _, shift):
        ...     return x + shift, x + shift
        >>> pes = dp.PES(step, torch.zeros(()), args=(shift,), particles=20000, sigma=0.1)
        >>> loss, (grad,) = pes.advance(length=2)
        >>> round(grad.item())
        3
    """

    def __init__(
        self,
        step: Step,
        carry: Any,
        *,
        args: tuple[Any, ...],
        particles: int,
        sigma: float,
        compile: background.Compile = False,
        group: ProcessGroup | None = None,
    ) -> None:
        self._step, self._compile, self._group = step, compile, group
        self._particles, self._sigma = particles, sigma
        with joint_if_any(group, "PES()", (carry, args)) as joint:
            checks.check_callable(step, "step", "(carry, x, *args) -> (carry, loss)")
            checks.check_flags(compile=compile == background.NAME or compile)
            checks.check_count(particles, "particles", least=2)
            if particles % 2:
                raise ValueError(f"particles come in pairs, so there cannot be {particles}.")
            if not 0 < sigma < math.inf:
                raise ValueError(f"sigma must be positive, not {sigma}.")
            self._args = checks.check_args(args)
            if not _perturbed(*trees.split(self._args)):
                raise ValueError(
                    "args holds no floating-point tensor or trainable parameter to perturb."
                )
            index, size = (0, 1) if joint is None else (joint.ranks.index, len(joint.ranks.names))
            self._pairs = range(index, particles // 2, size)
            self._start(carry, joint)

    def reset(self, carry: Any) -> None:
        """Start the loop again: all particles at `carry`, with no memory of their perturbations."""
        with joint_if_any(self._group, "PES.reset()", self._args) as joint:
            self._start(carry, joint)

    @torch.no_grad()
    def _start(self, carry: Any, joint: Joint | None) -> None:
        checks.check_devices(carry=carry, args=self._args)
        tensors, tree_spec = trees.split(carry, as_models=True)
        copies = [t.detach().clone().expand(2 * len(self._pairs), *t.shape) for t in tensors]
        if joint is not None:
            joint.agree(particles=self._particles, sigma=self._sigma, carry=carry)
            joint.meet()
        self._carry = tree_spec.fill(copies)
        self._history: list[Any] = []

    @torch.no_grad()
    def advance(self, xs: Any = None, *, length: int | None = None) -> tuple[Tensor, Any]:
        """Run one stretch, over `xs` or for `length` steps.

        Returns:
            The stretch's summed loss, as the mean over the particles; and its estimated gradient,
            which includes the effect of `args` in earlier stretches. That is a tree like `args`,
            with a dict for each module, as `accumulate` takes, and None for what is not perturbed.
        """
        with joint_if_any(self._group, "PES.advance()", self._args) as joint:
            loop = unroll.checked_loop(self._step, self._carry, xs, self._args, length, "advance")
            if not loop.length:
                raise ValueError("advance() needs at least one step.")
            tensors, tree_spec = trees.split(self._args)
            chosen = _perturbed(tensors, tree_spec)
            # A scalar may be on the CPU, but not the vector of its particles.
            devices = (
                t.device for t in trees.split((self._carry, xs))[0] + tensors if not t.is_cpu
            )
            device = next(devices, tensors[0].device)
            noise = [self._noise(tensors[index], device) for index in chosen]
            history = list(map(torch.add, self._history, noise)) if self._history else noise
            carry, totals = self._carry, noise[0].new_zeros(0)
            if self._pairs:
                own = [tensors[index] + shift for index, shift in zip(chosen, noise, strict=True)]
                extra = (self._step, self._args, chosen, own)
                loop = loop._replace(step=_all_particles, args=extra, compile=bool(self._compile))
                with scope.Scope(background=self._compile == background.NAME):
                    carry, losses = unroll.run(loop, unroll.DEFAULT_METHOD)
                totals = losses.sum(0)
            # Within a pair, the common part of the loss cancels exactly.
            half = len(self._pairs)
            weights = (totals[:half] - totals[half:]) / (self._particles * self._sigma**2)
            sums = [torch.tensordot(weights.to(h.dtype), h[:half], dims=1) for h in history]
            if joint is not None:
                joint.agree(args=self._args, xs=xs, length=loop.length)
                found = joint.finish(half, sums=sums, gathered=[totals] if half else [])
                sums, totals = found.sums, found.rows(0)

        self._carry, self._history = carry, history
        grads = {i: total.to(tensors[i].device) for i, total in zip(chosen, sums, strict=True)}
        return totals.mean(), tree_spec.like_gradients(list(map(grads.get, range(len(tensors)))))

    def _noise(self, like: Tensor, device: torch.device) -> Tensor:
        """Every rank draws for all pairs, or ranks with one seed would run the same particles."""
        half = torch.randn(self._particles // 2, *like.shape, dtype=like.dtype, device=device)
        half = half[self._pairs.start :: self._pairs.step]
        return self._sigma * torch.cat([half, -half])


def _perturbed(tensors: list[Tensor], tree_spec: TreeSpec) -> list[int]:
    flags = tree_spec.in_group("params", outside=True)
    return [i for i, flag in enumerate(flags) if flag and tensors[i].is_floating_point()]


def _all_particles(
    carries: Any, x: Any, step: Step, args: Any, chosen: list[int], perturbed: list[Tensor]
) -> Any:
    tensors, tree_spec = trees.split(args)

    def one(carry: Any, perturbed: list[Tensor]) -> Any:
        own = trees.put(tensors, chosen, perturbed)
        with binding.rewritten_under_transforms():
            carry, loss = pure_step(carry, x, step, tree_spec.fill(own))
        if not isinstance(loss, Tensor) or loss.ndim:
            raise ValueError(
                "For PES, step must return (carry, loss) with a scalar tensor as loss."
            )
        return carry, loss

    return vectorise(one, carries, perturbed, key=id(step))
