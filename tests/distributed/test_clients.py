import optree
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import diffparams as dp
from tests import oracles
from tests.distributed.cases import (
    CLIENTS,
    SPLITS,
    Net,
    collectives,
    cut,
    data,
    loss,
    same,
    share,
    taken_grads,
)

SOURCES = {
    "list": dp.clients,
    "generator": lambda items: dp.clients(item for item in items),
    "bare list": lambda items: dp.clients(items) if items else [],
}


@pytest.mark.parametrize("split", SPLITS)
def test_rows_are_local_and_sums_are_those_of_a_plain_loop(group, split):
    net, batches, weights, own = Net(), data(), torch.rand(CLIENTS), share(group, split)
    losses, grads = oracles.plain_client_grads(loss, net, list(zip(*batches, strict=True)))
    found = dp.client_grads(loss, net, cut(batches, own), group=group)
    alone = dp.client_grads(loss, net, batches)
    same((found.losses, found.grads), cut((losses, grads), own))
    same((found.buffers, found.flat()), cut((alone.buffers, alone.flat()), own))
    same(found.norms(), alone.norms()[own])
    same(found.cosine(), alone.cosine()[own, own])
    same(found.sum(), {name: grad.sum(0) for name, grad in grads.items()})
    same(found.mean(), {name: grad.mean(0) for name, grad in grads.items()})
    same(found.mean(weights=weights[own], clip=1.5), alone.mean(weights=weights, clip=1.5))
    same(found.sum(weights=weights[own].tolist(), clip=1.5), alone.sum(weights=weights, clip=1.5))
    assert isinstance(found, dp.ClientGrads)
    assert repr(found).startswith("ClientGrads(")
    assert "last.weight" in found._repr_html_()
    same(found[:].to(found.losses.device).sum(), found.sum())
    assert "_group" not in found.state_dict()


def test_a_mapped_or_detached_result_still_sums_over_the_group(group):
    net, batches = Net(), data()
    found = dp.client_grads(loss, net, cut(batches, share(group)), group=group)
    expected = dp.client_grads(loss, net, batches).sum()
    same(dp.detach(found).sum(), expected)
    same(optree.tree_map(torch.clone, found, namespace="diffparams").sum(), expected)
    same(
        dp.client_grads(loss, net, cut(batches, share(group)), out=found, group=group).sum(),
        expected,
    )


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("source", SOURCES)
def test_stats_of_unequal_clients_are_global(group, split, source):
    net, items, own = Net(), [data(size) for size in (3, 2, 3, 5, 2)], share(group, split)
    weights = torch.tensor([1.0, 0.0, 2.0, 0.5, 3.0])
    options = {"clip": 1.5, "gram": True, "args": (2.0,)}
    mine = SOURCES[source](items[own])
    found = dp.client_stats(loss, net, mine, weights=weights[own], group=group, **options)
    same(found, dp.client_stats(loss, net, dp.clients(items), weights=weights, **options))


def test_the_gram_matrix_of_factored_gradients_spans_the_ranks(group):
    net = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 24))
    tokens = torch.randint(50, (CLIENTS, 2))

    def loss(net, tokens):
        return net(tokens).square().mean()

    own = tokens[share(group, "first idle")]
    found = dp.client_stats(loss, net, own, gram=True, chunk_size=2, group=group)
    grads = oracles.plain_client_grads(loss, net, tokens)[1].values()
    rows = torch.cat([grad.flatten(1) for grad in grads], 1)
    same(found.gram, rows @ rows.T)


def stats_match(group, counts):
    net, batches = Net(), data(sum(counts), 3)
    found = dp.client_stats(loss, net, cut(batches, share(group, counts)), clip=1.0, group=group)
    same(found, dp.client_stats(loss, net, batches, clip=1.0))


@settings(max_examples=8)
@given(counts=st.lists(st.integers(0, 4), min_size=3, max_size=3).filter(any))
def test_any_way_to_share_out_the_clients_gives_the_same_stats(pools, counts):
    pools[3].run(stats_match, counts=counts)


