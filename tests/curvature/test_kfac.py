import copy
import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from tests import oracles


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.ReLU(True), nn.Linear(6, 3))


def batches(count):
    return [(torch.randn(16, 4), torch.randint(3, (16,))) for _ in range(count)]


def train(net, optimizer, data):
    for x, y in data:
        optimizer.zero_grad()
        loss = F.cross_entropy(net(x.to(next(net.parameters()).dtype)), y)
        loss.backward()
        optimizer.step()
    return loss.item()


def snapshot(net, optimizer):
    state = optimizer.state_dict()
    blocks = [(b["factors"], b["inverses"], b["age"]) for b in state["blocks"]]
    return copy.deepcopy((net.state_dict(), state["state"], blocks))


def test_one_undamped_step_nearly_solves_an_ill_conditioned_regression():
    x = torch.randn(20_000, 3).double() * torch.tensor([1e-2, 1, 1e2])
    net, truth = nn.Linear(3, 1).double(), torch.tensor([[100.0, -1, 0.01]]).double()
    optimizer = dp.KFAC(net, 1.0, damping=0, max_kl=None, fisher="sampled", likelihood="gaussian")
    before = net.weight.detach().clone()
    optimizer.step(lambda: F.mse_loss(net(x), x @ truth.T).backward())
    assert ((net.weight - truth) / (before - truth)).abs().max() < 0.05


@pytest.mark.parametrize("fisher", ["empirical", "sampled"])
def test_a_transformer_with_tied_weights_learns(fisher):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(7, 8)
            self.layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True)

        def forward(self, ids):
            return self.layer(self.table(ids)) @ self.table.weight.T

    net, ids = Tied(), torch.randint(7, (8, 5))
    optimizer = dp.KFAC(net, 0.05, fisher=fisher)
    for _ in range(40):
        optimizer.zero_grad()
        loss = F.cross_entropy(net(ids).flatten(0, 1), (ids.flatten() + 1) % 7)
        loss.backward()
        optimizer.step()
    assert loss < 0.1
    covered = {block["weight"] for block in optimizer.state_dict()["blocks"]}
    assert covered == {name for name, p in net.named_parameters() if p.ndim == 2}


def test_other_parameters_step_as_with_sgd():
    net, options = mlp(), {"momentum": 0.8, "weight_decay": 0.1}
    twin = net[1].weight.detach().clone()
    optimizer, sgd = dp.KFAC(net, 0.1, **options), torch.optim.SGD([twin], 0.1, **options)
    for batch in batches(3):
        train(net, optimizer, [batch])
        twin.grad = net[1].weight.grad.clone()
        sgd.step()
    assert_close(net[1].weight, twin)


def test_the_trust_region_bounds_the_step_and_the_gradients_stay():
    net, data = nn.Linear(4, 3).double(), batches(1)
    _, grads, before = oracles.plain_gradient(
        lambda n, b: F.cross_entropy(n(b[0].double()), b[1]), net, data[0]
    )
    free = copy.deepcopy(net)
    options = {"fisher": "sampled", "likelihood": lambda logits: logits.logsumexp(1).sum()}
    train(net, dp.KFAC(net, 0.5, max_kl=1e-4, **options), data)
    train(free, dp.KFAC(free, 0.5, max_kl=None, **options), data)

    start = oracles.flat(before.parameters())
    full = start - oracles.flat(free.parameters())
    scale = (1e-4 / (0.5 * full @ oracles.flat(grads))).sqrt()
    assert scale < 1
    assert_close(start - oracles.flat(net.parameters()), scale * full)
    assert_close(net.weight.grad, grads["weight"])


def test_the_first_adaptive_step_is_that_of_the_loss_over_its_gradients_size():
    net, x = nn.Linear(3, 2, bias=False).double(), torch.randn(9, 3).double()
    before, grads = net.weight.detach().clone(), 2 * net(x).detach()
    dp.KFAC(net, 0.5, damping=0.04, max_kl=1e-4).step(
        lambda: net(x).square().sum(1).mean().backward()
    )

    grads = grads / grads.square().sum(1).mean().sqrt()
    a, g, grad = x.T @ x / 9, grads.T @ grads / 9, grads.T @ x / 9
    size_a, size_g = a.diag().mean(), g.diag().mean()
    pi, shift = (size_a / size_g).sqrt(), (0.04 * (1 + size_a * size_g)).sqrt()
    fisher = torch.kron(g + shift / pi * torch.eye(2), a + shift * pi * torch.eye(3))
    direction = torch.linalg.solve(fisher, grad.flatten())
    expected = direction * (1e-4 / (direction @ grad.flatten())).sqrt()
    assert_close((before - net.weight).flatten(), expected)


