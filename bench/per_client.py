"""The contenders for every client's gradient, for any model."""

from __future__ import annotations

import copy
import warnings
from functools import partial

import torch
from torch import nn

import diffparams as dp
from bench import peers
from bench.models import Batch, cross_entropy
from bench.peers import Loss, Wrapper
from bench.workload import Contender, Result, Run


def contenders(net: nn.Module, batches: Batch, loss: Loss = cross_entropy) -> dict[str, Contender]:
    """Each returns `{name: [clients, *shape]}`.

    `batches` is `(x, y)`, both `[clients, examples, ...]`, and `loss` a mean over the examples.
    """
    job = (loss, net, batches)
    return {
        "loop": Contender(partial(loop, *job)),
        "ours": Contender(partial(ours, *job)),
        "ours-compiled": Contender(partial(ours, *job, compile=True)),
        "vmap": Contender(partial(raw_vmap, *job)),
        "cuda-graphs": Contender(partial(raw_vmap, *job, wrap=peers.with_cuda_graphs)),
        "opacus": Contender(partial(opacus_summed, *job)),
        **peers.jax_layouts(net, partial(jax_vmap, *job)),
        "one-backward": Contender(
            partial(one_backward, *job),
            expect=lambda grads: {name: grad.mean(0) for name, grad in grads.items()},
            note="for scale: an ordinary backward pass, which gives only the clients' mean",
        ),
    }


def ours(loss: Loss, net: nn.Module, batches: Batch, **options: object) -> Run:
    return lambda: dp.client_grads(loss, net, batches, **options).grads


def loop(loss: Loss, net: nn.Module, batches: Batch) -> Run:
    names, params = zip(*net.named_parameters(), strict=True)

    def run() -> Result:
        rows = [torch.autograd.grad(loss(net, b), params) for b in zip(*batches, strict=True)]
        return dict(zip(names, map(torch.stack, zip(*rows, strict=True)), strict=True))

    return run


def raw_vmap(loss: Loss, net: nn.Module, batches: Batch, wrap: Wrapper | None = None) -> Run:
    grads = torch.func.vmap(torch.func.grad(peers.stateless(loss, net)), in_dims=(None, 0))
    if wrap is not None:
        grads = wrap(grads)
    return partial(grads, peers.detached_params(net), batches)


def opacus_summed(loss: Loss, net: nn.Module, batches: Batch) -> Run:
    """Opacus gives a gradient per example; a client's is the mean of its examples'."""
    from opacus import GradSampleModule

    warnings.filterwarnings("ignore", "Full backward hook is firing")
    net = copy.deepcopy(net)
    wrapped = GradSampleModule(net)
    merged, shape = tuple(t.flatten(0, 1) for t in batches), batches[0].shape[:2]

    def run() -> Result:
        loss(wrapped, merged).backward()
        grads = {k: p.grad_sample.unflatten(0, shape).mean(1) for k, p in net.named_parameters()}
        wrapped.zero_grad(set_to_none=True)
        return grads

    return run


def jax_vmap(loss: Loss, net: nn.Module, batches: Batch, *, transposed: bool = False) -> Run:
    import jax

    from bench import jax_twin

    twin, params = jax_twin.problem(loss, net, transposed=transposed)
    grads = jax.vmap(jax.grad(twin), in_axes=(None, 0))
    return jax_twin.jitted(grads, params, jax_twin.batch(net, batches))


def one_backward(loss: Loss, net: nn.Module, batches: Batch) -> Run:
    names, params = zip(*net.named_parameters(), strict=True)
    merged = tuple(tensor.flatten(0, 1) for tensor in batches)
    return lambda: dict(zip(names, torch.autograd.grad(loss(net, merged), params), strict=True))
