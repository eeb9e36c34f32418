import copy

import torch
from torch.nn.utils import vector_to_parameters
from torch.testing import assert_close

from tests.oracles import flat
from tests.recipes.manual import run_recipe


def test_each_node_steps_and_then_averages_with_its_two_neighbours():
    recipe = run_recipe("Gossip between nodes")
    nets = [copy.deepcopy(recipe.net) for _ in range(4)]
    optimizers = [torch.optim.SGD(net.parameters(), 0.05, momentum=0.9) for net in nets]
    for _ in range(3):
        for net, optimizer, *batch in 2 * list(zip(nets, optimizers, *recipe.support, strict=True)):
            optimizer.zero_grad()
            recipe.loss(net, batch).backward()
            optimizer.step()
        rows = [flat(net.parameters()).detach() for net in nets]
        for node, net in enumerate(nets):
            mean = (rows[node - 1] + rows[node] + rows[(node + 1) % 4]) / 3
            vector_to_parameters(mean, net.parameters())
    assert_close(recipe.nodes.flat(), torch.stack([flat(net.parameters()) for net in nets]))
