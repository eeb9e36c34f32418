import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import diffparams as dp
from tests.distributed.cases import SPLITS, cut, same, share


def drift(x, u, rate, net):
    x = torch.tanh(rate * x + net(u))
    return x, x.square().sum()


@pytest.mark.parametrize("particles", [2, 14])
def test_pes_shares_out_the_particles_of_one_process(group, particles):
    args, xs = (torch.tensor(0.9), nn.Linear(2, 3)), torch.randn(3, 4, 2)

    def run(group):
        torch.manual_seed(1)
        options = {"particles": particles, "sigma": 0.1, "group": group}
        pes = dp.PES(drift, torch.ones(3), args=args, **options)
        found = [pes.advance(xs[0]), pes.advance(xs[1])]
        pes.reset(torch.zeros(3))
        return [*found, pes.advance(xs[2])]

    same(run(group), run(None))


def test_pes_keeps_its_state_when_one_rank_fails(group):
    failing = []

    def step(x, _, shift):
        if failing:
            raise KeyError("no luck")
        return x + shift, (x + shift).square()

    def run(group, fail):
        torch.manual_seed(1)
        pes = dp.PES(
            step, torch.ones(()), args=(torch.ones(()),), particles=12, sigma=0.1, group=group
        )
        pes.advance(length=2)
        if fail:
            failing.extend([True] * (group.rank() == 1))
            with pytest.raises((KeyError, RuntimeError), match="no luck"):
                pes.advance(length=2)
            failing.clear()
        torch.manual_seed(2)
        return pes.advance(length=2)

    same(run(group, fail=True), run(None, fail=False))


class Routed(nn.Module):
    """Only the examples whose first token is 0 reach `rare`."""

    def __init__(self):
        super().__init__()
        self.embed, self.conv = nn.Embedding(7, 4), nn.Conv1d(4, 6, 2, groups=2)
        self.norm, self.rare, self.head = nn.LayerNorm(12), nn.Linear(12, 12), nn.Linear(12, 3)
        self.unused = nn.Linear(2, 2)

    def forward(self, tokens):
        hidden = self.norm(self.conv(self.embed(tokens).mT).tanh().flatten(1))
        if len(rows := (tokens[:, 0] == 0).nonzero()[:, 0]):
            hidden = hidden.index_add(0, rows, self.rare(hidden[rows]))
        return self.head(hidden)


def batch():
    tokens = torch.randint(1, 7, (5, 3))
    tokens[-1, 0] = 0
    return tokens, torch.randint(3, (5,))


def train(net, kfac, batches, skip_empty=False):
    for tokens, labels in batches:
        kfac.zero_grad()
        if len(tokens) or not skip_empty:
            F.cross_entropy(net(tokens), labels).backward()
        kfac.step()
    blocks = {block["weight"]: block["factors"] for block in kfac.state_dict()["blocks"]}
    return copy.deepcopy(net.state_dict()), dict(sorted(blocks.items()))


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("fisher", ["empirical", "sampled"])
def test_kfac_takes_the_steps_of_one_process_on_the_joined_batch(group, split, fisher):
    net, batches = Routed(), [batch() for _ in range(4)]
    options = {"update_every": 2, "weight_decay": 0.01, "max_factor_size": 12, "fisher": fisher}
    options["likelihood"] = lambda logits: logits.logsumexp(1).sum()
    alone = copy.deepcopy(net)
    expected = train(alone, dp.KFAC(alone, 0.1, **options), batches)
    kfac = dp.KFAC(net, 0.1, group=group, **options)
    same(train(net, kfac, cut(batches, share(group, split)), split == "last idle"), expected)


def test_kfac_works_under_distributed_data_parallel(group):
    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))
    size = 2 * group.size()
    batches = [(torch.randn(size, 3), torch.randint(3, (size,))) for _ in range(3)]
    alone, wrapped = copy.deepcopy(net), nn.parallel.DistributedDataParallel(net)
    own = share(group, [2] * group.size())
    train(wrapped, dp.KFAC(wrapped, 0.1, group=group), cut(batches, own))
    same(net.state_dict(), train(alone, dp.KFAC(alone, 0.1), batches)[0])
    with pytest.raises(TypeError, match="Pass group="):
        dp.KFAC(wrapped, 0.1)


def test_ranks_draw_their_own_targets_and_resume_from_one_state(group):
    net, batches = Routed(), [batch() for _ in range(3)]
    start, alone = torch.get_rng_state(), copy.deepcopy(net)
    kfac = dp.KFAC(net, 0.1, fisher="sampled", group=group)
    factors = train(net, kfac, batches[:1])[1]
    torch.set_rng_state(start)
    # With the same batch and the same targets everywhere, these would be equal.
    expected = train(alone, dp.KFAC(alone, 0.1, fisher="sampled"), batches[:1])[1]
    same(factors["head.weight"][0], expected["head.weight"][0])
    assert not torch.allclose(factors["head.weight"][1], expected["head.weight"][1])

    with pytest.raises(TypeError, match="pickle.*ProcessGroup"):
        copy.deepcopy(kfac)
    file = io.BytesIO()
    torch.save((net.state_dict(), kfac.state_dict()), file)
    expected = train(net, kfac, batches[1:])
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed = Routed()
    resumed.load_state_dict(weights)
    kfac = dp.KFAC(resumed, 0.1, fisher="sampled", group=group)
    kfac.load_state_dict(state)
    same(train(resumed, kfac, batches[1:]), expected)


def test_kfac_changes_nothing_anywhere_when_one_rank_s_gradient_is_nan(group):
    net, batches = Routed(), [batch() for _ in range(2)]
    alone = copy.deepcopy(net)
    kfac, mine = dp.KFAC(net, 0.1, group=group), cut(batches, share(group))
    before = train(net, kfac, mine[:1])
    kfac.zero_grad()
    (net(mine[1][0]).mean() * (torch.nan if group.rank() == 1 else 1)).backward()
    with pytest.raises(RuntimeError, match="(?s)(?=.*rank 1).*gradient of 'embed.weight' is not"):
        kfac.step()
    same(train(net, kfac, []), before)
    same(train(net, kfac, mine[1:]), train(alone, dp.KFAC(alone, 0.1), batches))


@pytest.mark.parametrize("what", ["lr", "head.bias", "state"])
def test_kfac_refuses_replicas_that_differ(group, what):
    net = Routed()
    kfac = dp.KFAC(net, 0.1, group=group)
    fresh = copy.deepcopy(kfac.state_dict())
    train(net, kfac, [batch()])
    if group.rank() == 1 and what == "lr":
        kfac.param_groups[0]["lr"] = 0.2
    elif group.rank() == 1 and what == "state":
        kfac.load_state_dict(fresh)
    elif group.rank() == 1:
        net.head.bias.data += 1
    with pytest.raises(ValueError, match=rf"disagree in KFAC.step\(\): \S*{what}"):
        train(net, kfac, [batch()])


def test_kfac_refuses_a_weight_that_the_ranks_use_in_different_ways(group):
    class Either(nn.Linear):
        def forward(self, tokens):
            if group.rank():
                return F.embedding(tokens[:, 0], self.weight)
            return F.linear(F.one_hot(tokens[:, 0], 7).double(), self.weight)

    net = Either(7, 7, bias=False)
    with pytest.raises(RuntimeError, match="'weight' or its bias in different kinds of map"):
        train(net, dp.KFAC(net, 0.1, group=group), [batch()])
