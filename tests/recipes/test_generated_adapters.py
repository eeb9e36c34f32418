import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.recipes.manual import run_recipe


def test_the_gradient_is_that_of_an_adapter_beside_the_frozen_layer():
    recipe = run_recipe("Generated LoRA adapters")
    base, total = recipe.base, 0
    for x, y, query_x, query_y in zip(*recipe.support, *recipe.query, strict=True):
        up, down = recipe.generator(torch.cat([x, y], 1)).mean(0).view(2, 2, 32)
        hidden = base[:2](query_x)
        output = base[3:](base[2](hidden) + hidden @ down.T @ up / 2)
        total += F.mse_loss(output, query_y) / 4
    params = list(recipe.generator.parameters())
    assert_close([param.grad for param in params], list(torch.autograd.grad(total, params)))
