"""Every model of the zoo gives the plain loop's results, on every path."""

import contextlib

import pytest
import torch

import diffparams as dp
from tests.clients.cases import as_matrix
from tests.oracles import plain_client_grads
from tests.zoo import CASES

EXACT = [name for name in CASES if name != "dropout"]


def expecting(name):
    looping = name == "python_branch"
    return pytest.warns(match="in a loop") if looping else contextlib.nullcontext()


@pytest.mark.parametrize("name", EXACT)
def test_grads_equal_a_plain_loop(name):
    case = CASES[name]()
    batches = [case.batch(4, seed) for seed in range(3)]
    losses, grads = plain_client_grads(case.loss, case.model, batches)
    with expecting(name):
        shared = dp.client_grads(case.loss, case.model, dp.stack(batches))
        own = dp.client_grads(case.loss, dp.stack([case.model] * 3), dp.stack(batches))
    for found in (shared, own):
        torch.testing.assert_close((found.losses, found.grads), (losses, grads))


@pytest.mark.parametrize("name", EXACT)
def test_stats_of_unequal_clients_equal_a_plain_loop(name):
    case = CASES[name]()
    batches = [case.batch(size, seed) for seed, size in enumerate([2, 5, 2])]
    losses, grads = plain_client_grads(case.loss, case.model, batches)
    matrix, weights = as_matrix(grads), torch.tensor([1.0, 2.0, 3.0], dtype=torch.float64)
    norms = matrix.norm(dim=1)
    clip = norms.median().item()
    with expecting(name):
        found = dp.client_stats(
            case.loss, case.model, dp.clients(batches), weights=weights, clip=clip, gram=True
        )
    torch.testing.assert_close(
        (found.losses, found.norms, found.gram, dp.ravel(found.sum)[0]),
        (losses, norms, matrix @ matrix.T, weights * (clip / norms).clamp(max=1) @ matrix),
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", EXACT)
def test_factors_and_a_jacobian_equal_a_plain_loop(name):
    case = CASES[name]()
    batches = [case.batch(4, seed) for seed in range(2)]
    matrix = as_matrix(plain_client_grads(case.loss, case.model, batches)[1])
    ranks = []
    for vmap in (None, False):
        with expecting(name) if vmap is None else contextlib.nullcontext():
            found = dp.client_grads(
                case.loss, case.model, dp.stack(batches), factored=True, vmap=vmap
            )
        torch.testing.assert_close(found.flat(), matrix)
        ranks.append([getattr(grad, "right", grad).shape for grad in found.grads.values()])
    assert ranks[0] == ranks[1]

    def three_losses(net, batch):
        return case.loss(net, batch) * torch.tensor([1.0, -2.0, 3.0])

    rows = dp.jacobian(three_losses, case.model, batches[0]).flat()
    torch.testing.assert_close(rows, torch.stack([matrix[0], -2 * matrix[0], 3 * matrix[0]]))
