"""An error in the user's code shows that code, and names the client."""

import traceback

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import diffparams as dp

SGD = dp.updaters.SGD(0.1)
CLIENT_VERBS = {
    "client_grads": dp.client_grads,
    "client_stats": dp.client_stats,
    "evaluate": dp.evaluate,
    "maml": lambda loss, net, data, **options: dp.maml(loss, net, SGD, data, data, **options),
    "round": lambda loss, net, data, **options: dp.federated_round(loss, net, SGD, data, **options),
}


def checkpointed(loss, net, data):
    return dp.adapt(loss, net, SGD, data, steps=4, method=dp.methods.Checkpoint())


def as_step(loss, net, data):
    return lambda carry, _: (carry * loss(net, data), carry)


CALLS = CLIENT_VERBS | {
    "compiled verb": lambda *call: dp.client_grads(*call, compile=True),
    "gradient": dp.gradient,
    "adapt": lambda loss, net, data: dp.adapt(loss, net, SGD, data),
    "checkpointed": checkpointed,
    "check": dp.check,
    "jacobian": dp.jacobian,
    "explain": lambda *call: dp.explain(dp.client_grads, *call),
    "curvature": lambda loss, net, data: dp.curvature(loss, net, data).matvec(net.state_dict()),
    "compile": lambda loss, net, data: dp.compile(loss)(net, data),
    "run": lambda loss, net, data: dp.functional(net).run(loss, data),
    "run of a stack": lambda loss, net, data: dp.stack([net] * 40).run(loss, data),
    "unroll": lambda *call: dp.unroll(as_step(*call), torch.ones(()), length=2),
    "step_grads": lambda *call: dp.step_grads(as_step(*call), torch.ones(()), length=2),
    "iter": lambda *call: next(dp.iter_step_grads(as_step(*call), torch.ones(()), length=2)),
}


def network():
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 4))


def batches():
    return torch.randn(40, 3, 64), torch.randint(4, (40, 3))


def typo(net, batch):
    return net(batch[0]).sum() * misspelt  # noqa: F821


def cross_entropy(net, batch):
    return F.cross_entropy(net(batch[0]), batch[1])


def our_frames(error):
    """The library's frames in all that Python would print of `error`."""
    printed = traceback.format_exception(error)
    return [line for line in printed if line.startswith(f'  File "{dp.__path__[0]}')]


@pytest.mark.parametrize("name", CALLS)
def test_a_typo_shows_the_users_line_once_and_at_most_four_of_our_frames(name):
    with pytest.raises(NameError) as caught:
        CALLS[name](typo, network(), batches())
    assert caught.traceback[-1].name == "typo"
    assert len(our_frames(caught.value)) <= 4
    assert "".join(traceback.format_exception(caught.value)).count("in typo") == 1


@pytest.mark.cpu
def test_an_op_that_fails_shows_the_frames_of_a_plain_call():
    def too_narrow(net, batch):
        return net(batch[0][..., :5]).sum()

    def names(call):
        with pytest.raises(RuntimeError, match="cannot be multiplied") as caught:
            call(network(), batches())
        return [entry.name for entry in caught.traceback]

    assert names(lambda *call: dp.client_grads(too_narrow, *call)) == names(
        lambda *call: too_narrow(*call)
    )


def test_a_refused_op_shows_the_line_that_refuses_it():
    table = nn.Embedding(6, 3, max_norm=1.0)
    with pytest.raises(RuntimeError, match="max_norm") as caught:
        dp.adapt(lambda net, ids: net(ids).sum(), table, dp.updaters.SGD(0.1), torch.arange(3))
    (frame,) = our_frames(caught.value)
    assert "raise RuntimeError" in frame


def test_a_refused_argument_shows_the_line_that_refuses_it():
    with pytest.raises(ValueError, match="chunk_size") as caught:
        dp.client_grads(cross_entropy, network(), batches(), chunk_size=0)
    assert len(our_frames(caught.value)) == 1


def test_a_variable_brings_all_frames_back(monkeypatch):
    monkeypatch.setenv("DIFFPARAMS_TRACEBACK", "full")
    with pytest.raises(NameError) as caught:
        dp.client_grads(typo, network(), batches())
    assert len(our_frames(caught.value)) > 4


@pytest.mark.cpu
@pytest.mark.parametrize("culprit", [0, 1, 37])
@pytest.mark.parametrize("name", CLIENT_VERBS)
def test_the_client_whose_data_is_bad_is_named(name, culprit):
    x, y = batches()
    y[culprit, 1] = 9
    with pytest.raises(IndexError, match="out of bounds") as caught:
        CLIENT_VERBS[name](cross_entropy, network(), (x, y), chunk_size=16)
    noun = "task" if name == "maml" else "client"
    assert caught.value.__notes__ == [f"This happened for {noun} {culprit}."]


@pytest.mark.cpu
def test_an_example_of_a_loader_and_a_member_of_a_stack_are_named():
    x, y = batches()
    y[37, 0] = 9
    loader = DataLoader(TensorDataset(x[:, 0], y[:, 0]), batch_size=16)
    with pytest.raises(IndexError, match=r"for example 37\."):
        dp.client_stats(cross_entropy, network(), dp.examples(loader))
    with pytest.raises(IndexError, match=r"for member 37\."):
        dp.adapt(cross_entropy, dp.stack([network()] * 40), SGD, (x, y))
    with pytest.raises(IndexError, match=r"for member 37\."):
        dp.stack([network()] * 40).run(cross_entropy, (x, y))


@pytest.mark.parametrize("name", ["client_grads", "client_stats", "evaluate"])
def test_a_bare_loader_gets_advice_that_works(name):
    x, y = batches()
    loader = DataLoader(TensorDataset(x[:, 0], y[:, 0]), batch_size=16)
    with pytest.raises(TypeError, match=r"examples\(batches\) .* clients\(batches\)"):
        CLIENT_VERBS[name](cross_entropy, network(), loader)
    assert len(CLIENT_VERBS[name](cross_entropy, network(), dp.examples(loader))) == 40
    assert len(CLIENT_VERBS[name](cross_entropy, network(), dp.clients(loader))) == 3
