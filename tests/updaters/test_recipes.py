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
    assert_slopes([param for module in modules for param in module.parameters()], oracle)


def assert_slopes(tensors, oracle, step=1e-6, tolerance=1e-7):
    direction = oracles.random_direction(tensors)
    found = oracles.flat([tensor.grad for tensor in tensors]) @ oracles.flat(direction)
    assert_same(found, oracles.finite_difference(oracle, tensors, direction, step), tolerance)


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


def test_batch_norm_is_scored_on_batch_running_and_per_step_statistics():
    page, tasks = recipe("MAML with BatchNorm")

    def trained(net, support, steps=1):
        return oracles.plain_training(page.loss, net, SGD, [support] * steps)[0]

    def averaged(nets):
        rows = zip(*(net.named_buffers() for net in nets), strict=True)
        return {row[0][0]: mean(b.double() for _, b in row).to(row[0][1]) for row in rows}

    def in_eval(net, query):
        return page.loss(copy.deepcopy(net).eval(), query)

    def by_step(statistics):
        nets = [copy.deepcopy(net) for _ in tasks]
        for own in statistics:
            for each in nets:
                each.load_state_dict(own, strict=False)
            nets = [trained(each, s) for each, (s, _) in zip(nets, tasks, strict=True)]
            yield averaged(nets), mean(map(in_eval, nets, [q for _, q in tasks]))

    net = copy.deepcopy(page.net)
    net[1].reset_running_stats()
    expected = torch.stack([query_loss(page, net, SGD, task, 3) for task in tasks])
    assert_same(page.on_batch_statistics, expected)
    net.load_state_dict(running := averaged([trained(net, s, 3) for s, _ in tasks]), strict=False)
    assert_same(dict(page.net.named_buffers()), running)
    expected = torch.stack([in_eval(trained(net, s, 3), q) for s, q in tasks])
    assert_same(page.on_running_statistics.losses, expected)
    statistics = [own for own, _ in by_step([running] * 3)]
    assert_same(page.statistics, statistics)
    assert_same(page.by_step, torch.stack([value for _, value in by_step(statistics)]))

    def three_meta_losses():
        steps = [mean(query_loss(page, page.net, SGD, t, n) for t in tasks) for n in (1, 2, 3)]
        return 2 * steps[2] + mean(steps)

    # Normalising a unit with a tiny weight bends the loss sharply.
    assert_slopes(list(page.net.parameters()), three_meta_losses, 1e-8, 1e-5)


def test_meta_rl_differentiates_through_episodes_of_unequal_lengths():
    page, _ = recipe("Meta-RL")
    assert len({len(batch[0]) for batch in page.before + page.after}) > 2

    def score(before, after):
        policy, _ = oracles.plain_training(page.surrogate, page.policy, SGD, [before])
        return page.surrogate(policy, after)

    assert_grads([page.policy], lambda: mean(map(score, page.before, page.after)))


def test_trajectory_matching_reaches_the_synthetic_data_and_the_rate():
    page, tasks = recipe("Trajectory matching")
    expert, _ = oracles.plain_training(page.loss, page.net, SGD, [tasks[0][0]] * 20)
    start, end = (oracles.flat(net.parameters()) for net in (page.net, expert))

    def distance():
        sgd = partial(torch.optim.SGD, lr=page.log_lr.exp().item())
        data = [tuple(tensor.detach() for tensor in page.synthetic)] * 5
        student = oracles.flat(
            oracles.plain_training(page.loss, page.net, sgd, data)[0].parameters()
        )
        return (student - end).square().sum() / (start - end).square().sum()

    assert_slopes([*page.synthetic, page.log_lr], distance)


def test_sam_steps_with_the_gradient_from_uphill():
    page, tasks = recipe("SAM")

    def trained():
        net = copy.deepcopy(page.net)
        for batch, _ in tasks:
            here = oracles.flat(net.parameters()).detach()
            slope = oracles.flat(oracles.plain_gradient(page.loss, net, batch)[1])
            uphill = here + page.radius.item() * slope / slope.norm()
            nn.utils.vector_to_parameters(uphill, net.parameters())
            slope = oracles.flat(oracles.plain_gradient(page.loss, net, batch)[1])
            nn.utils.vector_to_parameters(here - 0.05 * slope, net.parameters())
        return page.loss(net, tasks[0][1])

    assert_slopes([page.radius, *page.net.parameters()], trained)
