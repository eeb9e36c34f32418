"""`Celo` against its description, written out weight by weight."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import diffparams as dp
from diffparams.updaters import Celo
from tests import oracles
from tests.updaters.cases import assert_same, loss, module, run, run_torch, score, slope, weights

DECAYS = (0.9, 0.99, 0.999)


def rms(x):
    return x.square().mean().sqrt()


def described(celo, param, times, lr, decay):
    """One matrix after some steps, with all 30 features in a table and an SVD for Newton-Schulz."""
    shape, param = param.shape, param.flatten(1)
    momenta, rows, columns, square = [0] * 3, [0] * 3, [0] * 3, 0
    for time in times:
        grad = slope(param, time)
        square = 0.95 * square + 0.05 * grad**2
        for i, d in enumerate(DECAYS):
            momenta[i] = d * momenta[i] + (1 - d) * grad
            rows[i] = d * rows[i] + (1 - d) * (grad**2).mean(1, keepdim=True).expand_as(grad)
            columns[i] = d * columns[i] + (1 - d) * (grad**2).mean(0).expand_as(grad)
        by_entry, by_row, by_column = (
            [(x / x.mean() + 1e-4) ** -0.5 for x in group] for group in ([square], rows, columns)
        )
        factored = [r * c for r, c in zip(by_row, by_column, strict=True)]
        table = [grad, (grad / rms(grad)).clamp(-1, 1), param, *momenta, square, by_entry[0]]
        table += [x * by_entry[0] for x in (grad, *momenta)] + [grad * f for f in factored]
        table += [m * f for m, f in zip(momenta, factored, strict=True)]
        table += [*rows, *by_row, *columns, *by_column]
        x = torch.stack([feature / rms(feature) for feature in table], -1)
        x = celo.net[2](celo.net[1](celo.net[0](x).relu()).relu())[..., 0]
        u, values, v = torch.linalg.svd(x / x.norm(), full_matrices=False)
        for _ in range(5):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        direction = u * values @ v
        param = param * (1 - lr * decay) - lr * direction / rms(direction)
    return param.view(shape)


def test_matrices_follow_the_description_and_the_rest_follows_adamw():
    celo, start = Celo(0.02, weight_decay=0.1), weights() | {"a.Token_Embedding": torch.randn(5, 3)}
    start["row"] = torch.randn(1, 4)
    found, _ = run(celo, start, range(4))
    for name in ("a.wide", "a.tall", "cube"):
        assert_same(found.pop(name), described(celo, start.pop(name), range(4), 0.02, 0.1), 1e-8)
    adamw = torch.optim.AdamW(start.values(), 0.02, (0.9, 0.95), weight_decay=0.1)
    assert_same(found, run_torch(adamw, start, range(4)))


@settings(max_examples=10)
@given(st.integers(-8, 8), st.integers(2, 7), st.integers(2, 7))
def test_a_step_has_the_size_of_the_rate_whatever_the_scale_of_the_loss(power, rows, columns):
    celo, params = Celo.pretrained(0.03), {"w": torch.randn(rows, columns)}
    grad = torch.randn(rows, columns)
    plain, scaled = (
        celo.update({"w": factor * grad}, celo.init(params), params)[0]["w"]
        for factor in (1, 10.0**power)
    )
    assert_same(scaled, plain, 1e-8)
    assert_same(rms(plain - params["w"]), torch.tensor(0.03))


@pytest.mark.parametrize("shape", [(3, 4), (8, 8200)], ids=["small", "recomputed"])
def test_meta_gradients_match_finite_differences(shape):
    celo = Celo(nn.Parameter(torch.tensor(0.02)))
    params = {"w": torch.randn(shape, requires_grad=True), "b": torch.randn(3, requires_grad=True)}

    def outcome():
        return score(run(celo, params, range(2))[0])

    # Among so many weights, a few cross a kink of ReLU within the finite difference.
    tolerance = 1e-6 if shape == (3, 4) else 5e-3
    oracles.assert_gradient(outcome(), outcome, celo.parameters(), rtol=tolerance)
    oracles.assert_gradient(outcome(), outcome, params.values(), rtol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"compile": True}, {"vmap": False}, {"method": dp.methods.Checkpoint()}]
)
def test_maml_gives_the_meta_gradient_of_a_loop_over_tasks(options):
    celo, times = Celo(0.02), torch.tensor([1.0, 2.0])
    net = module({name: weights()[name] for name in ("a.tall", "vector")})
    wrt = [*celo.parameters(), *net.parameters()]
    finals = [run(celo, dict(net.named_parameters()), [time] * 2)[0] for time in times]
    expected = torch.autograd.grad(sum(map(score, finals)), wrt)
    tasks = dp.maml(loss, net, celo, times, times, steps=2, **options)
    assert_same(torch.autograd.grad(score(tasks.adapted.model.params), wrt), expected, 1e-7)


def test_a_matrix_without_a_gradient_stays_and_gives_finite_meta_gradients():
    celo, start = Celo(0.1), torch.zeros(3, 4, requires_grad=True)
    params, _ = celo.update({"w": 2 * start}, celo.init({"w": start}), {"w": start})
    assert not params["w"].any()
    grads = torch.autograd.grad(params["w"].sum(), [start, *celo.parameters()])
    assert oracles.flat(grads).isfinite().all()


def test_to_torch_deploys_it_with_a_scheduler_and_resumes():
    net, saved = module(weights()), None
    for times in (range(2), range(2, 4)):
        optimizer = dp.updaters.to_torch(Celo.pretrained(0.02), net)
        if saved:
            optimizer.load_state_dict(saved)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        found = run_torch(optimizer, dict(net.named_parameters()), times, scheduler)
        saved = optimizer.state_dict()
    halved = Celo.pretrained(lambda step: 0.02 * 0.5 ** step.double())
    assert_same(found, run(halved, weights(), range(4))[0], 1e-8)


def test_the_pretrained_weights_train_a_network_and_draw_no_random_numbers():
    x = torch.randn(256, 10)
    batch = x, (x @ torch.randn(10, 4)).argmax(1)
    net = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 4))
    before = torch.get_rng_state()
    celo = Celo.pretrained(0.01)
    assert torch.equal(torch.get_rng_state(), before)
    assert not any(param.requires_grad for param in celo.parameters())

    def entropy(net, batch):
        return nn.functional.cross_entropy(net(batch[0]), batch[1])

    losses = dp.adapt(entropy, dp.detach(net), celo, batch, steps=50).losses
    assert losses[-1] < 0.2 * losses[0]


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="embeddings must be a list"):
        Celo(embeddings="wte")
    with pytest.raises(TypeError, match="complex parameter 'w'"):
        Celo().init({"w": torch.ones(2, 2, dtype=torch.complex128)})
