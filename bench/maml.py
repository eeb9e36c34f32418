"""The contenders for MAML's meta-gradient, for any model."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import diffparams as dp
from bench import peers
from bench.models import Batch
from bench.workload import Contender, Result, Run


class Job(NamedTuple):
    """`steps` of SGD on each task's support set, then the gradient of the mean query loss."""

    loss: peers.Loss
    net: nn.Module
    support: Batch
    query: Batch
    steps: int
    lr: float

    def tasks(self) -> list[tuple[Batch, Batch]]:
        support, query = (zip(*batch, strict=True) for batch in (self.support, self.query))
        return list(zip(support, query, strict=True))


def contenders(job: Job, *, has_norms: bool = False) -> dict[str, Contender]:
    """Each returns the gradient by the initial weights."""
    return {
        "loop": Contender(partial(loop, job)),
        "ours": Contender(partial(ours, job)),
        "ours-compiled": Contender(partial(ours, job, compile=True)),
        "ours-backward": Contender(partial(ours_with_backward, job, compile=True)),
        "vmap": Contender(partial(raw_vmap, job, has_norms)),
        "torch-compile": Contender(partial(raw_vmap, job, True, wrap=_compiled)),
        "cuda-graphs": Contender(partial(raw_vmap, job, True, wrap=peers.with_cuda_graphs)),
        "higher": Contender(partial(with_higher, job)),
        "torchopt": Contender(partial(with_torchopt, job)),
        "jax": peers.jax_contender(job.net, partial(with_jax, job)),
    }


def ours(job: Job, **options: Any) -> Run:
    loss, net, support, query, steps, lr = job
    sgd, params = dp.updaters.SGD(lr), dict(net.named_parameters())

    def run() -> Result:
        losses = dp.maml(loss, net, sgd, support, query, steps=steps, **options).losses
        return dict(
            zip(params, torch.autograd.grad(losses.mean(), [*params.values()]), strict=True)
        )

    return run


def ours_with_backward(job: Job, **options: Any) -> Run:
    loss, net, support, query, steps, lr = job
    sgd, params = dp.updaters.SGD(lr), dict(net.named_parameters())

    def run() -> Result:
        dp.maml(loss, net, sgd, support, query, steps=steps, backward=True, **options)
        grads = {name: param.grad for name, param in params.items()}
        for param in params.values():
            param.grad = None
        return grads

    return run


def loop(job: Job) -> Run:
    loss, tasks = peers.stateless(job.loss, job.net), job.tasks()

    def run() -> Result:
        for support, query in tasks:
            params = dict(job.net.named_parameters())
            for _ in range(job.steps):
                value = loss(params, support)
                grads = torch.autograd.grad(value, list(params.values()), create_graph=True)
                pairs = zip(params.items(), grads, strict=True)
                params = {name: param.add(grad, alpha=-job.lr) for (name, param), grad in pairs}
            (loss(params, query) / len(tasks)).backward()
        return peers.take_grads(job.net)

    return run


def query_loss(job: Job, loss: Any, grad: Any, params: Any, support: Any, query: Any) -> Any:
    """One task's objective, in torch.func or in JAX."""
    for _ in range(job.steps):
        grads = grad(loss)(params, support)
        params = {name: param - job.lr * grads[name] for name, param in params.items()}
    return loss(params, query)


_compiled = partial(torch.compile, fullgraph=True)


def raw_vmap(job: Job, has_norms: bool, *, wrap: peers.Wrapper | None = None) -> Run:
    task = partial(query_loss, job, peers.stateless(job.loss, job.net), torch.func.grad)
    vmap = partial(torch.func.vmap, in_dims=(None, 0, 0))

    def backward_outside() -> Result:
        vmap(task)(dict(job.net.named_parameters()), job.support, job.query).mean().backward()
        return peers.take_grads(job.net)

    def mean_grads(params: Result, support: Batch, query: Batch) -> dict[str, Tensor]:
        grads = vmap(torch.func.grad(task))(params, support, query)
        return {name: grad.mean(0) for name, grad in grads.items()}

    # torch.compile takes no second derivative from outside, so both are inside its graph.
    whole = mean_grads if wrap is None else wrap(mean_grads)
    grad_inside = partial(whole, peers.detached_params(job.net), job.support, job.query)

    # Differentiated from outside vmap, torch's affine norm layers give a wrong gradient.
    return grad_inside if has_norms else backward_outside


def with_higher(job: Job) -> Run:
    import higher

    net, tasks = copy.deepcopy(job.net), job.tasks()
    sgd = torch.optim.SGD(net.parameters(), lr=job.lr)

    def run() -> Result:
        for support, query in tasks:
            with higher.innerloop_ctx(net, sgd, copy_initial_weights=False) as (fast, optimizer):
                for _ in range(job.steps):
                    optimizer.step(job.loss(fast, support))
                (job.loss(fast, query) / len(tasks)).backward()
        return peers.take_grads(net)

    return run


def with_torchopt(job: Job) -> Run:
    import torchopt

    net, tasks = copy.deepcopy(job.net), job.tasks()
    optimizer = torchopt.MetaSGD(net, lr=job.lr)

    def run() -> Result:
        initial = torchopt.extract_state_dict(net, by="reference")
        for support, query in tasks:
            for _ in range(job.steps):
                optimizer.step(job.loss(net, support))
            (job.loss(net, query) / len(tasks)).backward()
            torchopt.recover_state_dict(net, initial)
        return peers.take_grads(net)

    return run


def with_jax(job: Job) -> Run:
    import jax

    from bench import jax_twin

    task = partial(query_loss, job, jax_twin.loss(job.loss, job.net), jax.grad)
    grad = jax.grad(lambda *args: jax.vmap(task, in_axes=(None, 0, 0))(*args).mean())
    batches = (jax_twin.batch(job.net, batch) for batch in (job.support, job.query))
    return jax_twin.jitted(grad, jax_twin.params(job.net), *batches)
