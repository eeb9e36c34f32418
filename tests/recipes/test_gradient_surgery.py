import torch
from torch.testing import assert_close

from tests.oracles import flat, plain_gradient
from tests.recipes.manual import run_recipe


def test_the_gradient_is_the_sum_of_the_projected_ones():
    recipe = run_recipe("Gradient surgery")
    tasks = zip(*recipe.support, strict=True)
    grads = [flat(plain_gradient(recipe.loss, recipe.net, task)[1]) for task in tasks]
    expected = 0
    for task, order in enumerate(recipe.orders.tolist()):
        own = grads[task]
        for other in (grads[index] for index in order if index != task):
            own = own - min(own @ other, 0) / (other @ other) * other
        expected = expected + own
    assert not torch.allclose(expected, sum(grads)), "no two tasks conflict"
    assert_close(flat([param.grad for param in recipe.net.parameters()]), expected)
