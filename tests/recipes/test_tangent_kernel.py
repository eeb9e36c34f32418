import torch
from torch.testing import assert_close

import diffparams as dp
from tests.clients.cases import as_matrix
from tests.oracles import plain_client_grads
from tests.recipes.manual import run_recipe


def test_the_predictions_are_those_of_ridge_regression_on_the_linearised_network():
    recipe = run_recipe("A neural tangent kernel")
    net = recipe.net
    train, test = (
        as_matrix(plain_client_grads(recipe.output, net, list(inputs))[1])
        for inputs in (recipe.train, recipe.test)
    )
    assert_close(recipe.kernel(recipe.test, recipe.train), test @ train.T)
    assert_close(dp.jacobian(lambda net, x: net(x), net, recipe.train).gram(), train @ train.T)

    normal_matrix = train.T @ train + 1e-2 * torch.eye(train.shape[1], dtype=train.dtype)
    step = torch.linalg.solve(normal_matrix, train.T @ (recipe.targets - net(recipe.train)))
    assert_close(recipe.predictions, net(recipe.test) + test @ step)
