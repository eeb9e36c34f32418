"""Forward-mode differentiation of a loop, handed to `backward()` as a Jacobian."""

from __future__ import annotations

import dataclasses
import functools

import torch
from torch import Tensor

from diffparams._compile.sweep import LoopInputs, divide_inputs
from diffparams._loops.forward_mode.basis import TangentBasis
from diffparams._loops.forward_mode.rollout import Rollout, join_blocks
from diffparams._loops.method import Method, Reverse
from diffparams._loops.methods.attach import any_needs_grad, attach_schedule, refuse_tracing
from diffparams._loops.scan import Loop
from diffparams._model import trees
from diffparams._model.batches import checks
from diffparams._model.trees import TreeSpec
from diffparams._ops.derivatives import Grads, detached
from diffparams._ops.recompute import BackwardPass
from diffparams._torch import engine, functorch
from diffparams._utils.pytrees import PyTree
from diffparams._utils.replay_context import ReplayContext

_MOST_NUMBERS = 2**28
"""The most numbers that the tangents of the carry and of the inputs may have."""


@dataclasses.dataclass(frozen=True)
class Forward(Method):
    """The gradient of `Reverse`, in memory that does not grow: for a few hyperparameters.

    Every step carries one tangent per number that requires grad in the carry and in `args`, so
    detach the initial weights. Nothing is replayed.

    Example:
        >>> rate = torch.tensor(2.0, requires_grad=True)
        >>> def step(x, _, rate):
        ...     return rate * x, None
        >>> method = dp.methods.Forward()
        >>> last, _ = dp.unroll(step, torch.ones(()), args=(rate,), length=3, method=method)
        >>> last.backward()
        >>> rate.grad
        tensor(12.)
    """

    def _run(self, loop: Loop) -> tuple[PyTree, PyTree]:
        if not torch.is_grad_enabled() or functorch.forward_mode_active():
            return Reverse()._run(loop)
        refuse_tracing(self)
        _refuse_saved_tensor_hooks()
        inputs, tree_spec = loop.split()
        wanted = [index for index, tensor in enumerate(inputs) if functorch.needs_grad(tensor)]
        if all(inputs[index].numel() == 0 for index in wanted):
            wanted = []
        rollout = _rollout(loop, inputs, tree_spec, wanted)

        blocks = []
        for block in rollout.blocks(single_first_step=True):
            outputs, _ = trees.split((rollout.carry.value, block.value))
            if any_needs_grad(outputs):
                raise checks.capture_error(loop.name, "Forward")
            blocks.append(block)
            del outputs
        ys = join_blocks(blocks, mapped=True)

        outputs, result_spec = trees.split((rollout.carry.value, ys.value))
        tangents = rollout.carry.tangents + ys.tangents
        moving = {index: tangent for index, tangent in enumerate(tangents) if tangent is not None}
        outputs = attach_schedule(
            self,
            functools.partial(_multiply_by_jacobian, wanted=wanted, moving=list(moving)),
            inputs=inputs,
            outputs=outputs,
            saved=list(moving.values()),
            context=ReplayContext(inputs),
        )
        return result_spec.fill(outputs)


def _refuse_saved_tensor_hooks() -> None:
    with engine.without_checkpointing():
        if engine.has_saved_tensor_hooks():
            raise RuntimeError(
                "Saved-tensor hooks, such as save_on_cpu(), would cut the tangents of Forward. It "
                "keeps no graph for them to move, so call it outside their block."
            )


def _rollout(loop: Loop, inputs: list[Tensor], tree_spec: TreeSpec, wanted: list[int]) -> Rollout:
    """Start `loop` on detached `inputs`, with a direction for each number of the `wanted` ones."""
    carry_count, xs_count, *_ = tree_spec.sizes()
    count = sum(inputs[index].numel() for index in wanted)
    _check(divide_inputs(inputs, carry_count=carry_count, xs_count=xs_count), count)

    values = detached(inputs)
    moving = []
    if wanted:
        moving = [index for index in range(carry_count) if values[index].is_floating_point()]
    # A scalar may be on the CPU, but not the vector of its tangents.
    device = next((value.device for value in values if not value.is_cpu), torch.device("cpu"))
    for index in moving + wanted:
        values[index] = values[index].to(device)

    tangents = TangentBasis(values, wanted, mapped=True).unit_tangents()
    for index in moving:
        if tangents[index] is None:
            value = values[index]
            tangents[index] = torch.zeros(count, *value.shape, dtype=value.dtype, device=device)

    carry, xs, step, args = tree_spec.fill(values)
    parts = divide_inputs(tangents, carry_count=carry_count, xs_count=xs_count)
    loop = loop._replace(step=step, carry=carry, xs=xs, args=args)
    return Rollout(loop, parts.carry, parts.shared, mapped=True, keeps_zeros=True)


def _check(inputs: LoopInputs[Tensor], direction_count: int) -> None:
    if any_needs_grad(inputs.xs):
        raise ValueError(
            "Forward cannot differentiate by data that differ at each step. Use Checkpoint()."
        )
    if any(tensor.is_complex() for tensor in inputs.flat()):
        raise TypeError("Forward takes no complex tensors. Use Checkpoint().")
    carry_size = sum(tensor.numel() for tensor in inputs.carry)
    if direction_count * (direction_count + carry_size) > _MOST_NUMBERS:
        raise ValueError(
            f"Forward would carry {direction_count:,} tangents of {carry_size:,} numbers each: it "
            "is for a few hyperparameters. Pass detach(model), or use Checkpoint()."
        )


def _multiply_by_jacobian(backward: BackwardPass, *, wanted: list[int], moving: list[int]) -> Grads:
    """Return the gradients of the `wanted` inputs, from the saved tangents of `moving` outputs."""
    products = []
    for index, tangent in zip(moving, backward.saved, strict=True):
        cotangent = backward.cotangents[index]
        if cotangent is not None:
            products.append((tangent * cotangent).reshape(len(tangent), cotangent.numel()).sum(1))

    grads: Grads = [None] * len(backward.inputs)
    if not products:
        return grads
    sizes = [backward.inputs[index].numel() for index in wanted]
    flat_grad = functools.reduce(torch.add, products)
    for index, grad in zip(wanted, flat_grad.split(sizes), strict=True):
        grads[index] = grad.reshape(backward.inputs[index].shape).to(backward.inputs[index])
    return grads