def test_inverses_are_kept_between_updates_unless_the_damping_changes():
    net = nn.Linear(4, 3)
    optimizer, inverses = dp.KFAC(net, 0.1, update_every=3), []
    for step, batch in enumerate(batches(6)):
        optimizer.param_groups[0]["damping"] = 0.1 if step < 5 else 0.2
        train(net, optimizer, [batch])
        inverses.append(optimizer.state_dict()["blocks"][0]["inverses"][0])
    assert list(map(torch.equal, inverses, inverses[1:])) == [True, True, False, True, False]


def test_groups_and_schedulers_work_as_for_any_optimiser():
    net = mlp()
    before = copy.deepcopy(net)
    groups = [{"params": [net[0].weight], "lr": 0.0}, {"params": [net[0].bias]}]
    optimizer = dp.KFAC(net, 0.1, params=groups, momentum=0)
    optimizer.add_param_group({"params": net[3].parameters(), "damping": 0.5})
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.0)
    train(net, optimizer, batches(1))
    moved = [
        not torch.equal(*pair) for pair in zip(net.parameters(), before.parameters(), strict=True)
    ]
    assert moved == [False, True, False, False, True, True]
    dampings = {b["weight"]: b["damping"] for b in optimizer.state_dict()["blocks"]}
    assert dampings == {"0.weight": 0.01, "3.weight": 0.5}
    scheduler.step()
    before = copy.deepcopy(net)
    train(net, optimizer, batches(1))
    assert_close(net.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_a_parameter_that_is_frozen_later_stays_put():
    net = mlp()
    optimizer = dp.KFAC(net, 0.1)
    train(net, optimizer, batches(1))
    frozen = [net[0].bias.requires_grad_(False), net[3].weight.requires_grad_(False)]
    before = copy.deepcopy(frozen)
    train(net, optimizer, batches(1))
    assert_close(frozen, before, rtol=0, atol=0)


@pytest.mark.parametrize("fisher", ["empirical", "sampled"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_saved_state_or_a_copy_resumes_exactly(fisher, dtype):
    net, data, file = mlp().to(dtype), batches(7), io.BytesIO()
    optimizer = dp.KFAC(net, 0.05, update_every=3, fisher=fisher)
    train(net, optimizer, data[:2])
    torch.save((net.state_dict(), optimizer.state_dict()), file)
    copies = copy.deepcopy((net, optimizer))
    train(net, optimizer, data[2:])

    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert state["version"] == 1
    resumed = mlp().to(dtype)
    resumed.load_state_dict(weights)
    fresh = dp.KFAC(resumed, 1.0, fisher=fisher)
    fresh.load_state_dict(state)
    for pair in ((resumed, fresh), copies):
        train(*pair, data[2:])
        assert_close(snapshot(*pair), snapshot(net, optimizer), rtol=0, atol=0)


def test_version_one_of_the_stored_format_loads():
    net = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(net.weight)
    one = torch.ones(1, 1, 1)
    layout = {"weight": "weight", "start": 0, "stop": 1, "groups": 1, "transposed": False}
    block = layout | {"lookup": False, "bias": None, "bias_start": 0, "damping": 0.0, "age": 1}
    block |= {"factors": (2 * one, 4 * one), "inverses": (one / 2, one / 4)}
    group = {"lr": 1.0, "damping": 0.0, "decay": 0.5, "momentum": 0.5, "update_every": 9}
    group |= {"weight_decay": 0.0, "max_kl": None, "params": [0]}
    state = {"state": {0: {"momentum_buffer": one[0]}}, "param_groups": [group]}
    optimizer = dp.KFAC(net, 0.1)
    optimizer.load_state_dict(
        state | {"version": 1, "fisher": "empirical", "seed": 0, "blocks": [block]}
    )
    optimizer.step(lambda: net(torch.ones(1, 1)).sum().backward())
    assert net.weight == -(0.5 + 1 / 8)


@pytest.mark.parametrize(
    ("other", "change", "words"),
    [
        (mlp(), {"version": 2}, "version 2"),
        (mlp(), {"version": None}, "no version"),
        (mlp(), {"fisher": "sampled"}, "fisher="),
        (nn.Linear(4, 3), {}, "does not train"),
        (nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5), nn.ReLU(), nn.Linear(5, 3)), {}, "shapes"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_whole(other, change, words):
    net, source = mlp(), dp.KFAC(other, 0.3)
    optimizer = dp.KFAC(net, 0.1)
    train(other, source, batches(1))
    train(net, optimizer, batches(1))
    before = snapshot(net, optimizer)
    with pytest.raises(ValueError, match=words):
        optimizer.load_state_dict(source.state_dict() | change)
    assert_close(snapshot(net, optimizer), before)
    assert optimizer.param_groups[0]["lr"] == 0.1


@pytest.mark.parametrize("fisher", ["empirical", "sampled"])
@pytest.mark.parametrize("warm", [0, 1, 2])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, 1e30, "grad"])
def test_a_batch_that_is_not_finite_changes_nothing(fisher, warm, poison):
    net, data = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 3)), batches(3)
    optimizer = dp.KFAC(net, 0.1, update_every=2, fisher=fisher)
    for batch in data[:warm]:
        train(net, optimizer, [batch])
    before, (x, y) = snapshot(net, optimizer), data[0]
    F.cross_entropy(net(x if poison == "grad" else x * poison), y).backward()
    if poison == "grad":
        net[1].bias.grad[0] = torch.nan
    with pytest.raises(RuntimeError, match="not finite"):
        optimizer.step()
    assert_close(snapshot(net, optimizer), before, rtol=0, atol=0)
    assert train(net, optimizer, data) < 10


