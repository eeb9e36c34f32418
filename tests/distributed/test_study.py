from unittest import mock

import numpy as np
import pytest
import torch

import diffparams as dp
from examples import federated, study
from tests.distributed.cases import CLIENTS, SPLITS, Net, cut, data, loss, same, share


def scaling(update, scale):
    return {name: scale * u for name, u in update.items()}, scale


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("graph", [False, True])
def test_a_round_with_every_option_is_that_of_one_process(group, split, graph):
    net, batches, scales = Net(), data(), torch.rand(CLIENTS) + 0.5
    batches[0][4, 0, 0] = torch.nan
    local = {"last.bias": torch.randn(CLIENTS, 2), "norm.running_mean": torch.randn(CLIENTS, 4)}
    if graph:
        local["norm.running_var"] = torch.ones(CLIENTS, 4)
    clip = torch.tensor(0.2, requires_grad=graph)
    updaters = dp.stack([dp.updaters.SGD(0.05 * (1 + i)) for i in range(CLIENTS)])

    def run(own, **options):
        options |= {"local": cut(local, own), "client_args": (scales[own],), "transform": scaling}
        options |= {"clip": clip, "nonfinite": "drop", "create_graph": graph, "steps": 2}
        mine = dp.take(updaters, range(CLIENTS)[own])
        done = dp.federated_round(loss, net, mine, cut(batches, own), **options)
        value = done.model.flat().square().sum()
        grads = torch.autograd.grad(value, [net.first.weight, clip]) if graph else ()
        return done, (done.model, done.norms[:4], done.dropped, grads)

    own = share(group, split)
    (found, ours), (alone, expected) = run(own, group=group), run(slice(None))
    same(ours, expected)
    same(found.local, cut(alone.local, own))
    assert found.dropped.tolist() == [False] * 4 + [True]


@pytest.mark.parametrize("split", SPLITS)
def test_evaluate_gives_every_rank_all_clients(group, split):
    def scores(net, batch):
        return {"loss": loss(net, batch), "signs": [net(batch[0]) > 0]}

    net, batches, own = Net(), data(), share(group, split)
    local = {"last.bias": torch.randn(CLIENTS, 2)}
    found = dp.evaluate(scores, net, cut(batches, own), local=cut(local, own), group=group)
    same(found, dp.evaluate(scores, net, batches, local=local))


def run_study(folder, name, group=None):
    given = ["--data", folder, "--checkpoint", folder / name, "--rounds=3", "--clients=30"]
    torch.set_default_dtype(torch.float32)
    try:
        return study.study(study.parser().parse_args(map(str, given)), torch.device("cpu"))
    finally:
        torch.set_default_dtype(torch.float32 if group is None else torch.float64)


def test_the_study_resumes_to_the_same_result_and_runs_on_two_ranks(pools, tmp_path):
    labels = np.arange(900) % 10
    images = np.random.default_rng(0).integers(40, size=(900, 28, 28), dtype=np.uint8)
    images[np.arange(900), labels] = 255
    np.savez(tmp_path / "mnist.npz", x_train=images, y_train=labels)

    def dying(state, path):
        if state["rounds"] == 2:
            raise KeyboardInterrupt
        federated.save(state, path)

    with mock.patch.object(study, "save", dying), pytest.raises(KeyboardInterrupt):
        run_study(tmp_path, "killed.pt")
    scores = run_study(tmp_path, "killed.pt")
    assert scores.shape == (30,)
    assert scores.mean() > 0.2
    assert torch.equal(scores, run_study(tmp_path, "whole.pt"))
    pools[2].run(run_study, folder=tmp_path, name="ranks.pt")
    names = ("killed.pt", "whole.pt", "ranks.pt")
    killed, whole, ranks = (torch.load(tmp_path / n, weights_only=True)["net"] for n in names)
    torch.testing.assert_close(killed, whole, rtol=0, atol=0)
    torch.testing.assert_close(ranks, whole, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("split", SPLITS)
def test_the_features_of_gradients_are_those_of_one_process(group, split):
    net, batches, own = Net(), data(), share(group, split)
    dot = {
        n: torch.randn(2, *p.shape, requires_grad=True)
        for n, p in dp.functional(net).params.items()
    }
    options = {"dot": dot, "sketch": dp.Sketch(8), "clip": dict.fromkeys(dot, 0.1), "gram": True}
    options |= {"per_parameter": True, "squares": True, "create_graph": True}

    def run(batches, **more):
        found = dp.client_stats(loss, net, batches, **options, **more)
        value = found.dots.sin().sum() + found.sketch.sin().sum() + found.squares["last.bias"].sum()
        return found, torch.autograd.grad(value, [net.first.weight, dot["first.weight"]])

    same(run(cut(batches, own), group=group), run(batches))
    with pytest.raises(ValueError, match="sketch"):
        dp.client_stats(
            loss, net, cut(batches, own), sketch=dp.Sketch(8, seed=group.rank()), group=group
        )
