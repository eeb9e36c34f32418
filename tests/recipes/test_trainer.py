import dataclasses

import pytest
import torch

from tests.oracles import flat, plain_gradient
from tests.recipes.manual import run_recipe


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.parametrize("bf16", [False, True])
def test_a_step_takes_the_mean_of_the_clipped_gradients(bf16, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = run_recipe("Per-example clipping in a Trainer", dtype=torch.float32)
    assert torch.cat(recipe.norms).shape == (16,)

    config = recipe.GPT2Config(
        **recipe.lm.config.to_diff_dict() | {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    )
    lm, texts = recipe.GPT2LMHeadModel(config), recipe.texts[:8]
    expected = 0
    for text in texts:
        batch = {name: ids[None] for name, ids in text.items()}
        grad = flat(plain_gradient(recipe.text_loss, lm, batch)[1])
        assert grad.norm() > 1
        expected = expected + grad / grad.norm() / 8

    options = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "use_cpu": True}
    settings = dataclasses.replace(recipe.settings, bf16=bf16, **options)
    before = flat(lm.parameters()).detach()
    recipe.ClippingTrainer(lm, settings, train_dataset=texts).train()
    error = (before - flat(lm.parameters()) - expected).norm() / expected.norm()
    assert (1e-4 < error < 0.03) if bf16 else error < 1e-4
