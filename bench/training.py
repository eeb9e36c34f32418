"""The contenders for the gradient through a long training run, for any model."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import diffparams as dp
from bench import peers
from bench.models import Batch
from bench.workload import Contender, Result, Run
from diffparams.methods import Checkpoint

MOMENTUM = 0.9
BETA1, BETA2, EPS = 0.9, 0.999, 1e-8

Rule = Callable[..., tuple[Any, Any]]
"""`(lr, step, params, grads, moments) -> (params, moments)`, on tensors of torch or of JAX."""


def _momentum(lr: Any, step: Any, params: Any, grads: Any, moments: Any) -> tuple[Any, Any]:
    velocity = {k: MOMENTUM * moments[0][k] + grads[k] for k in params}
    return {k: params[k] - lr * velocity[k] for k in params}, [velocity]


def _adam(
    lr: Any, step: Any, params: Any, grads: Any, moments: Any, eps: float = EPS
) -> tuple[Any, Any]:
    mean = {k: BETA1 * moments[0][k] + (1 - BETA1) * grads[k] for k in params}
    square = {k: BETA2 * moments[1][k] + (1 - BETA2) * grads[k] * grads[k] for k in params}
    rate, correction = lr / (1 - BETA1**step), 1 / (1 - BETA2**step)
    new = {k: params[k] - rate * mean[k] / ((square[k] * correction) ** 0.5 + eps) for k in params}
    return new, [mean, square]


def _early_eps_adam(lr: Any, step: int, *tensors: Any) -> tuple[Any, Any]:
    return _adam(lr, step, *tensors, eps=EPS / (1 - BETA2**step) ** 0.5)


class Job(NamedTuple):
    """Train on `batches`, one per step; differentiate the loss on `held_out` afterwards.

    The optimiser is Adam, or else SGD with momentum.
    """

    loss: peers.Loss
    net: nn.Module
    batches: Batch
    held_out: Batch
    lr: float
    adam: bool

    @property
    def rule(self) -> Rule:
        return _adam if self.adam else _momentum

    def learnable_lr(self) -> Tensor:
        return torch.tensor(self.lr, device=self.batches[0].device, requires_grad=True)


def contenders(job: Job) -> dict[str, Contender]:
    """Each returns the gradient by the initial weights and, as "lr", by the learning rate."""
    higher = eager(with_higher, job)
    if job.adam:
        note = "its Adam adds epsilon before the bias correction; checked against a loop that does"
        higher = eager(with_higher, job, expect=lambda _: loop(job, _early_eps_adam)(), note=note)
    return {
        "loop": eager(partial(loop, rule=job.rule), job),
        "ours": eager(ours, job),
        "ours-compiled": Contender(partial(ours, job, compile=True)),
        "ours-checkpoint": Contender(partial(ours, job, compile=True, method=Checkpoint())),
        "higher": higher,
        "torchopt": eager(with_torchopt, job),
        **peers.jax_layouts(job.net, partial(with_jax, job, remat=False)),
        **peers.jax_layouts(job.net, partial(with_jax, job, remat=True), "jax-remat"),
    }


def eager(make: Callable[[Job], Run], job: Job, **options: Any) -> Contender:
    """A contender that compiles nothing, for which two steps are enough of a warm-up."""

    def build() -> Run:
        x, y = job.batches
        make(job._replace(batches=(x[:2], y[:2])))()
        return make(job)

    return Contender(build, warm=True, **options)


def _hypergradient(value: Tensor, params: dict[str, Tensor], lr: Tensor) -> Result:
    grads = torch.autograd.grad(value, [*params.values(), lr])
    return dict(zip([*params, "lr"], grads, strict=True))


def ours(job: Job, **options: Any) -> Run:
    """`options` go to `adapt`."""
    lr = nn.Parameter(job.learnable_lr())
    updater = dp.updaters.Adam(lr) if job.adam else dp.updaters.SGD(lr, MOMENTUM)

    def run() -> Result:
        adapted = dp.adapt(job.loss, job.net, updater, dp.per_step(job.batches), **options)
        value = job.loss(adapted.model, job.held_out)
        return _hypergradient(value, dict(job.net.named_parameters()), lr)

    return run


def loop(job: Job, rule: Rule) -> Run:
    loss, lr = peers.stateless(job.loss, job.net), job.learnable_lr()

    def run() -> Result:
        params = initial = dict(job.net.named_parameters())
        state = [{k: torch.zeros_like(p) for k, p in params.items()}] * (1 + job.adam)
        for step, batch in enumerate(zip(*job.batches, strict=True), 1):
            found = torch.autograd.grad(loss(params, batch), [*params.values()], create_graph=True)
            grads = dict(zip(params, found, strict=True))
            params, state = rule(lr, step, params, grads, state)
        return _hypergradient(loss(params, job.held_out), initial, lr)

    return run


def with_higher(job: Job) -> Run:
    import higher

    net, lr = copy.deepcopy(job.net), job.learnable_lr()
    make = torch.optim.Adam if job.adam else partial(torch.optim.SGD, momentum=MOMENTUM)
    plain = make(net.parameters(), lr=job.lr)

    def run() -> Result:
        options = {"copy_initial_weights": False, "override": {"lr": [lr]}}
        with higher.innerloop_ctx(net, plain, **options) as (fast, optimizer):
            for batch in zip(*job.batches, strict=True):
                optimizer.step(job.loss(fast, batch))
            return _hypergradient(job.loss(fast, job.held_out), dict(net.named_parameters()), lr)

    return run


def with_torchopt(job: Job) -> Run:
    import torchopt

    net, lr = copy.deepcopy(job.net), job.learnable_lr()
    params, initial = dict(net.named_parameters()), torchopt.extract_state_dict(net, by="reference")
    # Not use_accelerated_op=True, with which the result is some percent off.
    make = torchopt.MetaAdam if job.adam else partial(torchopt.MetaSGD, momentum=MOMENTUM)

    def run() -> Result:
        optimizer = make(net, lr=lr)
        for batch in zip(*job.batches, strict=True):
            optimizer.step(job.loss(net, batch))
        value = job.loss(net, job.held_out)
        torchopt.recover_state_dict(net, initial)
        return _hypergradient(value, params, lr)

    return run


def with_jax(job: Job, *, remat: bool, transposed: bool = False) -> Run:
    """A scan; with `remat`, it keeps only the carry of each step and recomputes the rest."""
    import jax
    import jax.numpy as jnp

    from bench import jax_twin

    loss, initial = jax_twin.problem(job.loss, job.net, transposed=transposed)

    def objective(inputs: Any, batches: Any, held_out: Any) -> Any:
        def step(carry: Any, x: Any) -> Any:
            (params, state), (count, batch) = carry, x
            grads = jax.grad(loss)(params, batch)
            return job.rule(inputs["lr"], count, params, grads, state), None

        params = {name: value for name, value in inputs.items() if name != "lr"}
        carry = params, [jax.tree.map(jnp.zeros_like, params)] * (1 + job.adam)
        body = jax.checkpoint(step, prevent_cse=False) if remat else step
        (params, _), _ = jax.lax.scan(body, carry, (1.0 + jnp.arange(len(batches[0])), batches))
        return loss(params, held_out)

    inputs = initial | {"lr": jnp.float32(job.lr)}
    batches = (jax_twin.batch(job.net, batch) for batch in (job.batches, job.held_out))
    return jax_twin.jitted(jax.grad(objective), inputs, *batches)
