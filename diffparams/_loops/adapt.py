"""`adapt`: differentiable training steps of one model."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from diffparams._compile.background import Compile
from diffparams._loops import inner
from diffparams._loops.checkpoint import Checkpoint
from diffparams._loops.inner import Adapted, Learner, Schedule
from diffparams._loops.loop import Method
from diffparams._loops.unroll import DEFAULT_METHOD
from diffparams._map.executor import Chunk, Route
from diffparams._model import trees
from diffparams._model.batches import checks
from diffparams._model.batches.steps import read
from diffparams._model.gradient import Loss, Objective
from diffparams._model.model import Model, check_single, functional
from diffparams._model.verb import verb
from diffparams._utils import scope
from diffparams.updaters._base import Updater


@verb
def adapt(
    loss: Loss,
    model: Model | nn.Module,
    updater: Updater,
    batch: Any,
    *,
    args: tuple[Any, ...] = (),
    steps: int | None = None,
    state: Any = None,
    first_order: bool = False,
    proximal: float | Tensor = 0.0,
    method: Method = DEFAULT_METHOD,
    compile: Compile = False,
    progress: bool = False,
    has_aux: bool = False,
) -> Adapted:
    """Train a model for some steps, so that gradients flow back through the training.

    They reach the initial weights, the updater, the state, the batch and `args`. A parameter that
    the loss does not use stays as it is.

    Each step is `params, state = updater.update(grads, state, params)`, with the gradient of the
    loss at the present parameters.

    Args:
        loss: `loss(net, batch, *args) -> scalar`.
        model: The initial Model or module, which is not changed.
        updater: Makes new parameters from gradients.
        batch: A pytree that every step reuses, `per_step(batches)` or `steps(source)`. Any
            step's batch may be `micro_batches(...)`.
        args: Further inputs of the loss.
        steps: By default 1, or as many as `per_step` or `steps` gives.
        state: The updater's state to start from; by default `updater.init(model.params)`.
        first_order: Treat the inner gradients as constants.
        proximal: Adds `proximal / 2 * |w - w0|^2` to the loss.
        method: How the loop is differentiated.
        compile: Compile the step, once for any number of steps.
            With "background", calls run uncompiled until the program is ready.
        progress: Show a progress bar for each sweep.
        has_aux: Whether the loss returns `(scalar, aux)`.

    Returns:
        An `Adapted`, with the trained `model`, the updater's `state`, and `losses` of shape
        `[steps]`.

    Example:
        >>> net = nn.Linear(1, 1, bias=False)
        >>> _ = nn.init.ones_(net.weight)
        >>> def loss(net, x):
        ...     return net(x).square().sum() / 2
        >>> adapted = dp.adapt(loss, net, dp.updaters.SGD(0.5), torch.ones(1), steps=2)
        >>> adapted.model(torch.ones(1)).backward()
        >>> adapted.losses.tolist(), net.weight.grad
        ([0.5, 0.125], tensor([[0.2500]]))
    """
    model, objective = functional(model), Objective(loss, checks.check_args(args), has_aux)
    checks.check_loss(loss, model)
    checks.check_flags(compile=compile, progress=progress)
    learner = Learner(objective, updater, first_order, proximal)
    inner.check(learner, schedule := Schedule(steps, method, progress))
    check_single(model, "adapt()")
    batch = read(batch)
    checks.check_devices(model=model, updater=updater, batch=batch, args=args, state=state)
    route, chunk = Route(False, compile_steps=bool(compile)), Chunk(model, batch, (), None)
    # Checkpoint holds the first state until its backward pass has ended.
    writable = not isinstance(method, Checkpoint) or state is not None
    with scope.Scope(trains=True):
        carry = inner.start(learner, model, state, writable=writable)
        carry, found = inner.train(learner, schedule, route, chunk, carry)
    state = carry.state if writable else trees.map_tensors(_written_out, carry.state)
    return Adapted(carry.apart(model).model(model), state, found.losses, found.aux)


def _written_out(tensor: Tensor) -> Tensor:
    """The state of a parameter that took no step is still the first."""
    return (
        tensor.contiguous() if tensor.layout == torch.strided and 0 in tensor.stride() else tensor
    )
