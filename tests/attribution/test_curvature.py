import re
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import diffparams as dp
from tests import oracles
from tests.attribution.cases import PROBLEMS, apart, dense_fisher, directions, hessian_products
from tests.clients.cases import as_matrix, batch, loss, mlp


def dense(kind, net, batches):
    if kind == "fisher":
        return dense_fisher(net, batches)
    size = len(oracles.flat(oracles.trainable(net)))
    return hessian_products(net, apart(batches), torch.eye(size, dtype=torch.float64))


@pytest.mark.parametrize("options", [{}, {"vmap": True, "chunk_size": 2}, {"vmap": False}], ids=str)
@pytest.mark.parametrize("queries", [1, 25])
@pytest.mark.parametrize("problem", PROBLEMS)
def test_products_are_those_of_plain_autograd(problem, queries, options):
    net, batches = PROBLEMS[problem]()
    vectors = directions(net, queries)
    expected = {
        "hessian": hessian_products(net, apart(batches), as_matrix(vectors)),
        "fisher": as_matrix(vectors) @ dense_fisher(net, batches),
    }
    for kind, products in expected.items():
        found = dp.curvature(loss, net, batches, kind=kind, **options).matvec(vectors)
        assert_close(as_matrix(found), products)
    assert all(param.grad is None for param in net.parameters())


@pytest.mark.parametrize("layer", ["attention", "recurrent", "norm"])
def test_the_hessian_goes_through_fused_layers(layer):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = {
                "attention": nn.TransformerEncoderLayer(4, 2, 4, dropout=0, batch_first=True),
                "recurrent": nn.LSTM(4, 4, batch_first=True),
                "norm": nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3), nn.SiLU()),
            }[layer]

        def forward(self, x):
            out = self.layer(x)
            return (out[0] if layer == "recurrent" else out)[:, -1]

    net, batches = Net().double(), batch(3, 4, example=(3, 4))
    vectors = directions(net, 2)
    for vmap in (True, False):
        found = dp.curvature(loss, net, batches, vmap=vmap).matvec(vectors)
        assert_close(as_matrix(found), hessian_products(net, apart(batches), as_matrix(vectors)))


@pytest.mark.parametrize("kind", ["hessian", "fisher"])
def test_solve_inverts_the_damped_matrix_for_vectors_of_any_size(kind):
    net, batches = mlp(width=4), batch(6, 2)
    vectors = directions(net, 3)
    for tensor in vectors.values():
        tensor[1], tensor[2] = 0, 1e-200 * tensor[2]
    matrix, found = dense(kind, net, batches), dp.curvature(loss, net, batches, kind=kind)
    expected = torch.linalg.solve(matrix + 2 * torch.eye(len(matrix)), as_matrix(vectors).T).T
    solved = found.solve(vectors, damping=2, tol=1e-12)
    assert_close(as_matrix(solved), expected, rtol=1e-7, atol=0)
    one = found.solve({name: tensor[0] for name, tensor in vectors.items()}, damping=2, tol=1e-12)
    assert_close(one, {name: tensor[0] for name, tensor in solved.items()})


def test_a_tolerance_of_zero_takes_just_so_many_iterations_and_any_other_raises():
    net, batches = mlp(width=4), batch(6, 2)
    vector, matrix = directions(net), dense("fisher", net, batches)
    matrix, target = (
        matrix + 0.01 * torch.eye(len(matrix), dtype=torch.float64),
        oracles.flat(vector),
    )
    # Conjugate gradients find the best solution in the Krylov space.
    space = torch.stack([matrix.matrix_power(n) @ target for n in range(3)], 1)
    expected = space @ torch.linalg.solve(space.T @ matrix @ space, space.T @ target)
    found = dp.curvature(loss, net, batches, kind="fisher")
    assert_close(oracles.flat(found.solve(vector, damping=0.01, max_iter=3, tol=0)), expected)
    with pytest.raises(RuntimeError, match="not converged.*max_iter=3"):
        found.solve(vector, damping=0.01, max_iter=3)
    many = oracles.flat(found.solve(vector, damping=0.01, max_iter=60, tol=0))
    assert_close(many, torch.linalg.solve(matrix, target))


