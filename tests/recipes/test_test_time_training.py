import copy

import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.oracles import assert_stored_gradient
from tests.recipes.manual import run_recipe


def test_each_chunk_is_answered_by_a_memory_trained_on_the_chunks_before():
    recipe = run_recipe("A test-time-training layer")

    def outputs(sequence):
        memory = copy.deepcopy(recipe.layer.memory)
        optimizer = torch.optim.SGD(memory.parameters(), 0.05)
        answers = []
        for chunk in recipe.layer.project(sequence).detach().split(4):
            keys, values, queries = chunk.split(6, 1)
            answers.append(memory(queries).detach())
            optimizer.zero_grad()
            F.mse_loss(memory(keys), values).backward()
            optimizer.step()
        return torch.cat(answers)

    def all_outputs():
        return torch.stack([outputs(sequence) for sequence in recipe.tokens])

    assert_close(recipe.layer(recipe.tokens), all_outputs())
    assert_stored_gradient(lambda: all_outputs().square().mean(), recipe.layer.parameters())
