"""The features of every example's gradient, and many queries through one training run.

It takes the options of `bench.memory`, and gives the peak memory or, with `--time`, the times.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import diffparams as dp
from bench import memory, peers
from bench.models import Batch, cross_entropy, mlp
from bench.workload import Contender, Result, Run, Workload

TEXTS, TOKENS, QUERIES = 8, 48, 16


def _text_loss(net: nn.Module, ids: Tensor) -> Tensor:
    return net(input_ids=ids, labels=ids, use_cache=False).loss


def tied() -> nn.Module:
    import transformers

    sizes = {"hidden_size": 384, "intermediate_size": 1152, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=24_000, num_hidden_layers=4, tie_word_embeddings=True, **sizes
    )
    return transformers.LlamaForCausalLM(config)


def distilgpt2() -> nn.Module:
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()


def features(make: Callable[[], Any]) -> Workload:
    net = make()
    ids, sketch = torch.randint(net.config.vocab_size, (TEXTS, 1, TOKENS)), dp.Sketch(4096)
    query = {name: torch.randn_like(param) for name, param in net.named_parameters()}

    last = list(query)[-1]

    def backward() -> Result:
        _text_loss(net, ids[:, 0]).backward()
        return peers.take_grads(net)

    def loop() -> Result:
        rows = []
        for text in ids:
            _text_loss(net, text).backward()
            grads = peers.take_grads(net)
            dot = sum((grad.double() * query[name]).sum() for name, grad in grads.items())
            norm = sum(grad.double().square().sum() for grad in grads.values()) ** 0.5
            own = {"norms": norm.float(), "dots": dot.float(), "sketch": sketch(grads)}
            rows.append(own | {"last": grads[last]})
        return dp.stack(rows)

    def ours(field: str, **options: Any) -> Contender:
        run = partial(dp.client_stats, _text_loss, net, ids, **options)
        return Contender(
            lambda: run,
            lambda found: {field: getattr(found, field)},
            lambda all: {field: all[field]},
        )

    contenders = {
        "loop": Contender(lambda: loop),
        "backward": Contender(
            lambda: backward,
            lambda grads: {"last": grads[last]},
            lambda all: {"last": all["last"].mean(0)},
        ),
        "ours-clip": ours("norms", clip=1.0),
        "ours-dot": ours("dots", dot=query),
        "ours-sketch": ours("sketch", sketch=sketch),
    }
    return Workload(f"{TEXTS} texts of {TOKENS} tokens", contenders, baseline="backward")


def squares() -> Workload:
    net, batches = mlp(784, 200, 200, 10), (torch.randn(2048, 1, 784), torch.randint(10, (2048, 1)))

    def loop() -> Result:
        totals = {name: torch.zeros_like(param) for name, param in net.named_parameters()}
        for batch in zip(*batches, strict=True):
            grads = torch.autograd.grad(cross_entropy(net, batch), [*net.parameters()])
            for total, grad in zip(totals.values(), grads, strict=True):
                total.addcmul_(grad, grad)
        return totals

    ours = partial(dp.client_stats, cross_entropy, net, batches, squares=True)
    contenders = {
        "loop": Contender(lambda: loop),
        "ours": Contender(lambda: ours, lambda found: found.squares),
    }
    return Workload("MLP 784-200-200-10, 2048 examples", contenders)


def weighted(net: nn.Module, batch: tuple[Tensor, Tensor, Tensor]) -> Tensor:
    x, y, weights = batch
    return (F.cross_entropy(net(x), y, reduction="none") * weights).mean()


def queries(updater: dp.Updater, steps: int = 80, size: int = 64) -> Workload:
    net = dp.detach(mlp(784, 128, 64, 10, activation=nn.GELU))
    x, y = torch.randn(steps, size, 784), torch.randint(10, (steps, size))
    weights = torch.ones(steps, size, requires_grad=True)
    test: Batch = torch.randn(QUERIES, 784), torch.randint(10, (QUERIES,))
    data, seeds = dp.per_step((x, y, weights)), torch.eye(QUERIES)
    model = dp.adapt(weighted, net, updater, data, method=dp.methods.Checkpoint()).model
    losses = F.cross_entropy(model(test[0]), test[1], reduction="none")
    pull = partial(torch.autograd.grad, losses, weights, retain_graph=True)
    runs: dict[str, Run] = {
        "loop": lambda: {"all": torch.stack([pull(seed)[0] for seed in seeds])},
        "ours": lambda: {"all": pull(seeds, is_grads_batched=True)[0]},
    }
    contenders = {name: Contender(lambda run=run: run) for name, run in runs.items()}
    return Workload(
        f"{QUERIES} queries, {steps} steps of MLP 784-128-64-10 at batch {size}", contenders
    )


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "tied": partial(features, tied),
    "distilgpt2-texts": partial(features, distilgpt2),
    "squares": squares,
    "queries-sgd": partial(queries, dp.updaters.SGD(0.01, momentum=0.9)),
    "queries-adam": partial(queries, dp.updaters.Adam(eps_root=1e-6)),
}


if __name__ == "__main__":
    memory.main(WORKLOADS, "attribution")
