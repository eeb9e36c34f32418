import torch
import torch.nn.functional as F
from torch.func import functional_call
from torch.testing import assert_close

from tests.oracles import flat, plain_gradient
from tests.recipes.manual import run_recipe


def test_the_estimate_is_the_antithetic_formula_and_points_along_the_gradient():
    recipe = run_recipe("Evolution strategies")
    net, sigma = recipe.net, recipe.sigma
    x, y = (part[0] for part in recipe.support)
    noise = {name: left @ right for name, (left, right) in recipe.noise.items()}

    def loss_at(pair, scale):
        weights = {name: net.get_parameter(name) + scale * noise[name][pair] for name in noise}
        return F.mse_loss(functional_call(net, weights, x), y).detach()

    expected = 0
    for pair in range(recipe.pairs):
        slope = (loss_at(pair, sigma) - loss_at(pair, -sigma)) / (2 * sigma)
        expected += slope * flat([noise[name][pair] for name in noise]) / recipe.pairs
    estimate = flat([net.get_parameter(name).grad for name in noise])
    assert_close(estimate, expected)

    _, grads, _ = plain_gradient(recipe.loss, net, (x, y))
    assert torch.cosine_similarity(estimate, flat([grads[name] for name in noise]), 0) > 0.85
