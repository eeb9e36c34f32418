"""The clients' norms and their clipped sum, without their gradients."""

from __future__ import annotations

import copy
import warnings
from functools import partial

import torch
from torch import Tensor, nn

import diffparams as dp
from bench import peers
from bench.models import Batch, cross_entropy, mlp
from bench.workload import Contender, Result, Run, Workload

CLIP = 0.1


def ours(
    net: nn.Module, batches: Batch, loss: peers.Loss = cross_entropy, **options: object
) -> Run:
    def run() -> Result:
        stats = dp.client_stats(loss, net, batches, clip=CLIP, **options)
        return stats.sum | {"norms": stats.norms}

    return run


def loop(net: nn.Module, batches: Batch, loss: peers.Loss = cross_entropy) -> Run:
    names, params = zip(*net.named_parameters(), strict=True)

    def run() -> Result:
        sums, norms = [torch.zeros_like(param) for param in params], []
        for batch in zip(*batches, strict=True):
            grads = torch.autograd.grad(loss(net, batch), params)
            norms.append(nn.utils.get_total_norm(grads))
            factor = (CLIP / norms[-1]).clamp(max=1)
            for total, grad in zip(sums, grads, strict=True):
                total.addcmul_(grad, factor)
        return dict(zip(names, sums, strict=True), norms=torch.stack(norms))

    return run


def raw_vmap(net: nn.Module, batches: Batch, loss: peers.Loss = cross_entropy) -> Run:
    each = torch.func.vmap(torch.func.grad(peers.stateless(loss, net)), in_dims=(None, 0))
    params = peers.detached_params(net)

    def run() -> Result:
        grads = each(params, batches)
        norms = torch.stack([grad.flatten(1).norm(dim=1) for grad in grads.values()]).norm(dim=0)
        factors = (CLIP / norms).clamp(max=1)
        return {k: torch.tensordot(factors, g, 1) for k, g in grads.items()} | {"norms": norms}

    return run


def ghost(net: nn.Module, batches: Batch) -> Run:
    """Opacus' ghost clipping: a backward pass for the norms, and a second for the sum."""
    from opacus.grad_sample import GradSampleModuleFastGradientClipping
    from opacus.optimizers import DPOptimizerFastGradientClipping
    from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping

    warnings.filterwarnings("ignore", "Full backward hook is firing")
    net, (x, y) = copy.deepcopy(net), (tensor.flatten(0, 1) for tensor in batches)
    options = {"max_grad_norm": CLIP, "loss_reduction": "sum"}
    wrapped = GradSampleModuleFastGradientClipping(net, **options)
    sgd = torch.optim.SGD(net.parameters())
    optimizer = DPOptimizerFastGradientClipping(
        sgd, noise_multiplier=0, expected_batch_size=len(x), **options
    )
    criterion = nn.CrossEntropyLoss(reduction="sum")
    loss = DPLossFastGradientClipping(wrapped, optimizer, criterion, "sum")

    def run() -> Result:
        loss(wrapped(x), y).backward()
        return {"norms": wrapped.per_sample_gradient_norms} | peers.take_grads(net)

    return run


def _contenders(net: nn.Module, batches: Batch) -> dict[str, Contender]:
    return {
        "loop": Contender(partial(loop, net, batches)),
        "ours": Contender(partial(ours, net, batches)),
        "ours-compiled": Contender(partial(ours, net, batches, compile=True)),
        "vmap": Contender(partial(raw_vmap, net, batches)),
    }


def per_example(device: torch.device) -> Workload:
    net = mlp(784, 200, 200, 10).to(device)
    batches = torch.randn(256, 1, 784, device=device), torch.randint(10, (256, 1), device=device)
    contenders = _contenders(net, batches) | {
        "opacus-ghost": Contender(partial(ghost, net, batches))
    }
    return Workload("ReLU MLP 784-200-200-10, 256 clients x 1 example", contenders)


class _Pooled(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean(1)


def embedding(device: torch.device) -> Workload:
    net = nn.Sequential(nn.Embedding(10_000, 64), _Pooled(), nn.Linear(64, 10)).to(device)
    ids = torch.randint(10_000, (64, 16, 20), device=device)
    batches = ids, torch.randint(10, (64, 16), device=device)
    description = "Embedding 10,000 x 64, mean, Linear 64-10; 64 clients x 16 texts of 20 tokens"
    return Workload(description, _contenders(net, batches))


def many(device: torch.device) -> Workload:
    net = mlp(784, 200, 200, 10).to(device)
    x, y = torch.randn(1000, 16, 784, device=device), torch.randint(10, (1000, 16), device=device)

    def tenfold(result: Result) -> Result:
        return {k: v.repeat(10) if k == "norms" else 10 * v for k, v in result.items()}

    contenders = {
        "loop": Contender(partial(loop, net, (x, y))),
        "ours": Contender(partial(ours, net, (x, y))),
        "ours-10000": Contender(
            lambda: ours(net, (x.repeat(10, 1, 1), y.repeat(10, 1))),
            expect=tenfold,
            note="ten times the clients, whose gradients would take 8 GB",
        ),
    }
    description = "ReLU MLP 784-200-200-10, 1000 clients x 16 examples"
    return Workload(description, contenders, baseline="ours", tolerance=5e-3)


WORKLOADS = {"clipped": per_example, "embedding": embedding, "stats": many}
