"""Persistent evolution strategies (Vicol, Metz and Sohl-Dickstein, 2021)."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from diffparams._compile import background
from diffparams._loops.method import DEFAULT_METHOD
from diffparams._loops.scan import Loop
from diffparams._loops.step_checks import Step, pure_step
from diffparams._loops.unroll import checked_loop, run_loop
from diffparams._map.ranks import Gathered, JointCall, ProcessGroup, Summed, join
from diffparams._model import binding, trees
from diffparams._model.batches import checks
from diffparams._model.vectorise import vmap_or_loop
from diffparams._utils.call_context import CallContext
from diffparams._utils.pytrees import PyTree


class _Estimate(NamedTuple):
    """What some particles give: their part of each gradient, and each one's summed loss."""

    grads: Summed[list[Tensor]]
    losses: Gathered[Tensor]


class PES:
    """Estimate the gradient of a loop's summed loss by `args`, from short segments, without bias.

    Each particle runs the loop with `args` perturbed anew in each segment, and remembers the sum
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

    _carries: PyTree
    _noise_sums: list[Tensor]

    def __init__(
        self,
        step: Step,
        carry: PyTree,
        *,
        args: tuple[PyTree, ...],
        particles: int,
        sigma: float,
        compile: background.Compile = False,
        group: ProcessGroup | None = None,
    ) -> None:
        self._step = step
        self._particles = particles
        self._sigma = sigma
        self._group = group
        self._in_background = compile == background.NAME
        with join(group, "PES()", (carry, args)) as call:
            checks.check_callable(step, "step", "(carry, x, *args) -> (carry, loss)")
            self._compile = self._in_background or checks.check_compile(compile)
            checks.check_count(particles, "particles", least=2)
            if particles % 2 != 0:
                raise ValueError(f"particles come in pairs, so there cannot be {particles}.")
            if not 0 < sigma < math.inf:
                raise ValueError(f"sigma must be positive, not {sigma}.")
            self._args = checks.check_args(args)
            if not _perturbed_indices(self._args):
                raise ValueError(
                    "args holds no floating-point tensor or trainable parameter to perturb."
                )
            if call is None:
                self._pairs = range(particles // 2)
            else:
                self._pairs = range(call.ranks.index, particles // 2, len(call.ranks.names))
            self._start(carry, call)

    def reset(self, carry: PyTree) -> None:
        """Start the loop again: all particles at `carry`, with no memory of their perturbations."""
        with join(self._group, "PES.reset()", self._args) as call:
            self._start(carry, call)

    @torch.no_grad()
    def advance(self, xs: PyTree = None, *, length: int | None = None) -> tuple[Tensor, PyTree]:
        """Run one segment, over `xs` or for `length` steps.

        Returns:
            The segment's summed loss, as the mean over the particles; and its estimated gradient,
            which includes the effect of `args` in earlier segments. That is a tree like `args`,
            with a dict for each module, as `accumulate` takes, and None for what is not perturbed.
        """
        with join(self._group, "PES.advance()", self._args) as call:
            loop = checked_loop(self._step, self._carries, xs, self._args, length, verb="advance")
            if loop.length == 0:
                raise ValueError("advance() needs at least one step.")
            tensors, tree_spec = trees.split(self._args)
            indices = _perturbed_indices(self._args)
            device = _particle_device(loop)
            noises = [self._draw_noise(tensors[index], device) for index in indices]
            noise_sums = noises
            if self._noise_sums:
                noise_sums = list(map(torch.add, self._noise_sums, noises))

            carries = self._carries
            estimate = None
            if self._pairs:
                pairs = zip(indices, noises, strict=True)
                perturbed = [tensors[index] + noise for index, noise in pairs]
                carries, losses = self._run_particles(loop, indices, perturbed)
                estimate = self._estimate(losses.sum(0), noise_sums)
            if call is not None:
                call.agree(args=self._args, xs=xs, length=loop.length)
                estimate = call.combine(estimate, _Estimate)

        assert estimate is not None
        self._carries = carries
        self._noise_sums = noise_sums
        grads: list[Tensor | None] = [None] * len(tensors)
        for index, grad in zip(indices, estimate.grads, strict=True):
            grads[index] = grad.to(tensors[index].device)
        return estimate.losses.mean(), tree_spec.like_gradients(grads)

    @torch.no_grad()
    def _start(self, carry: PyTree, call: JointCall | None) -> None:
        checks.check_devices(carry=carry, args=self._args)
        tensors, tree_spec = trees.split(carry, as_models=True)
        count = 2 * len(self._pairs)
        copies = [tensor.detach().clone().expand(count, *tensor.shape) for tensor in tensors]
        if call is not None:
            call.agree(particles=self._particles, sigma=self._sigma, carry=carry)
            call.meet()
        self._carries = tree_spec.fill(copies)
        self._noise_sums = []

    def _draw_noise(self, template: Tensor, device: torch.device) -> Tensor:
        """Return the perturbations of one tensor: one for each pair, and then their opposites."""
        # Every rank draws for all pairs, or ranks with one seed would run the same particles.
        shape = (self._particles // 2, *template.shape)
        noise = torch.randn(shape, dtype=template.dtype, device=device)
        noise = noise[self._pairs.start :: self._pairs.step]
        return self._sigma * torch.cat([noise, -noise])

    def _run_particles(
        self, loop: Loop, indices: list[int], perturbed: list[Tensor]
    ) -> tuple[PyTree, Tensor]:
        """Return the particles' last carries, and their losses as `[steps, particles]`."""
        loop = loop.wrap_step(_step_of_all_particles, indices, perturbed)
        with CallContext(background=self._in_background):
            return run_loop(loop._replace(compile=self._compile), DEFAULT_METHOD)

    def _estimate(self, losses: Tensor, noise_sums: list[Tensor]) -> _Estimate:
        # Within a pair, the common part of the loss cancels exactly.
        pair_count = len(self._pairs)
        differences = losses[:pair_count] - losses[pair_count:]
        weights = differences / (self._particles * self._sigma**2)
        grads = [
            torch.tensordot(weights.to(noise.dtype), noise[:pair_count], dims=1)
            for noise in noise_sums
        ]
        return _Estimate(grads=grads, losses=losses)


