"""Examples as clients: a kernel between two sets of them, and those of a DataLoader."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler, TensorDataset

import diffparams as dp
from bench.models import Batch, cross_entropy, mlp
from bench.workload import Contender, Result, Workload


def _images(count: int, device: torch.device) -> Batch:
    return torch.randn(count, 784, device=device), torch.randint(10, (count,), device=device)


def _factors_by_hand(net: nn.Sequential, batch: Batch) -> list[tuple[Tensor, Tensor]]:
    """Each linear layer's inputs and output gradients, from one pass over all examples."""
    hidden, labels = batch
    inputs, outputs = [], []
    for layer in net:
        if isinstance(layer, nn.Linear):
            inputs.append(hidden.detach())
        hidden = layer(hidden)
        if isinstance(layer, nn.Linear):
            outputs.append(hidden)
    slopes = torch.autograd.grad(F.cross_entropy(hidden, labels, reduction="sum"), outputs)
    return list(zip(inputs, slopes, strict=True))


def kernel(device: torch.device) -> Workload:
    net = mlp(784, 128, 128, 10).to(device)
    train, test = _images(4000, device), _images(200, device)

    def by_hand() -> Result:
        total = torch.zeros(4000, 200, device=device)
        layers = zip(_factors_by_hand(net, train), _factors_by_hand(net, test), strict=True)
        for (inputs, slopes), (test_inputs, test_slopes) in layers:
            # The one stands for the bias.
            total.addcmul_((inputs @ test_inputs.T).add_(1), slopes @ test_slopes.T)
        return {"kernel": total}

    def ours(*, factored: bool) -> Result:
        queries = dp.client_grads(cross_entropy, net, dp.examples(test), factored=factored).grads
        return {"kernel": dp.client_stats(cross_entropy, net, dp.examples(train), dot=queries).dots}

    contenders = {
        "by-hand": Contender(lambda: by_hand),
        "ours": Contender(lambda: partial(ours, factored=True), note="also norms and the sum"),
        "ours-formed": Contender(lambda: partial(ours, factored=False), note="formed queries"),
    }
    description = "ReLU MLP 784-128-128-10, the gradients of 4000 examples against those of 200"
    return Workload(description, contenders, reference="by-hand", baseline="by-hand")


def loader(device: torch.device) -> Workload:
    net = mlp(784, 200, 200, 10).to(device)
    data = _images(8192, device)
    dataset = TensorDataset(*data)
    # The first takes a batch from the tensors at once, and the second collates single examples.
    sampler = BatchSampler(SequentialSampler(dataset), batch_size=64, drop_last=False)
    by_batch = DataLoader(dataset, sampler=sampler, batch_size=None)
    by_example = DataLoader(dataset, batch_size=64)

    def ours(source: object) -> Result:
        stats = dp.client_stats(cross_entropy, net, dp.examples(source), clip=0.1)
        return stats.sum | {"norms": stats.norms}

    def read_and_stack() -> Result:
        return ours([torch.cat(column) for column in zip(*by_example, strict=True)])

    contenders = {
        "ours-stacked": Contender(lambda: partial(ours, data), note="no loader"),
        "ours-loader": Contender(lambda: partial(ours, by_batch), note="it slices each batch"),
        "ours-collated": Contender(lambda: partial(ours, by_example), note="it collates each row"),
        "read-and-stack": Contender(lambda: read_and_stack, note="that loader, joined by hand"),
    }
    description = "ReLU MLP 784-200-200-10, the clipped sum of 8192 examples in batches of 64"
    return Workload(description, contenders, reference="ours-stacked", baseline="ours-stacked")


WORKLOADS = {"kernel": kernel, "loader": loader}
