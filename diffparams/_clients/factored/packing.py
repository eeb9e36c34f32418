"""Separable losses: run every example as a client of its own, then add up each client's terms."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from diffparams._clients import gradients
from diffparams._clients.gradients import Gradients, Outputs
from diffparams._map import planner
from diffparams._map.clients import Client
from diffparams._map.executor import Chunk
from diffparams._map.groups import ClientGroup, client_groups, length
from diffparams._map.job import Job
from diffparams._model.batches import rows
from diffparams._model.gradient import Loss, Objective
from diffparams._model.model import Model
from diffparams._ops import terms
from diffparams._utils import generators, scope


def packed(job: Job, window: Sequence[Client], in_runs: bool) -> Iterator[rows.Part]:
    """The gradients of the clients worth packing."""
    found = client_groups(window, unequal="examples")
    if candidates := sorted((client for client in window if length(client) > 1), key=length):
        with torch.no_grad(), generators.forked(job.templates[0].device):
            _check(job, candidates[len(candidates) // 2], job.model)
    for client_group in found:
        first, sizes = client_group.members[0], list(map(length, client_group.members))
        sample = ClientGroup([first.position], members=[_first_example(first)])
        most = planner.examples_per_pack(job, sample, sum(sizes))
        small = [client for client in client_group.members if length(client) <= most / 2]
        for pack in _packs(small, most, job.options.chunk_size):
            yield from _summed(job, pack)


def _packs(clients: Sequence[Client], most: int, count: int | None) -> Iterator[list[Client]]:
    pack: list[Client] = []
    held = 0
    for client in clients:
        if held + length(client) > most or len(pack) == count:
            yield pack
            pack, held = [], 0
        pack.append(client)
        held += length(client)
    if pack:
        yield pack


def _summed(job: Job, pack: Sequence[Client]) -> Iterator[rows.Part]:
    """A part for each size."""
    examples, start = _examples(job, job.model, pack), 0
    keys = [length(c) for c in pack]
    for _, keyed in itertools.groupby(zip(keys, pack, strict=True), lambda pair: pair[0]):
        members = [client for _, client in keyed]
        count, sizes = len(members), list(map(length, members))
        losses = examples.outputs.losses[start : (stop := start + sum(sizes))]
        parts = [[terms.select(t, start, stop) for t in ts] for ts in examples.terms]
        found = [[terms.merge_clients(t, count=count, size=sizes[0]) for t in ts] for ts in parts]
        losses = losses.view(count, -1).sum(1)
        buffers = [buffer.expand(count, *buffer.shape) for buffer in job.model.buffers.values()]
        yield [c.position for c in members], Gradients(found, buffers, Outputs(losses, None, {}))
        start = stop


def _examples(job: Job, model: Model, pack: Sequence[Client]) -> Gradients:
    """Each example's share of its client's loss and gradient."""
    columns = zip(*(client.tensors for client in pack), strict=True)
    batches = pack[0].tree_spec.fill([torch.cat(column)[:, None] for column in columns])
    like = job.templates[0]
    counts = torch.cat([like.new_full((n,), n, dtype=torch.int64) for n in map(length, pack)])
    objective = Objective(_share, (job.objective.loss, *job.objective.args))
    return gradients.factored(Chunk(model, (batches, counts), (), None), objective)


def _check(job: Job, client: Client, model: Model, *, may_be_random: bool = True) -> None:
    """Compare both ways on one client."""

    def summary(found: Gradients) -> tuple[Tensor, Tensor]:
        shares = torch.ones_like(found.outputs.losses)
        sums = [
            sum((terms.weighted_sum(term, shares) for term in own), torch.zeros_like(like)).reshape(
                -1
            )
            for own, like in zip(found.terms, job.templates, strict=True)
        ]
        return found.outputs.losses.sum(), torch.cat(sums)

    def plain(client: Client) -> Gradients:
        found = gradients.dense(Chunk(model, client.batch, (), None), job.objective)
        return rows.stacked([([client.position], found)], "result")

    whole = plain(client)
    for (name, before), after in zip(model.buffers.items(), whole.buffers, strict=True):
        if not torch.equal(before, after[0]) and not before.isnan().any():
            raise _broken(client, f"its forward pass changes the buffer {name!r}")
    try:
        examples = _examples(job, model, [client])
    except scope.Unvectorisable:
        try:
            plain(_first_example(client))
        except (ValueError, RuntimeError, IndexError) as error:
            raise _broken(client, "its loss fails on a single example") from error
        raise
    expected = summary(whole)
    if _agree(summary(examples), expected) or not expected[0].isfinite():
        return
    if _agree(summary(plain(client)), expected):
        raise _broken(client, "its loss or gradient is not the mean of its examples'")
    if may_be_random:
        # Dropout hides the answer.
        _check(job, client, model.replace(training=False), may_be_random=False)


def _share(net: nn.Module, batch: tuple[Any, Tensor], loss: Loss, *args: Any) -> Any:
    """Scaling the loss spares a pass over every term."""
    example, count = batch
    value = loss(net, example, *args)
    return value / count if isinstance(value, Tensor) and value.is_floating_point() else value


def _first_example(client: Client) -> Client:
    return client._replace(tensors=[tensor[:1] for tensor in client.tensors])


def _agree(found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Within the cube root of the precision, which leaves room for cancellation."""
    dtype = expected[1].dtype
    tolerance, norm = torch.finfo(dtype).eps ** (1 / 3), torch.linalg.vector_norm
    floor = torch.finfo(dtype).eps * 8
    pairs = zip(found, expected, strict=True)
    return all(bool(norm(a - b) <= tolerance * norm(b) + floor) for a, b in pairs)


def _broken(client: Client, reason: str) -> ValueError:
    return ValueError(
        f"separable=True does not hold for client {client.position}: {reason}. The loss must be "
        "the plain mean of independent per-example terms: no sum, class weights, ignored targets "
        "or BatchNorm in training mode. Leave separable out."
    )
