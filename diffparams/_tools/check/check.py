"""`check`: test our derivatives on the user's model."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from diffparams._model import trees
from diffparams._model.batches import checks
from diffparams._model.gradient import Loss, differentiate
from diffparams._model.inspection import LossCall
from diffparams._model.model import Model, check_single, functional, with_tensors
from diffparams._model.selection import Only, narrowed
from diffparams._model.vectorise import vmap_or_loop
from diffparams._model.verb import verb
from diffparams._tools import slow_paths
from diffparams._tools.check import differences, precise
from diffparams._tools.check.agreement import disagreement, learning_rate
from diffparams._tools.check.differences import Finding, Measurement, Params
from diffparams._tools.check.oracle import Oracle
from diffparams._tools.check.precise import same_random_numbers
from diffparams._tools.check.report import Report
from diffparams._tools.check.vectorised import difference_from_loop
from diffparams._torch import functorch
from diffparams._utils import call_context
from diffparams._utils.call_context import CallContext
from diffparams._utils.pytrees import PyTree


@verb
def check(
    loss: Loss,
    model: Model | nn.Module,
    batch: PyTree,
    *,
    args: tuple[PyTree, ...] = (),
    only: Only = None,
) -> Report:
    """Compare the first and second derivatives of a loss with float64 finite differences.

    Both ways of running are tested, in a loop and vectorised over clients, on copies and with the
    random numbers held fixed. `client_grads`, `client_stats`, `federated_round` and `maml` are
    each compared with their own loop, on two clients that differ. Two clients' gradients and three
    training steps are also compared with plain torch on the module itself, which is then put back
    as it was; no other thread may use it meanwhile. It costs about sixty gradients and one trace,
    so use a small batch. An exception of the loss itself is raised as it is.

    Args:
        loss: `loss(net, batch, *args) -> scalar`. With `(scalar, aux)`, `aux` is ignored.
        model: One Model or module, which is not changed.
        batch: One client's batch, with no client axis.
        args: Further inputs of the loss.
        only: As in `gradient`.

    Returns:
        A `Report`. Its `ok` is the verdict, and its `problems` say what is wrong.

    Example:
        >>> net = nn.ModuleDict({"used": nn.Linear(2, 1), "spare": nn.Linear(2, 1, bias=False)})
        >>> report = dp.check(lambda net, x: net["used"](x).tanh().sum(), net, torch.randn(4, 2))
        >>> report.ok, report.vectorised, report.no_gradient
        (True, True, ('spare.weight',))
    """
    args = checks.check_args(args)
    call = _checked_call(loss, narrowed(functional(model), only), batch, args)
    with same_random_numbers(call.model) as start, torch.no_grad():
        grads = differentiate(call.loss, call.model, call.batch, call.args, has_aux=None).grads
        is_random = start.has_moved()
        loops, slow_ops = _vmap_fallbacks(call)
        uncompiled = slow_paths.obstacles_to_tracing(_under_vmap, call, name="loss")
    named_grads = dict(zip(call.model.params, grads, strict=True))

    padding_rows: dict[str, int] = {}
    wide_call = _in_float64(call, padding_rows)
    refusal = _refusal_of_a_graph(call)
    if refusal is None:
        first_order, second_order = _compare_with_differences(wide_call, padding_rows)
    else:
        first_order = Finding(math.nan)
        second_order = Finding(math.nan, f"There is no second derivative: {refusal}")
    problems = [first_order.problem, second_order.problem]
    rate = learning_rate(call.model, grads)
    if not (loops or any(problems)):
        problems.append(difference_from_loop(wide_call, rate=rate, is_random=is_random))
    dropped_state: set[str] = set()
    if isinstance(model, nn.Module):
        oracle = Oracle(loss, model, batch, args, names=call.model.params)
        with torch.no_grad():
            problems.append(disagreement(call, oracle, rate=rate))
        dropped_state = oracle.changed_attributes

    return Report(
        ok=not any(problems),
        problems=tuple(problem for problem in problems if problem is not None),
        first_order_error=first_order.error,
        second_order_error=second_order.error,
        vectorised=not loops,
        compilable=not uncompiled,
        fallbacks=(*(loops or slow_ops), *uncompiled),
        no_gradient=tuple(name for name, grad in named_grads.items() if grad is None),
        zero_gradient=tuple(name for name, grad in named_grads.items() if _is_zero(grad)),
        dropped_state=tuple(sorted(dropped_state)),
    )


def _checked_call(loss: Loss, model: Model, batch: PyTree, args: tuple[PyTree, ...]) -> LossCall:
    """Check the arguments, and cut them off from the caller's graphs."""
    checks.check_loss(loss, model)
    check_single(model, "check()")
    checks.check_devices(model=model, batch=batch, args=args)
    if functorch.transforms_active() or call_context.is_tracing():
        raise RuntimeError("check() reads values, so call it outside torch.func and compile().")
    return LossCall(
        loss=loss,
        model=trees.map_tensors(Tensor.detach, model),
        batch=trees.map_tensors(_as_leaf, batch),
        args=trees.map_tensors(Tensor.detach, args),
    )


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _is_zero(grad: Tensor | None) -> bool:
    return grad is not None and not grad.any()


