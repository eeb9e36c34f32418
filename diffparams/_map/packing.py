"""Run every example of separable clients as a client of its own, and add up each client's terms."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from diffparams._map.client_job import Job
from diffparams._map.clients import Client
from diffparams._map.grouping import example_count
from diffparams._model.batches.rows import Positions
from diffparams._model.gradient import Loss, Objective
from diffparams._model.gradient_terms import GradientTerms, gradient_terms
from diffparams._model.vectorise import ClientInputs, vmapped
from diffparams._ops import terms
from diffparams._utils.pytrees import PyTree


def into_packs(
    clients: Sequence[Client], *, most_examples: int, most_clients: int | None
) -> Iterator[list[Client]]:
    """Cut the clients, in their order, into packs that stay within both limits."""
    pack: list[Client] = []
    examples = 0
    for client in clients:
        if examples + example_count(client) > most_examples or len(pack) == most_clients:
            yield pack
            pack = []
            examples = 0
        pack.append(client)
        examples += example_count(client)
    if pack:
        yield pack


def first_example(client: Client) -> Client:
    """Return the client with only its first example."""
    return client._replace(tensors=[tensor[:1] for tensor in client.tensors])


def example_gradients(job: Job, pack: Sequence[Client]) -> GradientTerms:
    """Return each example's share of its client's loss and gradient, with examples on axis 0."""
    columns = zip(*(client.tensors for client in pack), strict=True)
    examples = pack[0].tree_spec.fill([torch.cat(column)[:, None] for column in columns])
    sizes = [example_count(client) for client in pack]
    client_sizes = torch.cat([torch.full((size,), size, device=job.device) for size in sizes])

    inputs = ClientInputs(job.model, batch=(examples, client_sizes))
    objective = Objective(_share_of_the_mean, args=(job.objective.loss, *job.objective.args))
    return vmapped(functools.partial(gradient_terms, factored=True), inputs, objective)


def _share_of_the_mean(
    net: nn.Module, batch: tuple[PyTree, Tensor], loss: Loss, *args: PyTree
) -> PyTree:
    example, client_size = batch
    value = loss(net, example, *args)
    if not isinstance(value, Tensor) or not value.is_floating_point():
        # The gradient refuses it with the usual message.
        return value
    # Scaling the loss spares a pass over every term.
    return value / client_size


def client_gradients(
    job: Job, pack: Sequence[Client], examples: GradientTerms
) -> Iterator[tuple[Positions, GradientTerms]]:
    """Add up the `examples` of each client, and yield the clients of each size together."""
    start = 0
    for size, same_size in itertools.groupby(pack, key=example_count):
        positions = [client.position for client in same_size]
        count = len(positions)
        stop = start + count * size

        merged = []
        for addends in examples.terms:
            selected = [terms.select(term, start, stop) for term in addends]
            merged.append([terms.merge_clients(term, count=count, size=size) for term in selected])
        losses = examples.loss[start:stop].view(count, size).sum(1)
        # A separable loss writes no buffer. The copy keeps the result apart from the module.
        buffers = [b.clone().expand(count, *b.shape) for b in job.model.buffers.values()]
        yield (
            positions,
            GradientTerms(terms=merged, buffers=buffers, loss=losses, aux=None, taps={}),
        )
        start = stop
