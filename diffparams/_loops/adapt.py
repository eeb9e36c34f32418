"""`adapt`: differentiable training steps of one model."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from diffparams._compile.background import Compile
from diffparams._loops.method import DEFAULT_METHOD, Method
from diffparams._loops.methods.checkpoint import Checkpoint
from diffparams._loops.training import Adapted, InnerLoop, TrainInputs, initial_state, train
from diffparams._model import trees
from diffparams._model.batches import checks
from diffparams._model.batches.steps import UnreadSteps, read
from diffparams._model.gradient import Loss, Objective
from diffparams._model.model import Model, check_single, functional
from diffparams._model.selection import Only, narrowed, widened
from diffparams._model.verb import verb
from diffparams._utils.call_context import CallContext
from diffparams._utils.pytrees import PyTree
from diffparams.updaters._base import Updater


@verb
def adapt(
    loss: Loss,
    model: Model | nn.Module,
    updater: Updater,
    batch: PyTree,
    *,
    args: tuple[PyTree, ...] = (),
    steps: int | None = None,
    state: PyTree = None,
    first_order: bool = False,
    proximal: float | Tensor = 0.0,
    method: Method = DEFAULT_METHOD,
    compile: Compile = False,
    progress: bool = False,
    has_aux: bool = False,
    only: Only = None,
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
        only: Train these parameters alone, named as in `gradient`. The updater sees no others.
            Those stay as they are, and gradients still flow back to them.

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
    whole = functional(model)
    model = narrowed(whole, only)
    inner_loop = InnerLoop(
        objective=Objective(loss=loss, args=checks.check_args(args), has_aux=has_aux),
        updater=updater,
        steps=steps,
        first_order=first_order,
        proximal=proximal,
        method=method,
        compile=checks.check_compile(compile),
        progress=progress,
    )
    checks.check_loss(loss, model)
    checks.check_flags(progress=progress)
    inner_loop.check()
    check_single(model, "adapt()")
    batch = _read_batches(batch)
    checks.check_devices(model=model, updater=updater, batch=batch, args=args, state=state)

    inputs = TrainInputs(model=model, batch=batch)
    # Checkpoint holds the first state until its backward pass has ended.
    expand_zeros = isinstance(method, Checkpoint) and state is None
    with CallContext(trains=True):
        start = initial_state(inner_loop, inputs, state, expand_zeros=expand_zeros)
        end, outputs = train(inner_loop, inputs, start)

    state = end.updater_state
    if expand_zeros:
        # The state of a parameter that took no step is still the first one.
        state = trees.map_tensors(_writable, state)
    trained = widened(end.unshared(model).to_model(model), whole)
    return Adapted(model=trained, state=state, losses=outputs.losses, aux=outputs.aux)


def _read_batches(batch: PyTree) -> PyTree:
    """Read a loader that was passed in `steps()`, and refuse one that has no batch."""
    batches = read(batch)
    if isinstance(batch, UnreadSteps) and batch.length is None and len(batches) == 0:
        raise ValueError(
            f"The {type(batch.source).__name__} in steps() gave no batch, so adapt() would take "
            "no step. With drop_last=True, it needs at least batch_size examples. To take no "
            "step on purpose, pass steps(source, length=0)."
        )
    return batches


def _writable(tensor: Tensor) -> Tensor:
    if tensor.layout == torch.strided and 0 in tensor.stride():
        return tensor.contiguous()
    return tensor