def _in_a_loop(call: LossCall, *, first_order: bool = True) -> Measurement:
    """Take the gradient as a loop over the clients does."""
    result = differentiate(
        call.loss, call.model, call.batch, call.args, has_aux=None, first_order=first_order
    )
    grads = dict(zip(call.model.params, result.dense(call.model), strict=True))
    return Measurement(loss=result.loss, grads=grads)


def _under_vmap(call: LossCall, *, first_order: bool = True) -> Measurement:
    """Take the gradient as a chunk of one client does."""

    def one_client(batch: PyTree, _: Tensor) -> Measurement:
        return _in_a_loop(call._replace(batch=batch), first_order=first_order)

    batches = trees.map_tensors(lambda tensor: tensor[None], call.batch)
    # The zeros give `vmap` an axis even if the batch has no tensor.
    stacked = vmap_or_loop(one_client, batches, torch.zeros(1), key="check")
    return trees.map_tensors(lambda tensor: tensor[0], stacked)


def _vmap_fallbacks(call: LossCall) -> tuple[list[str], list[str]]:
    """Return why the clients would loop, and which ops torch would run once per client."""
    with CallContext() as context:
        _under_vmap(call)
        loops = context.take_notes()
    return loops, slow_paths.describe_slow_ops(context.slow_ops)


def _refusal_of_a_graph(call: LossCall) -> str | None:
    """Return why the loss, which has run without one, cannot run with an outer graph."""
    try:
        _measure(_in_a_loop, call, dict(call.model.params))
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        return str(error)
    return None


def _in_float64(call: LossCall, padding_rows: dict[str, int]) -> LossCall:
    """Return the call in double precision. Each run of its loss fills in the `padding_rows`."""
    return LossCall(
        loss=precise.in_float64(call.loss, padding_rows),
        model=trees.map_tensors(precise.to_float64, call.model),
        batch=trees.map_tensors(precise.to_float64, call.batch),
        args=trees.map_tensors(precise.to_float64, call.args),
    )


def _compare_with_differences(
    wide_call: LossCall, padding_rows: dict[str, int]
) -> tuple[Finding, Finding]:
    """Return the findings on the first and the second derivative, each from the worse path."""
    params = dict(wide_call.model.params)
    # This run fills in the padding rows.
    _measure(_in_a_loop, wide_call, params)
    direction = differences.random_direction(params, padding_rows, seed=0)
    offset = differences.random_direction(params, padding_rows, seed=1)

    first_order = []
    second_order = []
    for path in (_in_a_loop, _under_vmap):
        measure = functools.partial(_measure, path, wide_call)
        first, second = differences.compare(measure, params, direction, offset)
        first_order.append(first)
        second_order.append(second)
    return max(first_order, key=_severity), max(second_order, key=_severity)


def _measure(
    path: Callable[..., Measurement], call: LossCall, params: Params, *, create_graph: bool = False
) -> Measurement:
    model = with_tensors(call.model, params=list(params.values()))
    # Grad mode is on even for values: a checkpoint would otherwise recompute in float32.
    with same_random_numbers(model), torch.enable_grad(), CallContext() as context:
        measured = path(call._replace(model=model), first_order=not create_graph)
        context.take_notes()
    grads = {name: measured.grads[name] for name in params}
    if not create_graph:
        grads = {name: grad.detach() for name, grad in grads.items()}
    return Measurement(loss=measured.loss.detach(), grads=grads)


def _severity(finding: Finding) -> tuple[bool, float]:
    return finding.problem is not None, differences.nan_as_inf(finding.error)
