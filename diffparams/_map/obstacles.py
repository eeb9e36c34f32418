"""What keeps a job from using factored gradients, or from packing its clients' examples."""

from __future__ import annotations

from diffparams._map.client_job import Job, Purpose
from diffparams._model.gradient_terms import factoring_obstacle
from diffparams._torch import engine
from diffparams._utils import call_context


def obstacle_to_factoring(job: Job) -> str | None:
    """Return why the job needs whole gradients, or None if they may stay factored."""
    if job.objective.factored:
        return None
    if job.objective.taps:
        return "taps need the whole gradients"
    if job.trains and engine.any_autocast():
        return "steps under autocast need the whole gradients"
    if job.purpose is Purpose.EVALUATE:
        return "evaluate takes no gradient"
    if job.purpose is Purpose.ADAPT_AND_SCORE:
        return "no weight is large enough for that to pay"
    if job.factoring_obstacle is not None:
        return job.factoring_obstacle
    return factoring_obstacle()


def obstacle_to_packing(job: Job) -> str | None:
    """Return why the examples of separable clients cannot run together, or None if they can."""
    if job.purpose is not Purpose.GRADIENT:
        return "it is for client_grads and client_stats"
    if job.objective.has_aux or job.client_args or job.model.batch_shape:
        return "it needs shared weights, and no aux or client_args"
    if job.objective.factored:
        return "factored=True keeps the rows in the order in which the loss makes them"
    if job.options.vmap is False or not call_context.is_eager():
        return "it needs vmap, and values on which to check the promise"
    return obstacle_to_factoring(job)
