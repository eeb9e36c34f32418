import copy
import functools

import torch

from tests.oracles import assert_stored_gradient, plain_training
from tests.recipes.manual import run_recipe


def test_each_head_starts_as_the_nearest_prototype_rule():
    recipe = run_recipe("A head that starts at the prototypes (ProtoMAML)")
    labels = torch.tensor([0, 0, 1, 1, 2, 2])

    def query_loss(shots, queries):
        net = copy.deepcopy(recipe.classifier)
        with torch.no_grad():
            features = net[:2](shots)
            for label in range(3):
                prototype = features[labels == label].mean(0)
                net[2].weight[label] = 2 * prototype
                net[2].bias[label] = -prototype @ prototype
        sgd = functools.partial(torch.optim.SGD, lr=0.05)
        trained, _ = plain_training(recipe.class_loss, net, sgd, [(shots, labels)] * 3)
        return recipe.class_loss(trained, (queries, labels))

    def objective():
        return sum(map(query_loss, recipe.shots, recipe.queries)) / 4

    assert_stored_gradient(objective, recipe.classifier[0].parameters())
    assert recipe.classifier[2].weight.grad is None
