"""The code of docs/recipes.md, as it stands there, against plain autograd and torch.optim."""

import copy
import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn

from tests import oracles
from tests.updaters.cases import assert_same

PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
SGD = partial(torch.optim.SGD, lr=0.05)


def recipe(title):
    """The names after the set-up and one section have run, and each task's two sets."""
    setup, *sections = PAGE.split("\n## ")
    (section,) = [text for text in sections if text.startswith(title)]
    code = "".join(re.findall(r"```python\n(.*?)```", setup + section, re.DOTALL))
    names = {"__name__": "recipe"}
    exec(code, names)
    sets = [list(zip(*names[key], strict=True)) for key in ("support", "query")]
    return SimpleNamespace(**names), list(zip(*sets, strict=True))


def assert_grads(modules, oracle):
    tensors = [param for module in modules for param in module.parameters()]
    direction = oracles.random_direction(tensors)
    found = oracles.flat([tensor.grad for tensor in tensors]) @ oracles.flat(direction)
    assert_same(found, oracles.finite_difference(oracle, tensors, direction), 1e-7)


def mean(values):
    return torch.stack(list(values)).mean(0)


def query_loss(page, net, make_optimizer, task, steps):
    adapted, _ = oracles.plain_training(page.loss, net, make_optimizer, [task[0]] * steps)
    return page.loss(adapted, task[1])


def test_maml_differentiates_through_training():
    page, tasks = recipe("MAML\n")
    assert_grads([page.net], lambda: mean(query_loss(page, page.net, SGD, t, 3) for t in tasks))


def test_first_order_maml_is_the_query_gradient_at_the_adapted_weights():
    page, tasks = recipe("First-order")
    grads = []
    for support, query in tasks:
        adapted, _ = oracles.plain_training(page.loss, page.net, SGD, [support] * 3)
        grads.append(oracles.flat(oracles.plain_gradient(page.loss, adapted, query)[1]))
    assert_same(oracles.flat([p.grad for p in page.net.parameters()]), mean(grads))


def test_anil_adapts_the_head_and_meta_learns_everything():
    page, tasks = recipe("Adapting only the head")

    def head_only(params):
        return SGD(list(params)[-2:])

    def oracle():
        return mean(query_loss(page, page.net, head_only, task, 3) for task in tasks)

    assert_grads([page.net], oracle)


def test_maml_plus_plus_weighs_every_step_and_learns_the_rates():
    page, tasks = recipe("A loss at every inner step")

    def total(support, query):
        net, found = page.net, 0
        for weight, rates in zip((0.2, 0.3, 0.5), page.updater.lr.table.tolist(), strict=True):

            def grouped(params, rates=rates):
                return SGD([{"params": [p], "lr": lr} for p, lr in zip(params, rates, strict=True)])

            net, _ = oracles.plain_training(page.loss, net, grouped, [support])
            found = found + weight * page.loss(net, query)
        return found

    assert_grads([page.net, page.updater], lambda: mean(total(*task) for task in tasks))


def test_reptile_points_away_from_the_adapted_weights():
    page, tasks = recipe("Reptile")
    nets = [oracles.plain_training(page.loss, page.net, SGD, [s] * 3)[0] for s, _ in tasks]
    start, *ends = (oracles.flat(net.parameters()) for net in (page.net, *nets))
    assert_same(oracles.flat([p.grad for p in page.net.parameters()]), start - mean(ends))


def test_a_hypernetwork_gets_the_meta_gradient_of_the_weights_it_made():
    page, tasks = recipe("A hypernetwork")

    def score(task):
        net, vector = copy.deepcopy(page.net), page.hyper(torch.cat(task[0], -1)).mean(0)
        nn.utils.vector_to_parameters(vector.detach(), net.parameters())
        return query_loss(page, net, SGD, task, 1)

    assert_grads([page.hyper], lambda: mean(map(score, tasks)))