def _perturbed_indices(args: tuple[PyTree, ...]) -> list[int]:
    tensors, tree_spec = trees.split(args)
    is_trainable = tree_spec.in_group("params", outside=True)
    return [
        index
        for index, tensor in enumerate(tensors)
        if is_trainable[index] and tensor.is_floating_point()
    ]


def _particle_device(loop: Loop) -> torch.device:
    """Return the loop's accelerator: a scalar may be on the CPU, but not a vector of particles."""
    tensors, _ = trees.split((loop.carry, loop.xs, loop.args))
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))


def _step_of_all_particles(
    carries: PyTree,
    x: PyTree,
    step: Step,
    args: tuple[PyTree, ...],
    indices: list[int],
    perturbed: list[Tensor],
) -> tuple[PyTree, Tensor]:
    """Take a step for each particle, with its `perturbed` tensors at `indices` of the `args`."""
    tensors, tree_spec = trees.split(args)

    def step_of_one(carry: PyTree, particle_tensors: list[Tensor]) -> tuple[PyTree, Tensor]:
        with binding.rewritten_under_transforms():
            particle_args = tree_spec.fill(trees.put(tensors, indices, particle_tensors))
            carry, loss = pure_step(carry, x, step, particle_args)
        if not isinstance(loss, Tensor) or loss.ndim != 0:
            raise ValueError(
                "For PES, step must return (carry, loss) with a scalar tensor as loss."
            )
        return carry, loss

    return vmap_or_loop(step_of_one, carries, perturbed, key=id(step))
