"""`check`: test our derivatives on the user's own model."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from diffparams._model import trees
from diffparams._model.batches import checks
from diffparams._model.gradient import Loss, differentiate
from diffparams._model.model import Model, check_single, functional, with_tensors
from diffparams._model.verb import verb
from diffparams._tools.check import differences
from diffparams._tools.check.agreement import disagreements
from diffparams._tools.check.differences import Params, Verdict
from diffparams._tools.check.oracle import Oracle
from diffparams._tools.check.precise import Precise, rewinding, widened
from diffparams._tools.check.rehearsal import (
    Problem,
    alone,
    as_a_client,
    compilation,
    vectorisation,
)
from diffparams._tools.check.report import Report
from diffparams._torch import functorch
from diffparams._utils import scope


@verb
def check(
    loss: Loss, model: Model | nn.Module, batch: Any, *, args: tuple[Any, ...] = ()
) -> Report:
    """Compare the first and second derivatives of a loss with float64 finite differences.

    Both ways of running are tested, alone and vectorised over clients, on copies and with the
    random numbers held fixed. Two clients' gradients and three training steps are also compared
    with plain torch on the module itself, which is then put back as it was; no other thread may
    use it meanwhile. It costs about two dozen gradients and one trace, so use a small batch. An
    exception of the loss itself is raised as it is.

    Args:
        loss: `loss(net, batch, *args) -> scalar`. With `(scalar, aux)`, `aux` is ignored.
        model: One Model or module, which is not changed.
        batch: One client's batch, with no client axis.
        args: Further inputs of the loss.

    Returns:
        A `Report`. Its `ok` is the verdict, and its `problems` say what is wrong.

    Example:
        >>> net = nn.ModuleDict({"used": nn.Linear(2, 1), "spare": nn.Linear(2, 1, bias=False)})
        >>> report = dp.check(lambda net, x: net["used"](x).tanh().sum(), net, torch.randn(4, 2))
        >>> report.ok, report.vectorised, report.no_gradient
        (True, True, ('spare.weight',))
    """
    module, model, args = model, functional(model), checks.check_args(args)
    checks.check_loss(loss, model)
    check_single(model, "check()")
    checks.check_devices(model=model, batch=batch, args=args)
    if functorch.transforms_active() or scope.tracing():
        raise RuntimeError("check() reads values, so call it outside torch.func and compile().")
    own_model, own_args = trees.map_tensors(Tensor.detach, (model, args))
    problem = Problem(loss, own_model, trees.map_tensors(_leaf, batch), own_args)
    with rewinding(problem.device), torch.no_grad():
        grads = differentiate(*problem, has_aux=None).grads
        vectorised, slow = vectorisation(problem)
        uncompiled = compilation(problem)
    named = dict(zip(model.params, grads, strict=True))
    first, second = _verdicts(problem)
    problems = tuple(verdict.problem for verdict in (first, second) if verdict.problem)
    dropped: tuple[str, ...] = ()
    if isinstance(module, nn.Module):
        with torch.no_grad():
            oracle = Oracle(loss, module, batch, args)
            problems += tuple(disagreements(problem, oracle))
        dropped = tuple(sorted(oracle.changed))
    return Report(
        ok=not problems,
        problems=problems,
        first_order_error=first.error,
        second_order_error=second.error,
        vectorised=vectorised,
        compilable=not uncompiled,
        fallbacks=(*slow, *uncompiled),
        no_gradient=tuple(name for name, g in named.items() if g is None),
        zero_gradient=tuple(name for name, g in named.items() if g is not None and not g.any()),
        dropped_state=dropped,
    )


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _verdicts(problem: Problem) -> list[Verdict]:
    """For each order, the worse of the two ways of running."""
    loss = Precise(problem.loss)
    problem = Problem(loss, *trees.map_tensors(widened, problem[1:]))
    params = problem.model.params

    def measure(run: Any, at: Params, graph: bool) -> tuple[Tensor, Params]:
        model = with_tensors(problem.model, params=list(at.values()))
        # Grad mode is on even for values: a checkpoint would otherwise recompute in float32.
        with rewinding(problem.device), torch.enable_grad(), scope.Scope() as call:
            value, grads = run(problem._replace(model=model), not graph)
            call.take_notes()
        grads = grads if graph else [grad.detach() for grad in grads]
        return value.detach(), dict(zip(at, grads, strict=True))

    measure(alone, params, False)
    way, aside = (differences.direction(params, loss.padding, seed) for seed in (0, 1))
    ways = [
        differences.compare(functools.partial(measure, run), params, way, aside)
        for run in (alone, as_a_client)
    ]
    return [max(pair, key=_badness) for pair in zip(*ways, strict=True)]


def _badness(verdict: Verdict) -> tuple[bool, float]:
    return verdict.problem is not None, math.inf if math.isnan(verdict.error) else verdict.error