@pytest.mark.parametrize("damping", [0, 1e-12, 1e-2])
@pytest.mark.parametrize("scale", [0, 1, 1e4])
def test_singular_factors_give_a_finite_step_downhill(damping, scale):
    net = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 3))
    x, y = scale * torch.ones(16, 4), torch.zeros(16).long()
    start = oracles.flat(net.parameters())
    train(net, dp.KFAC(net, 0.1, damping=damping), [(x, y)])
    moved = start - oracles.flat(net.parameters())
    assert moved.isfinite().all()
    assert moved @ oracles.flat(p.grad for p in net.parameters()) >= 0


@pytest.mark.cpu
def test_autocast_keeps_the_factors_in_float32():
    net = mlp()
    optimizer = dp.KFAC(net, 0.1)
    with torch.autocast("cpu"):
        train(net, optimizer, batches(2))
    assert {b["factors"][1].dtype for b in optimizer.state_dict()["blocks"]} == {torch.float32}


@pytest.mark.parametrize("fisher", ["empirical", "sampled"])
@pytest.mark.cpu
def test_no_batch_outlives_its_backward_pass(fisher):
    net, storage = mlp(), torch.ones(2, 4).numpy().copy()
    optimizer, alive = dp.KFAC(net, 0.1, fisher=fisher), weakref.ref(storage)
    loss = net(torch.from_numpy(storage)).sum()
    del storage
    loss.backward()
    assert alive() is None
    optimizer.step()


def test_closing_or_deleting_the_optimiser_leaves_the_module_as_it_was():
    net = mlp()
    before = [set(vars(module)) for module in net.modules()]
    closed, deleted = dp.KFAC(net, 0.1), dp.KFAC(net, 0.1)
    train(net, deleted, batches(1))
    closed.close()
    del deleted
    gc.collect()
    assert [set(vars(module)) for module in net.modules()] == before


@pytest.mark.parametrize(
    "forward",
    [lambda net, x: dp.functional(net)(x), dp.compile(lambda net, x: net(x))],
    ids=["model", "compiled"],
)
def test_gradients_of_a_pass_that_it_cannot_see_are_refused(forward):
    net = mlp()
    optimizer = dp.KFAC(net, 0.1)
    before = snapshot(net, optimizer)
    forward(net, torch.ones(2, 4)).sum().backward()
    with pytest.raises(RuntimeError, match="KFAC has not seen the forward pass"):
        optimizer.step()
    assert_close(snapshot(net, optimizer), before, rtol=0, atol=0)


def test_steps_of_a_module_without_any_block_warn():
    net = nn.Bilinear(2, 2, 1)
    optimizer = dp.KFAC(net, 0.1)
    net(torch.ones(3, 2), torch.ones(3, 2)).sum().backward()
    with pytest.warns(UserWarning, match="those of SGD"):
        optimizer.step()


@pytest.mark.parametrize(
    "options",
    [
        *({"lr": -1}, {"damping": -1}, {"damping": torch.nan}, {"decay": 1}, {"momentum": 1}),
        *({"update_every": 0}, {"max_kl": 0}, {"fisher": "true"}, {"likelihood": "poisson"}),
    ],
)
def test_a_bad_option_is_named_and_leaves_the_module_alone(options):
    net = mlp()
    before = set(vars(net))
    with pytest.raises(ValueError, match=next(iter(options))):
        dp.KFAC(net, **{"lr": 0.1} | options)
    assert set(vars(net)) == before


def test_parameters_in_place_of_the_module_are_refused():
    with pytest.raises(TypeError, match="params="):
        dp.KFAC(mlp().parameters(), 0.1)