@pytest.mark.parametrize("split", SPLITS)
def test_a_gradient_of_sums_and_of_local_rows_is_whole_on_every_rank(group, split):
    net, batches, own = Net(), data(), share(group, split)
    scale, clip = (torch.tensor(value, requires_grad=True) for value in (2.0, 1.5))
    weights = torch.rand(CLIENTS, requires_grad=True)

    def meta_gradient(own, group):
        mine = cut(batches, own)
        found = dp.client_grads(loss, net, mine, args=(scale,), create_graph=True, group=group)
        mean = found.mean(weights=weights[own], clip=clip)
        (oracles.flat(mean).square().sum() + found.norms().sum()).backward()
        return taken_grads(*net.parameters(), scale, clip), taken_grads(weights)[0][own]

    shared, local = meta_gradient(slice(None), None)
    same(meta_gradient(own, group), (shared, local[own]))


def test_stats_are_differentiable_inside_a_loop(group):
    model, batches = dp.functional(Net()), data()
    clip = torch.tensor(1.0, requires_grad=True)

    def meta_gradient(batches, group):
        def step(model, _):
            stats = dp.client_stats(loss, model, batches, clip=clip, gram=True, group=group)
            params = {name: p - 0.1 * stats.sum[name] for name, p in model.params.items()}
            return model.replace(params=params), stats.gram.mean() + stats.losses.mean()

        dp.unroll(step, model, length=2)[1].sum().backward()
        return taken_grads(*model.params.values(), clip)

    same(
        meta_gradient(cut(batches, share(group, "first idle")), group), meta_gradient(batches, None)
    )


def test_a_stack_of_models_is_each_rank_s_own(group):
    first = Net()
    nets = [Net() for _ in range(CLIENTS)]
    for net in nets:
        net.first.bias = first.first.bias
    stack, batches, own = dp.stack(nets), data(), share(group, "first idle")
    mine = stack.replace(params=cut(stack.params, own), buffers=cut(stack.buffers, own))
    found = dp.client_stats(loss, mine, cut(batches, own), group=group)
    same(found, dp.client_stats(loss, stack, batches))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex128], ids=str)
def test_sums_keep_their_dtype(group, dtype):
    net, x = nn.Linear(3, 2, dtype=dtype), torch.randn(CLIENTS, 4, 3, dtype=dtype)

    def loss(net, x):
        return net(x).abs().square().mean()

    own = x[share(group, "first idle")]
    close = {"rtol": 0.03, "atol": 0.03} if dtype == torch.bfloat16 else {}
    found = dp.client_grads(loss, net, own, group=group).mean()
    torch.testing.assert_close(found, dp.client_grads(loss, net, x).mean(), **close)
    found = dp.client_stats(loss, net, own, group=group).sum
    torch.testing.assert_close(found, dp.client_stats(loss, net, x).sum, **close)


def test_a_subgroup_leaves_the_other_ranks_alone(group):
    net, batches = Net(), data()
    members = [0, 2] if group.size() == 3 else [1]
    subgroup = dist.new_group(members)
    if group.rank() not in members:
        with pytest.raises(ValueError, match="no member of group"):
            dp.client_stats(loss, net, batches, group=subgroup)
        return
    own = share(subgroup, [2, 3] if group.size() == 3 else [5])
    found = dp.client_stats(loss, net, cut(batches, own), group=subgroup)
    same(found, dp.client_stats(loss, net, batches))
    with pytest.raises((ValueError, RuntimeError), match=f"rank {members[-1]}"):
        dp.client_stats(loss, net, batches, chunk_size=members[-1] - group.rank(), group=subgroup)


