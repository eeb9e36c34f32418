import functools

import torch
from torch.testing import assert_close

from tests.oracles import plain_training
from tests.recipes.manual import run_recipe


def test_each_curve_is_that_of_one_run_with_torch_optim():
    recipe = run_recipe("A sweep of seeds and rates")
    batches = [(x, x.sin()) for x in recipe.points]
    scores = {}
    for rate, curves in zip(recipe.rates, recipe.curves, strict=True):
        adamw = functools.partial(torch.optim.AdamW, lr=rate)
        runs = [plain_training(recipe.loss, net, adamw, batches)[1] for net in recipe.nets]
        assert_close(curves, torch.stack(runs))
        scores[rate] = torch.stack(runs)[:, -5:].mean()
    assert recipe.best_rate == min(scores, key=scores.get)
