import pytest
import torch

import diffparams as dp
from tests.distributed.cases import CLIENTS, SPLITS, Net, cut, data, loss, same, share, taken_grads


@pytest.mark.parametrize("split", SPLITS)
def test_each_rank_trains_its_own_members(group, split):
    net, batches = Net(), data()
    updaters = dp.stack([dp.updaters.SGD(0.05 * (1 + i)) for i in range(CLIENTS)])

    def results(own, **options):
        mine = updaters[own]
        adapted = dp.adapt(loss, net, mine, dp.shared(cut(batches, 0)), steps=2, **options)
        tasks = dp.maml(loss, net, mine, cut(batches, own), cut(batches, own), **options)
        (adapted.losses.sum() + tasks.losses.sum()).backward()
        return adapted, tasks, taken_grads(net.first.weight)

    own = share(group, split)
    adapted, tasks, grads = results(own, group=group)
    all_adapted, all_tasks, all_grads = results(slice(None))
    same(adapted.losses, all_adapted.losses)
    same(tasks.losses, all_tasks.losses)
    same(grads, all_grads)
    same(adapted.model.flat(), all_adapted.model.flat()[own])


@pytest.mark.parametrize("value", [1e200, torch.nan])
def test_a_round_drops_a_first_rank_whose_clients_have_all_diverged(group, value):
    nets, batches = [Net() for _ in range(CLIENTS)], data()
    for net in nets[:-1]:
        torch.nn.init.constant_(net.last.weight, value)
    models, sgd, own = dp.stack(nets), dp.updaters.SGD(0.1), share(group)

    def square(net, batch):
        return net(batch[0]).square().mean()

    found = dp.federated_round(
        square, models[own], sgd, cut(batches, own), nonfinite="drop", group=group
    )
    assert found.dropped.tolist() == [True] * 4 + [False]
    same(found.model.flat(), dp.adapt(square, nets[-1], sgd, cut(batches, 4)).model.flat())


@pytest.mark.parametrize("split", SPLITS)
def test_the_ranks_add_up_the_gradients_by_tensors_that_only_leaves_out(group, split):
    tensors = {
        "inner": torch.ones(3, requires_grad=True),
        "outer": torch.ones((), requires_grad=True),
    }
    x, sgd = torch.randn(CLIENTS, 3), dp.updaters.SGD(0.1)

    def wave(tensors, x):
        return (tensors["inner"] * x * tensors["outer"]).sin().sum()

    def gradients(own, **options):
        dp.maml(wave, tensors, sgd, x[own], x[own], only="inner", **options).losses.sum().backward()
        return taken_grads(*tensors.values())

    same(gradients(share(group, split), group=group), gradients(slice(None)))
