"""`adapt`: differentiable training steps of one model, or of each member of a stack."""

from __future__ import annotations

from collections.abc import Iterable
from typing import cast

from torch import Tensor, nn

from diffparams._clients import members
from diffparams._clients.client_updaters import fitted_to, is_stack
from diffparams._clients.members import AdaptedFields
from diffparams._compile.background import Compile
from diffparams._loops.method import DEFAULT_METHOD, Method
from diffparams._loops.methods.checkpoint import Checkpoint
from diffparams._loops.training import (
    Adapted,
    InnerLoop,
    TrainInputs,
    initial_state,
    last_step,
    new_recorder,
    train,
    when_read,
)
from diffparams._map import ranks
from diffparams._map.ranks import ProcessGroup
from diffparams._model import sharing, tensor_models, trees
from diffparams._model.batches import checks, shared
from diffparams._model.batches.steps import UnreadSteps, read
from diffparams._model.gradient import Loss, Objective
from diffparams._model.model import Model
from diffparams._model.selection import Only, narrowed, widened
from diffparams._model.taps.names import check_names
from diffparams._model.verb import verb
from diffparams._utils.call_context import CallContext
from diffparams._utils.pytrees import PyTree
from diffparams.updaters._base import Updater


@verb
def adapt(
    loss: Loss,
    model: Model | nn.Module | PyTree,
    updater: Updater | Model,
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
    taps: Iterable[str] = (),
    client_args: tuple[PyTree, ...] = (),
    chunk_size: int | None = None,
    vmap: bool | None = None,
    group: ProcessGroup | None = None,
    record: bool = False,
) -> Adapted:
    """Train a model for some steps, so that gradients flow back through the training.

    They reach the initial weights, the updater, the state, the batch and `args`. A parameter that
    the loss does not use stays as it is.

    Each step is `params, state = updater.update(grads, state, params)`, with the gradient of the
    loss at the present parameters.

    If the model or the updater is a `stack`, each of its members trains on its own, and the other
    may be one for all. A member that diverges has NaN losses, and changes no other.

    Args:
        loss: `loss(net, batch, *args) -> scalar`.
        model: The initial Model or module, which is not changed. Or a tensor or a pytree of
            tensors, which the loss then gets as `net`, and whose names are key paths.
        updater: Makes new parameters from gradients.
        batch: A pytree that every step reuses, `per_step(batches)` or `steps(source)`. Any
            step's batch may be `micro_batches(...)`. For members, it has those along axis 0, as the
            batches of `federated_round` have, or is `shared(...)` by all.
        args: Further inputs of the loss.
        steps: By default 1, or as many as `per_step` or `steps` gives.
        state: The updater's state to start from; by default `updater.init(model.params)`. For
            members, it is one for all or a stack.
        first_order: Treat the inner gradients as constants.
        proximal: Adds `proximal / 2 * |w - w0|^2` to the loss.
        method: How the loop is differentiated.
        compile: Compile the step, once for any number of steps.
            With "background", calls run uncompiled until the program is ready.
        progress: Show a progress bar for each sweep, and one over the members.
        has_aux: Whether the loss returns `(scalar, aux)`.
        only: Train these parameters alone, named as in `gradient`. The updater sees no others.
            Those stay as they are, and gradients still flow back to them.
        taps: Names, as for `Taps`, whose records of the last step to return too.
        client_args: For members, as in `client_grads`; so are `chunk_size` and `vmap`.
        group: For members, a `torch.distributed` process group, each rank of which passes its own.
            `losses` then covers all ranks' members, and the rest this rank's.
        record: Keep the norms of each step's gradients, updates and weights in `.record`, and let
            `backward()` add those of the gradient by each step's weights.

    Returns:
        An `Adapted`, with the trained `model`, the updater's `state`, and `losses` of shape
        `[steps]`. For members these are stacks, and `losses` is `[members, steps]`.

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
    with ranks.join(group, "adapt()", model) as call, CallContext(trains=True):
        whole = tensor_models.as_model(model)
        model = narrowed(whole, only)
        inner_loop = make_inner_loop(
            tensor_models.loss_of(whole, loss),
            updater,
            args=args,
            steps=steps,
            first_order=first_order,
            proximal=proximal,
            method=method,
            compile=compile,
            progress=progress,
            has_aux=has_aux,
            taps=taps,
            record=record,
        )
        checks.check_loss(loss, model)
        batch = _read_batches(batch)
        if is_stack(model) or is_stack(updater):
            job, request = members.make_job(
                call,
                inner_loop,
                model,
                batch,
                state,
                client_args=client_args,
                chunk_size=chunk_size,
                vmap=vmap,
            )
            result = ranks.over_ranks(call, members.train_members, AdaptedFields)(job, request)
        else:
            _refuse_for_one(client_args=client_args, chunk_size=chunk_size, vmap=vmap, group=group)
            result = _train_one(inner_loop, model, batch, state)
    recorded = None
    if inner_loop.recorder is not None:
        recorded = inner_loop.recorder.finish(result.history, list(model.params))
    return Adapted(
        model=tensor_models.as_given(widened(result.model, whole)),
        state=when_read(result.state),
        losses=result.losses,
        aux=result.aux,
        taps=result.taps or {},
        record=recorded,
    )


def make_inner_loop(
    loss: Loss,
    updater: Updater | Model,
    *,
    args: tuple[PyTree, ...],
    steps: int | None,
    first_order: bool,
    proximal: float | Tensor,
    method: Method,
    compile: Compile,
    progress: bool,
    has_aux: bool,
    taps: Iterable[str],
    record: bool,
) -> InnerLoop:
    """Return the settings of `adapt` with these arguments."""
    checks.check_flags(progress=progress)
    objective = Objective(
        loss=loss, args=checks.check_args(args), has_aux=has_aux, taps=check_names(taps, "taps")
    )
    return InnerLoop(
        objective=objective,
        updater=cast(Updater, updater),
        steps=steps,
        first_order=first_order,
        proximal=proximal,
        method=method,
        compile=checks.check_compile(compile),
        progress=progress,
        recorder=new_recorder(record),
    )


def _refuse_for_one(**options: object) -> None:
    """Raise if one of the `options` for members was given."""
    for name, value in options.items():
        is_empty = isinstance(value, tuple) and not value
        if value is not None and not is_empty:
            raise ValueError(
                f"{name} is for the members of a stack, but adapt() got one model and one updater. "
                "Make either a stack()."
            )


def _train_one(inner_loop: InnerLoop, model: Model, batch: PyTree, state: PyTree) -> AdaptedFields:
    batch, state = shared.unmarked((batch, state))
    inner_loop, state = fitted_to(model, inner_loop, state)
    checks.check_devices(
        model=model,
        updater=inner_loop.updater,
        batch=batch,
        args=inner_loop.objective.args,
        state=state,
    )

    inputs = TrainInputs(model=model, batch=batch)
    # Checkpoint holds the first state until its backward pass has ended.
    expand_zeros = isinstance(inner_loop.method, Checkpoint) and state is None
    start = initial_state(inner_loop, inputs, state, expand_zeros=expand_zeros)
    end, outputs = train(inner_loop, inputs, start)

    state = end.updater_state
    if expand_zeros:
        # The state of a parameter that took no step is still the first one.
        state = trees.map_tensors(sharing.writable, state)
    return AdaptedFields(
        losses=outputs.losses,
        model=end.unshared(model).to_model(model),
        state=state,
        aux=outputs.aux,
        taps=last_step(outputs.taps, axis=0),
        history=outputs.history,
    )


def _read_batches(batch: PyTree) -> PyTree:
    """Read a loader that was passed in `steps()`, and refuse one that has no batch."""
    if isinstance(batch, shared.Shared):
        return shared.shared(_read_batches(batch.value))
    batches = read(batch)
    if isinstance(batch, UnreadSteps) and batch.length is None and len(batches) == 0:
        raise ValueError(
            f"The {type(batch.source).__name__} in steps() gave no batch, so adapt() would take "
            "no step. With drop_last=True, it needs at least batch_size examples. To take no "
            "step on purpose, pass steps(source, length=0)."
        )
    return batches
