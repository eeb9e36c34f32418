"""One round of FedAvg: local SGD on every client, then the mean."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

import diffparams as dp
from bench import peers
from bench.models import Batch, cross_entropy, mlp
from bench.workload import Contender, Result, Run, Workload

LR = 0.05


def ours(
    net: nn.Module, batches: Batch, loss: peers.Loss = cross_entropy, **options: object
) -> Run:
    job = (loss, net, dp.updaters.SGD(LR), dp.per_step(batches))
    return lambda: dp.federated_round(*job, **options).model.params


def loop(net: nn.Module, batches: Batch, loss: peers.Loss = cross_entropy) -> Run:
    """One worker module and one optimiser, reset for each client."""
    worker = copy.deepcopy(net)
    optimizer = torch.optim.SGD(worker.parameters(), LR)

    def run() -> Result:
        initial = net.state_dict()
        mean = {name: torch.zeros_like(tensor) for name, tensor in initial.items()}
        for client in zip(*batches, strict=True):
            worker.load_state_dict(initial)
            for batch in zip(*client, strict=True):
                optimizer.zero_grad()
                loss(worker, batch).backward()
                optimizer.step()
            for name, tensor in worker.state_dict().items():
                mean[name].add_(tensor, alpha=1 / len(batches[0]))
        return mean

    return run


def raw_vmap(net: nn.Module, batches: Batch, loss: peers.Loss = cross_entropy) -> Run:
    gradient = torch.func.grad(peers.stateless(loss, net))
    initial = peers.detached_params(net)

    def train(client: Batch) -> Result:
        params = initial
        for batch in zip(*client, strict=True):
            grads = gradient(params, batch)
            params = {name: param.add(grads[name], alpha=-LR) for name, param in params.items()}
        return params

    return lambda: {name: rows.mean(0) for name, rows in torch.func.vmap(train)(batches).items()}


def pfl_round(
    net: nn.Module,
    examples: Sequence[Sequence[Tensor]],
    size: int,
    epochs: int,
    loss: peers.Loss = cross_entropy,
) -> Run:
    """Each call is the next iteration of one simulation; only the first also evaluates."""
    from pfl import algorithm, hyperparam, metrics
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.data.dataset import Dataset
    from pfl.data.federated_dataset import FederatedDataset
    from pfl.model.pytorch import PyTorchModel

    central, count = copy.deepcopy(net), len(examples)
    central.loss = lambda *batch, **_: loss(central, batch)
    central.metrics = lambda x, *_, **__: {"examples": metrics.Summed(len(x))}
    model = PyTorchModel(central, torch.optim.SGD, torch.optim.SGD(central.parameters(), 1.0))
    users = [Dataset(list(own)) for own in examples]
    federated = FederatedDataset(users.__getitem__, itertools.cycle(range(count)).__next__)
    backend, averaging = SimulatedBackend(federated, None), algorithm.FederatedAveraging()
    local = hyperparam.NNTrainHyperParams(
        local_batch_size=size, local_num_epochs=epochs, local_learning_rate=LR
    )
    scoring, iterations = hyperparam.NNEvalHyperParams(local_batch_size=None), itertools.count(1)

    def run() -> Result:
        central.load_state_dict(net.state_dict())
        plan = algorithm.NNAlgorithmParams(next(iterations), 10**9, count, None)
        averaging.run(plan, backend, model, local, scoring, send_metrics_to_platform=False)
        return central.state_dict()

    run()
    return run


def fedavg(widths: tuple[int, ...], device: torch.device) -> Workload:
    net = mlp(*widths).to(device)
    x = torch.randn(100, 10, 10, 784, device=device)
    job = net, (x, torch.randint(10, x.shape[:3], device=device))
    initial = peers.detached_params(net)

    def change(params: Result) -> Result:
        """The parameters themselves would agree without any training."""
        return {name: param - initial[name] for name, param in params.items()}

    builders = {
        "loop": partial(loop, *job),
        "ours": partial(ours, *job),
        "ours-compiled": partial(ours, *job, compile=True),
        "pfl": partial(
            pfl_round, net, [*zip(*(t.flatten(1, 2) for t in job[1]), strict=True)], 10, 1
        ),
    }
    contenders = {name: Contender(build, read=change) for name, build in builders.items()}
    model = "-".join(map(str, widths))
    return Workload(f"{model}, 100 clients x 10 steps of 10 examples", contenders, tolerance=5e-3)


WORKLOADS = {
    "federated": partial(fedavg, (784, 10)),
    "federated-mlp": partial(fedavg, (784, 200, 200, 10)),
}
