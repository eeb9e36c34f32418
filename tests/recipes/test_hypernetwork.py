import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.recipes.manual import run_recipe


def test_the_gradient_is_that_of_each_tasks_network_written_out():
    recipe = run_recipe("A hypernetwork that produces the weights")
    total = 0
    for x, y, query_x, query_y in zip(*recipe.support, *recipe.query, strict=True):
        vector = recipe.hyper(torch.cat([x, y], 1)).mean(0)
        first, first_bias, second, second_bias = vector.split([16, 16, 16, 1])
        output = (query_x * first + first_bias).tanh() @ second + second_bias
        total += F.mse_loss(output, query_y[:, 0]) / 4
    params = list(recipe.hyper.parameters())
    assert_close([param.grad for param in params], list(torch.autograd.grad(total, params)))
