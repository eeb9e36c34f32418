import torch
from torch.testing import assert_close

from tests.oracles import assert_stored_gradient
from tests.recipes.manual import run_recipe


def test_the_context_descends_from_zero_and_the_network_gets_the_meta_gradient():
    recipe = run_recipe("Adapting a context vector (CAVIA)")

    def adapted(task):
        context = torch.zeros(2, dtype=torch.float64, requires_grad=True)
        for _ in range(3):
            (grad,) = torch.autograd.grad(recipe.context_loss(context, task, recipe.body), context)
            context = context - 0.05 * grad
        return context.detach()

    def contexts():
        return torch.stack([adapted(task) for task in zip(*recipe.support, strict=True)])

    def objective():
        tasks = zip(contexts(), *recipe.query, strict=True)
        return sum(recipe.context_loss(c, (x, y), recipe.body) for c, x, y in tasks) / 4

    assert_close(recipe.contexts, contexts())
    assert_stored_gradient(objective, recipe.body.parameters())