def test_an_indefinite_matrix_is_refused_and_a_singular_one_does_not_converge():
    net, batches = mlp(), batch(4, 1)
    with pytest.raises(RuntimeError, match="indefinite.*damping.*Fisher"):
        dp.curvature(loss, net, batches).solve(directions(net), tol=0)
    with pytest.raises(RuntimeError, match="not converged"):
        dp.curvature(loss, net, batches, kind="fisher").solve(directions(net), max_iter=20)


@pytest.mark.cpu
@pytest.mark.parametrize("source", [dp.clients, lambda x: dp.clients(iter(x))])
def test_the_clients_of_a_loader_count_the_same(source):
    net, loader = mlp(), DataLoader(TensorDataset(*batch(10)), 4)
    vectors, found = directions(net, 2), dp.curvature(loss, net, source(loader))
    for _ in range(2):
        expected = hessian_products(net, list(loader), as_matrix(vectors))
        assert_close(as_matrix(found.matvec(vectors)), expected)


@pytest.mark.cpu
@pytest.mark.parametrize("vmap", [True, False])
@pytest.mark.parametrize("source", [lambda loader: loader, iter])
def test_the_hessian_of_a_loader_is_that_of_its_whole_data_set(source, vmap):
    net, data = mlp(), batch(9)
    loader, vectors = DataLoader(TensorDataset(*data), 4), directions(net, 2)
    found = dp.curvature(loss, net, source(loader), vmap=vmap)
    for _ in range(2):
        expected = hessian_products(net, [data], as_matrix(vectors))
        assert_close(as_matrix(found.matvec(vectors)), expected)


@pytest.mark.cpu
@pytest.mark.parametrize("kind", ["fisher", "kfac", "ekfac"])
def test_a_loaders_batches_count_by_their_size(kind):
    def scalar_loss(net, batch):
        return net(batch[0]).square().mean()

    # With one weight and inputs of one size, every kind is a mean of squared gradients.
    net, x = nn.Linear(1, 1, bias=False).double(), torch.ones(5, 1).double()
    loader = DataLoader(TensorDataset(x), 4)
    squares = (2 * net.weight.detach()) ** 2
    # K-FAC squares each row's gradient, and the full batch has four rows of a quarter each.
    expected = squares * (4 / 4 + 1) / 5 if kind == "kfac" else squares
    found = dp.curvature(scalar_loss, net, loader, kind=kind)
    assert_close(found.matvec({"weight": torch.ones(1, 1).double()})["weight"], expected)


@pytest.mark.parametrize("kind", ["hessian", "fisher", "kfac", "ekfac"])
def test_a_generator_of_clients_gives_the_matrix_of_their_stack(kind):
    net, batches = mlp(), batch(4, 2)
    vectors = directions(net, 2)
    found = dp.curvature(loss, net, dp.clients(iter(apart(batches))), kind=kind)
    assert_close(found.matvec(vectors), dp.curvature(loss, net, batches, kind=kind).matvec(vectors))


def test_the_hessian_of_a_large_model_takes_micro_batches():
    net, batches = nn.Linear(10, 8000).double(), batch(2, 6)
    pieces = dp.micro_batches(list(zip(*(tensor.split(3, 1) for tensor in batches), strict=True)))
    vectors = directions(net, 2)
    expected = hessian_products(net, apart(batches), as_matrix(vectors))
    assert_close(as_matrix(dp.curvature(loss, net, pieces).matvec(vectors)), expected)


def test_inference_mode_changes_no_product():
    net, batches = mlp(), batch(3, 2)
    vectors = directions(net, 2)
    with torch.inference_mode():
        found = dp.curvature(loss, net, batches).matvec(vectors)
    assert_close(as_matrix(found), hessian_products(net, apart(batches), as_matrix(vectors)))


@pytest.mark.parametrize("kind", ["hessian", "fisher"])
def test_products_of_a_loss_that_draws_nothing_leave_the_generator_to_other_threads(kind):
    def interrupted(net, batch):
        other = threading.Thread(target=lambda: torch.rand((), device="cpu"))
        other.start()
        other.join()
        return loss(net, batch)

    net = mlp()
    found, vectors = dp.curvature(interrupted, net, batch(3, 2), kind=kind), directions(net)
    found.matvec(vectors)
    before = torch.get_rng_state()
    found.matvec(vectors)
    assert not torch.equal(torch.get_rng_state(), before)


