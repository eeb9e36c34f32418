import copy

import torch
from torch.testing import assert_close

from tests.oracles import flat
from tests.recipes.manual import run_recipe


def test_the_better_half_is_copied_with_its_optimisers_and_perturbed():
    recipe = run_recipe("Population-based training")
    training, held_out = zip(recipe.x[:, 0], recipe.y[:, 0], strict=True)
    members = []
    for rate in (1e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1):
        net = copy.deepcopy(recipe.net)
        members.append((net, torch.optim.Adam(net.parameters(), rate)))

    for factors in recipe.factors.tolist():
        for net, optimizer in members * 5:
            optimizer.zero_grad()
            recipe.loss(net, training).backward()
            optimizer.step()
        best = sorted(members, key=lambda member: recipe.loss(member[0], held_out).item())[:3]
        members = best + copy.deepcopy(best)
        for (_, optimizer), factor in zip(members, factors, strict=True):
            optimizer.param_groups[0]["lr"] *= factor

    assert_close(recipe.models.flat(), torch.stack([flat(net.parameters()) for net, _ in members]))
    rates = [optimizer.param_groups[0]["lr"] for _, optimizer in members]
    assert_close(recipe.updaters.buffers["lr"].tolist(), rates)
