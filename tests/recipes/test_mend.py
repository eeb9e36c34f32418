import torch
import torch.nn.functional as F
from torch.func import functional_call
from torch.testing import assert_close

from tests.recipes.manual import run_recipe


def test_the_gradient_is_that_of_a_sum_of_rewritten_outer_products():
    recipe = run_recipe("Editing a model (MEND)")
    base, total = recipe.base, 0
    for x, y, query_x, query_y in zip(*recipe.support, *recipe.query, strict=True):
        inputs = base[:2](x)
        outputs = base[2](inputs).requires_grad_()
        (deltas,) = torch.autograd.grad(F.mse_loss(base[3:](outputs), y), outputs)
        weight = base[2].weight
        for delta, u in zip(deltas, inputs, strict=True):
            pair = torch.cat([delta / delta.norm(), u / u.norm()])
            weight = weight - recipe.rate * torch.outer(*(pair + recipe.editor(pair)).chunk(2))

        edited = {"2.weight": weight}
        drift = F.mse_loss(functional_call(base, edited, recipe.elsewhere), base(recipe.elsewhere))
        total += (F.mse_loss(functional_call(base, edited, query_x), query_y) + drift) / 4
    params = [recipe.rate, *recipe.editor.parameters()]
    assert_close([param.grad for param in params], list(torch.autograd.grad(total, params)))
