import torch
from torch.testing import assert_close

from tests.oracles import flat, plain_training
from tests.recipes.manual import run_recipe


def test_the_gradient_points_away_from_the_mean_of_the_trained_weights():
    recipe = run_recipe("Reptile")
    trained = []
    for task in zip(*recipe.support, strict=True):
        net, _ = plain_training(
            recipe.loss, recipe.net, lambda params: torch.optim.SGD(params, 0.05), [task] * 3
        )
        trained.append(flat(net.parameters()))
    expected = flat(recipe.net.parameters()) - torch.stack(trained).mean(0)
    assert_close(flat([param.grad for param in recipe.net.parameters()]), expected)
