"""What a federated study runs: local epochs on unequal clients, SCAFFOLD, clipping, evaluation."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import diffparams as dp
from bench import architectures, peers
from bench.architectures import Case
from bench.models import Batch, mlp
from bench.workload import Contender, Result, Run, Workload
from bench.workloads.rounds import LR, pfl_round

EPOCHS = 2


def _dense(*widths: int) -> Case:
    return architectures.labelled(mlp(*widths), 10, (784,))


def _preloaded(case: Case, count: int, median: float, device: torch.device) -> list[list[Batch]]:
    """Each client's batches of one epoch. Their numbers are log-normal, and the last is short."""
    size, found = len(case.batch()[0]), []
    for batches in torch.empty(count).log_normal_(0, 0.5).mul(median).tolist():
        whole = (
            t.flatten(0, 1)[: max(1, int(batches * size))] for t in case.batch(int(batches) + 1)
        )
        found.append(list(zip(*(t.to(device).split(size) for t in whole), strict=True)))
    return found


def _loop(case: Case, data: list[list[Batch]], momentum: float, clip: float | None) -> Run:
    worker = copy.deepcopy(case.net)
    start, own = peers.detached_params(case.net), peers.detached_params(worker)

    def run() -> Result:
        mean = {name: tensor.clone() for name, tensor in start.items()}
        for batches in data:
            for name, tensor in own.items():
                tensor.copy_(start[name])
            optimizer = torch.optim.SGD(worker.parameters(), LR, momentum)
            for batch in EPOCHS * batches:
                case.loss(worker, batch).backward()
                optimizer.step()
                optimizer.zero_grad()
            updates = [tensor.sub_(start[name]) for name, tensor in own.items()]
            scale = 1 if clip is None else min(1, clip / nn.utils.get_total_norm(updates).item())
            for total, update in zip(mean.values(), updates, strict=True):
                total.add_(update, alpha=scale / len(data))
        return mean

    return run


def epochs(
    make: Callable[[], Case],
    count: int,
    median: float,
    device: torch.device,
    momentum: float = 0,
    clip: float | None = None,
) -> Workload:
    case = make()
    net, data = case.net.to(device), _preloaded(case, count, median, device)
    initial, sgd = peers.detached_params(net), dp.updaters.SGD(LR, momentum)

    def ours(loss: peers.Loss = case.loss, **options: object) -> Result:
        clients = dp.clients([dp.steps(batches, epochs=EPOCHS) for batches in data])
        return dp.federated_round(loss, net, sgd, clients, clip=clip, **options).model.params

    def corrected(net: nn.Module, batch: Batch, correction: Result, _: Tensor) -> Tensor:
        terms = ((p * correction[name]).sum() for name, p in net.named_parameters())
        return case.loss(net, batch) + sum(terms)

    def renewed(update: Result, correction: Result, steps: Tensor) -> tuple[Result, Result]:
        return update, {n: -correction[n] - u / (steps * LR) for n, u in update.items()}

    def scaffold() -> Run:
        zeros = {name: p.new_zeros(count, *p.shape) for name, p in initial.items()}
        steps = torch.tensor([EPOCHS * len(batches) for batches in data], device=device)
        return partial(ours, corrected, client_args=(zeros, steps), transform=renewed)

    def change(params: Result) -> Result:
        return {"all": torch.cat([(params[name] - p).flatten() for name, p in initial.items()])}

    builders = {
        "loop": partial(_loop, case, data, momentum, clip),
        "ours": lambda: ours,
        "ours-compiled": lambda: partial(ours, compile=True),
    }
    if clip is None:
        builders["ours-scaffold"] = scaffold
        users = [list(map(torch.cat, zip(*batches, strict=True))) for batches in data]
        builders["pfl"] = partial(pfl_round, net, users, len(case.batch()[0]), EPOCHS, case.loss)
    contenders = {name: Contender(build, read=change) for name, build in builders.items()}
    description = f"{count} unequal clients, {EPOCHS * sum(map(len, data))} steps in all"
    # In a deep network rounding decides some ReLUs another way, and training spreads that.
    return Workload(description, contenders, tolerance=0.05)


def evaluation(device: torch.device) -> Workload:
    net, _, batch = _dense(784, 10)
    net, batches = net.to(device), tuple(tensor.to(device) for tensor in batch(1000))

    def scores(net: nn.Module, batch: Batch) -> Result:
        logits, y = net(batch[0]), batch[1]
        hits = (logits.argmax(1) == y).float().mean()
        return {"loss": nn.functional.cross_entropy(logits, y), "accuracy": hits}

    @torch.no_grad()
    def loop() -> Result:
        rows = [scores(net, batch) for batch in zip(*batches, strict=True)]
        return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}

    runs = {"loop": loop, "ours": partial(dp.evaluate, scores, net, batches)}
    contenders = {name: Contender(lambda run=run: run) for name, run in runs.items()}
    return Workload("Linear 784-10, 1000 clients x 10 examples", contenders)


WORKLOADS = {
    "epochs-linear": partial(epochs, partial(_dense, 784, 10), 100, 5),
    "epochs-mlp": partial(epochs, partial(_dense, 784, 200, 200, 10), 100, 5),
    **{
        f"epochs-{name}": partial(epochs, architectures.NAMED[name], 10, 1.5)
        for name in ("fedcnn", "resnet20", "charlstm")
    },
    "epochs-clipped": partial(epochs, architectures.fedcnn, 100, 0.5, momentum=0.9, clip=1.0),
    "evaluate": evaluation,
}