@pytest.mark.cpu
@pytest.mark.parametrize("branches", [False, True])
@pytest.mark.parametrize("kind", ["hessian", "fisher"])
def test_shuffling_dropout_and_later_training_leave_one_symmetric_matrix(kind, branches):
    def noisy(net, batch):
        value = loss(net, batch)
        return -value if branches and value < 0 else value

    net, loader = mlp(nn.Dropout()), DataLoader(TensorDataset(*batch(10)), 4, shuffle=True)
    found, a, b = (
        dp.curvature(noisy, net, loader, kind=kind, chunk_size=3),
        directions(net),
        directions(net),
    )
    with warnings.catch_warnings(action="ignore" if branches else "error"):
        state, first = torch.get_rng_state(), oracles.flat(found.matvec(a)) @ oracles.flat(b)
    assert torch.equal(state, torch.get_rng_state())
    nn.init.zeros_(net[0].weight)
    assert_close(oracles.flat(found.matvec(b)) @ oracles.flat(a), first)


def test_sampled_labels_give_the_true_fisher():
    def sampled(net, x):
        logits = net(x)
        return F.cross_entropy(logits, torch.multinomial(logits.detach().softmax(1), 1)[:, 0])

    net, (x, y) = nn.Linear(10, 3).double(), batch(1, 1)
    vectors = directions(net, 1)
    found = dp.curvature(sampled, net, x.expand(20_000, 1, 10), kind="fisher").matvec(vectors)
    # For a linear model it is the Hessian, whatever the label.
    expected = hessian_products(net, [(x[0], y[0])], as_matrix(vectors))
    assert (as_matrix(found) - expected).norm() < 0.05 * expected.norm()


def test_data_that_change_between_passes_are_refused():
    def drifting(net, batch):
        return loss(net, batch) * rng.uniform(1, 2)

    net, rng = mlp(), np.random.default_rng(0)
    found = dp.curvature(drifting, net, batch(3, 2), vmap=False)
    with pytest.raises(RuntimeError, match="not those of this curvature's first pass"):
        found.solve(directions(net), damping=10)


def made(net, **options):
    return dp.curvature(loss, net, batch(3, 2), **options)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda net: made(net, kind="ggn"), ValueError, "kind must be one of"),
        (lambda net: made(dp.stack([net] * 3)), ValueError, "not a stack"),
        (lambda net: made(net).matvec({"0.weight": net[0].weight}), ValueError, "'0.bias'"),
        (lambda net: made(net).solve(directions(mlp(width=5))), ValueError, "'0.weight'"),
        (lambda net: made(net).solve(directions(net), damping=-1), ValueError, "damping must"),
        (lambda net: made(net).solve(directions(net), max_iter=0), ValueError, "max_iter must"),
        (
            lambda net: torch.func.vmap(made(net).matvec)(directions(net, 2)),
            RuntimeError,
            "leading axis",
        ),
        (
            lambda net: made(net, kind="kfac").solve(directions(net)),
            RuntimeError,
            "singular for '2.weight'",
        ),
        (
            lambda net: made(net, kind="kfac", mask=lambda b: b[0]),
            ValueError,
            "mask would have no effect",
        ),
    ],
)
def test_a_mistake_is_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(mlp())


@pytest.mark.parametrize("kind", ["hessian", "fisher", "kfac"])
def test_a_client_that_is_not_finite_is_named(kind):
    net, batches = mlp(), batch(3, 2)
    batches[0][1] = torch.nan
    with pytest.raises(ValueError, match="client 1"):
        dp.curvature(loss, net, batches, kind=kind).matvec(directions(net))


@pytest.mark.cpu
def test_the_manuals_hypergradient_is_the_slope_of_the_optimum():
    page, text = {}, (Path(__file__).parents[2] / "docs/curvature.md").read_text()
    text = text.partition("\n## The K-FAC optimiser\n")[0]
    for code in re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        exec(code, page)
    net, training, validation = nn.Linear(10, 3).double(), batch(12), batch(8)
    decay = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)

    def at_the_optimum():
        optimizer = torch.optim.SGD(net.parameters(), 0.5, weight_decay=decay.item())
        for _ in range(200):
            optimizer.zero_grad()
            loss(net, training).backward()
            optimizer.step()
        return loss(net, validation)

    expected = oracles.finite_difference(at_the_optimum, [decay], [torch.ones(())])
    at_the_optimum()
    loader = DataLoader(TensorDataset(*training), 4, shuffle=True)
    found = page["hypergradient"](net, loader, validation, decay, damping=0, iterations=30)
    assert_close(found, expected)