def test_a_call_makes_one_small_exchange_and_one_all_reduce(group):
    net, batches, sgd = Net(), cut(data(), share(group)), dp.updaters.SGD(0.1)
    grads = dp.client_grads(loss, net, batches, group=group)
    kfac = dp.KFAC(net, 0.1, group=group)
    pes = dp.PES(
        lambda x, _, a: (a * x, x),
        torch.ones(()),
        args=(torch.ones(()),),
        particles=8,
        sigma=0.1,
        group=group,
    )
    calls = [
        grads.mean,
        lambda: dp.client_stats(loss, net, batches, clip=1.0, group=group),
        lambda: dp.federated_round(loss, net, sgd, batches, steps=2, group=group),
        lambda: dp.maml(loss, net, sgd, batches, batches, group=group),
        lambda: pes.advance(length=2),
        lambda: kfac.step(lambda: loss(net, data(4)).backward()),
    ]
    for call in calls:
        with collectives() as made:
            call()
        assert made == ["all_gather", "all_reduce"]
    kfac.close()
    tasks = dp.maml(loss, net, sgd, batches, batches, group=group)
    with collectives() as made:
        tasks.losses.mean().backward()
        dp.client_grads(loss, net, batches, group=group)
    assert made == ["all_gather", "all_gather", "all_reduce", "all_gather"]


def test_a_group_that_is_none_of_torch_s_is_refused():
    with pytest.raises(TypeError, match="group must be a torch.distributed process group"):
        dp.client_stats(loss, Net(), data(), group=True)


def test_one_process_still_refuses_no_clients():
    with pytest.raises(ValueError, match="no clients"):
        dp.client_grads(loss, Net(), dp.clients([]))


def test_separable_clients_are_packed_on_each_rank(group):
    net, items = nn.Linear(3, 2), [data(size) for size in (3, 2, 4, 5, 1)]
    mine = dp.clients(iter(items[share(group, "first idle")]), separable=True)
    found = dp.client_stats(loss, net, mine, gram=True, group=group)
    same(found, dp.client_stats(loss, net, dp.clients(items), gram=True))


@pytest.mark.parametrize("split", SPLITS)
def test_factors_are_local_and_their_sum_is_differentiable(group, split):
    net, batches, own = Net(), data(), share(group, split)
    results = []
    for options, clients in (
        ({"group": group, "factored": True}, cut(batches, own)),
        ({}, batches),
    ):
        found = dp.client_grads(loss, net, clients, create_graph=True, **options)
        total = found.sum(clip=1.5)
        oracles.flat(total).square().sum().backward()
        results.append((total, taken_grads(net.first.weight, net.last.weight), found.flat()))
        assert isinstance(found.grads["last.weight"], dp.LowRank) == bool(options)
    same(results[0][:2], results[1][:2])
    same(results[0][2], results[1][2][own])


@pytest.mark.parametrize("split", SPLITS)
def test_a_sum_skips_only_what_no_rank_has_used(group, split):
    def by_client(net, batch):
        index, x = batch
        return net[int(index == 0)](x).sum()

    batches = cut((torch.arange(CLIENTS), torch.randn(CLIENTS, 1, 2)), share(group, split))
    for verb in (dp.client_grads, dp.client_stats):
        net = nn.ModuleList(nn.Linear(2, 2) for _ in range(3))
        total = verb(by_client, net, batches, group=group, vmap=False).sum
        dp.accumulate(net, total() if verb is dp.client_grads else total)
        assert [layer.weight.grad is not None for layer in net] == [True, True, False]


def test_a_dropped_client_is_known_on_every_rank(group):
    net, (x, y) = Net(), data()
    x[-1] = torch.nan
    stats = dp.client_stats(loss, net, cut((x, y), share(group)), group=group, nonfinite="drop")
    assert stats.dropped.tolist() == [False] * 4 + [True]
    same(stats.sum, dp.client_stats(loss, net, (x[:-1], y[:-1])).sum)


@pytest.mark.parametrize("split", SPLITS)
def test_each_rank_may_pass_the_examples_of_its_own_loader(group, split):
    net, examples = nn.Linear(3, 2), data(CLIENTS)
    dataset = torch.utils.data.TensorDataset(*cut(examples, share(group, split)))
    own = dp.examples(torch.utils.data.DataLoader(dataset, batch_size=2))
    stats = dp.client_stats(loss, net, own, clip=1.0, group=group)
    alone = dp.client_stats(loss, net, dp.examples(examples), clip=1.0)
    same((stats.norms, stats.sum), (alone.norms, alone.sum))
