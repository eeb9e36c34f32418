"""Inner steps with few rows per weight, in which a client's weights stay a base plus factors.

The language models have the shapes of pretrained ones and random weights, so nothing is downloaded.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import diffparams as dp
from bench import architectures, maml, models, peers
from bench.models import Batch
from bench.workload import Contender, Result, Run, Workload

LR = 0.01
ROUNDED_RELUS = 3e-2
"""Rounding decides a few of the ReLUs and maxima, and each one moves the gradient by a step."""


class _Logits(nn.Module):
    """A model of transformers', as a function from ids to a matrix of logits."""

    def __init__(self, body: nn.Module, **options: Any) -> None:
        super().__init__()
        self.body, self.options = body.eval(), options

    def forward(self, ids: Tensor) -> Tensor:
        return self.body(input_ids=ids, **self.options).logits.flatten(0, -2)


def _texts(tokens: int, shape: tuple[int, ...], labels: tuple[int, int]) -> Callable[[], Batch]:
    """Ids of a `shape` that starts with the tasks, and `labels`: so many of so many classes."""
    count, classes = labels
    return lambda: (torch.randint(tokens, shape), torch.randint(classes, (shape[0], count)))


def _job(
    net: nn.Module, draw: Callable[[], Batch], device: torch.device, steps: int = 1
) -> maml.Job:
    support, query = ((x.to(device), y.to(device)) for x, y in (draw(), draw()))
    return maml.Job(models.cross_entropy, net.to(device), support, query, steps, LR)


def _against_the_loop(
    job: maml.Job, ours: Callable[[maml.Job], Run] = maml.ours
) -> dict[str, Contender]:
    def loop() -> Run:
        # torch's fused attention has no second derivative.
        return sdpa_kernel(SDPBackend.MATH)(maml.loop(job))

    return {"loop": Contender(loop), "ours": Contender(partial(ours, job))}


def paper_mlp(steps: int, device: torch.device) -> Workload:
    case = architectures.labelled(models.mlp(784, 256, 128, 64, 64, 10), 5, (784,))
    job = _job(case.net, partial(case.batch, 32), device, steps)
    contenders = _against_the_loop(job) | {
        "ours-compiled": Contender(partial(maml.ours, job, compile=True)),
        "jax": peers.jax_contender(job.net, partial(maml.with_jax, job)),
        **peers.jax_layouts(job.net, partial(jax_scan, job), "jax-scan"),
    }
    description = f"MAML, ReLU MLP 784-256-128-64-64-10, 32 tasks x 5 rows, {steps}-step"
    return Workload(description, contenders, tolerance=ROUNDED_RELUS)


def jax_scan(job: maml.Job, *, transposed: bool) -> Run:
    """One task at a time, so that its dense weights stay in the cache."""
    import jax

    from bench import jax_twin

    loss, initial = jax_twin.problem(job.loss, job.net, transposed=transposed)
    task_grads = jax.grad(partial(maml.query_loss, job, loss, jax.grad))

    def mean_grads(params: Any, support: Any, query: Any) -> Any:
        def add_task(total: Any, task: Any) -> Any:
            return jax.tree.map(jax.numpy.add, total, task_grads(params, *task)), None

        zeros = jax.tree.map(jax.numpy.zeros_like, params)
        total, _ = jax.lax.scan(add_task, zeros, (support, query))
        return jax.tree.map(lambda grad: grad / len(support[0]), total)

    batches = (jax_twin.batch(job.net, batch) for batch in (job.support, job.query))
    return jax_twin.jitted(mean_grads, initial, *batches)


def llama(tasks: int, length: int, device: torch.device) -> Workload:
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=1024,
        hidden_size=512,
        intermediate_size=1536,
        num_hidden_layers=4,
        num_attention_heads=8,
    )
    net = _Logits(transformers.LlamaForCausalLM(config), use_cache=False)
    job = _job(net, _texts(1024, (tasks, 1, length), (length, 1024)), device)
    description = f"MAML, a Llama of 4 layers of 512, {tasks} tasks x {length} tokens, 1-step"
    return Workload(description, _against_the_loop(job))


def minilm(device: torch.device) -> Workload:
    import transformers

    config = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    net = _Logits(transformers.BertForSequenceClassification(config))
    job = _job(net, _texts(config.vocab_size, (8, 2, 16), (2, 2)), device)
    description = "MAML, all-MiniLM-L6-v2's shapes, all weights, 8 tasks x 2 texts of 16, 1-step"
    return Workload(description, _against_the_loop(job))


def distilgpt2(device: torch.device) -> Workload:
    import transformers

    config = transformers.GPT2Config(n_layer=6)
    net = _Logits(transformers.GPT2LMHeadModel(config), use_cache=False)
    job = _job(net, _texts(config.vocab_size, (8, 1, 16), (16, config.vocab_size)), device)
    description = "MAML, distilgpt2's shapes, all weights, 8 tasks x 16 tokens, backward=True"
    return Workload(description, _against_the_loop(job, maml.ours_with_backward))


def images(name: str, tasks: int, device: torch.device) -> Workload:
    case = architectures.NAMED[name](5)
    job = _job(case.net, partial(case.batch, tasks), device)
    description = f"MAML, {name}, {tasks} tasks x 5 images, 1-step"
    return Workload(description, _against_the_loop(job), tolerance=ROUNDED_RELUS)


def short_round(device: torch.device) -> Workload:
    net = models.mlp(784, 200, 200, 10).to(device)
    x = torch.randn(100, 3, 8, 784, device=device)
    batches = (x, torch.randint(10, x.shape[:3], device=device))
    initial = peers.detached_params(net)

    def loop() -> Run:
        worker = copy.deepcopy(net)
        optimizer = torch.optim.SGD(worker.parameters(), 0.05, momentum=0.9)

        def run() -> Result:
            mean = {name: torch.zeros_like(param) for name, param in initial.items()}
            for client in zip(*batches, strict=True):
                worker.load_state_dict(initial)
                optimizer.state.clear()
                for batch in zip(*client, strict=True):
                    optimizer.zero_grad()
                    models.cross_entropy(worker, batch).backward()
                    optimizer.step()
                for name, param in worker.state_dict().items():
                    mean[name].add_(param, alpha=1 / len(x))
            return mean

        return run

    def ours() -> Run:
        job = (models.cross_entropy, net, dp.updaters.SGD(0.05, momentum=0.9), dp.per_step(batches))
        return lambda: dp.federated_round(*job).model.params

    def change(params: Result) -> Result:
        """The parameters themselves would agree without any training."""
        return {name: param - initial[name] for name, param in params.items()}

    contenders = {"loop": Contender(loop, read=change), "ours": Contender(ours, read=change)}
    description = "FedAvg, 784-200-200-10, 100 clients x 3 steps of 8 examples with momentum"
    return Workload(description, contenders, tolerance=5e-3)


WORKLOADS = {
    "paper-mlp": partial(paper_mlp, 1),
    "paper-mlp-5": partial(paper_mlp, 5),
    "llama-short": partial(llama, 16, 16),
    "llama-rows": partial(llama, 4, 128),
    "minilm": minilm,
    "distilgpt2": distilgpt2,
    "short-round": short_round,
    "resnet12-5": partial(images, "resnet12", 4),
    "fedcnn-5": partial(images, "fedcnn", 16),
}
