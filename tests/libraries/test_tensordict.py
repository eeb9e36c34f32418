"""A TensorDict as a batch. It is a mapping that iterates over rows, and knows its batch size."""

import pytest
import torch
from torch.testing import assert_close

import diffparams as dp
from tests.closed.verbs import assert_right, fresh, mlp

tensordict = pytest.importorskip("tensordict")
pytestmark = pytest.mark.cpu


def make():
    return mlp(3, 4, 2)


def rows(*batch_size):
    x, y = (torch.randn(*batch_size, width, dtype=torch.float64) for width in (3, 2))
    return tensordict.TensorDict({"x": x, "next": {"y": y}, "note": "text"}, batch_size)


def loss(net, batch):
    assert batch["note"] == "text"
    assert batch.batch_dims == batch["next"].batch_dims == 1
    batch["out"] = net(batch["x"])
    return (batch[1:]["out"] - batch["next", "y"][1:]).square().sum() / len(batch)


def on_a_copy(net, batch):
    """The plain loop's batches are the test's own, and must not get the key that the loss sets."""
    return loss(net, batch.clone())


@pytest.mark.parametrize("stack", [dp.stack, dp.clients])
@pytest.mark.parametrize("options", [{}, {"vmap": False}, {"compile": True}], ids=str)
def test_each_verb_gives_the_loss_one_clients_rows(stack, options):
    assert_right(on_a_copy, make, [rows(5) for _ in range(3)], stack=stack, **options)


def test_unequal_clients_and_steps():
    assert_right(on_a_copy, make, [rows(count) for count in (2, 5, 2)], stack=dp.clients)
    net, steps, sgd = fresh(make), rows(4, 5), dp.updaters.SGD(0.1)
    stacked = dp.adapt(loss, net, sgd, dp.per_step(steps))
    listed = dp.adapt(on_a_copy, net, sgd, dp.steps(list(steps)))
    assert_close(stacked.losses, listed.losses)


@pytest.mark.parametrize("vmap", [True, False])
def test_a_key_that_the_loss_sets_stays_out_of_the_callers_batch(vmap):
    batches = rows(3, 5)
    dp.client_grads(loss, fresh(make), batches, vmap=vmap)
    assert "out" not in batches


def test_a_tensordict_module_returns_its_rows_for_each_client():
    from tensordict.nn import TensorDictModule

    net, batches = fresh(make), rows(3, 5)
    policy = TensorDictModule(net, in_keys=["x"], out_keys=["action"])
    found = dp.evaluate(lambda policy, batch: policy(batch).select("action"), policy, batches)
    assert found.batch_size == (3, 5)
    assert_close(found["action"], net(batches["x"]))
