import pytest
import torch
from torch.testing import assert_close

from tests.oracles import flat, plain_gradient
from tests.recipes.manual import run_recipe


@pytest.mark.slow
@pytest.mark.cpu
def test_a_step_has_the_clipped_sum_of_a_poisson_sample_and_its_noise():
    recipe = run_recipe("DP-SGD on a pretrained model")
    assert recipe.accountant.history == [(1.1, 0.05, 3)]
    assert 0 < recipe.epsilon < 2

    bert, clip, noise = recipe.bert.eval(), 0.5, 0.01
    for rate, is_empty in ((0.04, False), (1e-6, True)):
        torch.manual_seed(1)
        chosen = (torch.rand(100) < rate).nonzero()
        assert (len(chosen) == 0) == is_empty
        expected = flat([noise * clip * torch.randn_like(param) for param in bert.parameters()])
        for row in chosen:
            text = {name: tensor[row] for name, tensor in recipe.texts.items()}
            grad = flat(plain_gradient(recipe.text_loss, bert, text)[1])
            assert grad.norm() > clip
            expected += clip / grad.norm() * grad

        torch.manual_seed(1)
        recipe.private_step(recipe.texts, rate=rate, clip=clip, noise=noise)
        assert_close(flat([param.grad for param in bert.parameters()]), expected / (100 * rate))
