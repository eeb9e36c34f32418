from typing import NamedTuple

import pytest
import torch

import diffparams as dp
from tests.distributed.cases import CLIENTS, SPLITS, Net, cut, data, loss, same, share, taken_grads


def with_aux(net, batch, scale):
    return loss(net, batch, scale), net(batch[0]).sum(0)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("vmap", [True, False])
def test_every_verb_gives_each_rank_its_own_aux_and_taps(group, split, vmap):
    net, batches, scales, sgd = Net(), data(), torch.rand(CLIENTS), dp.updaters.SGD(0.1)

    def calls(own, **options):
        options |= {"client_args": (scales[own],), "has_aux": True, "taps": ["last"], "vmap": vmap}
        mine = cut(batches, own)
        yield dp.client_stats(with_aux, net, mine, **options)
        yield dp.federated_round(with_aux, net, sgd, mine, **options)
        yield dp.maml(with_aux, net, sgd, mine, mine, **options)

    own = share(group, split)
    for found, alone in zip(calls(own, group=group), calls(slice(None)), strict=True):
        same(found.losses, alone.losses)
        if own.stop > own.start:
            same(found.aux, alone.aux[own])
            same(found.taps["last"][0].grad, alone.taps["last"][0].grad[own])


@pytest.mark.parametrize("split", SPLITS)
def test_unequal_tasks_and_their_client_args_get_the_gradients_of_one_process(group, split):
    net, tasks = Net(), [data(size) for size in (3, 4, 3, 5, 4)]
    scales, own = torch.rand(CLIENTS, requires_grad=True), share(group, split)

    def gradients(own, **options):
        given = (dp.updaters.SGD(0.1), dp.clients(tasks[own]), dp.clients(tasks[own]))
        mine = scales[own].detach().requires_grad_()
        dp.maml(loss, net, *given, client_args=(mine,), **options).losses.mean().backward()
        return taken_grads(net.first.weight, mine)

    found, alone = gradients(own, group=group), gradients(slice(None))
    same(found[0], alone[0])
    if own.stop > own.start:
        same(found[1], alone[1][own])


class Scores(NamedTuple):
    loss: torch.Tensor
    parts: dict


def test_a_rank_without_clients_gets_the_containers_of_the_others(group):
    def scores(net, batch):
        value = loss(net, batch)
        return Scores(value, {3: (value, batch[0].argmax())})

    net, batches = Net(), data()
    found = dp.evaluate(scores, net, cut(batches, share(group, "first idle")), group=group)
    assert isinstance(found, Scores)
    assert isinstance(found.parts[3], tuple)
    same(found, dp.evaluate(scores, net, batches))


def test_results_whose_shapes_differ_between_ranks_are_refused(group):
    net, batches = Net(), data(2, 3 + group.rank())
    with pytest.raises(ValueError, match="other containers, shapes or dtypes on rank 1"):
        dp.evaluate(lambda net, batch: net(batch[0]), net, batches, group=group)


def test_a_rank_all_of_whose_clients_are_dropped_still_gets_the_gradient(group):
    net, (x, y), sgd = Net(), data(), dp.updaters.SGD(0.1)
    x[4] = torch.nan

    def run(own, group):
        options = {"nonfinite": "drop", "create_graph": True, "group": group}
        weights = dp.federated_round(loss, net, sgd, (x[own], y[own]), **options).model.flat()
        return weights, torch.autograd.grad(weights.sin().sum(), net.first.weight)

    same(run(share(group), group), run(slice(None), None))
