"""`evaluate`, `take`, `put` and `Model.flat`."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from tests.clients.cases import batch, batches, loss, mlp
from tests.oracles import flat


def scores(net, batch, scale, shift):
    hits = net(batch[0]).argmax(1) == batch[1]
    return {"loss": scale * loss(net, batch) + shift, "hits": hits.sum(), "bias": net[3].bias}


@pytest.mark.parametrize("options", [{}, {"vmap": False}, {"compile": True}, {"chunk_size": 2}])
@pytest.mark.parametrize("sizes", [(4, 4, 4), (2, 5, 2)], ids=["equal", "unequal"])
@pytest.mark.parametrize("training", [False, True])
def test_evaluate_is_a_plain_loop_without_gradients(options, sizes, training):
    net, own, shifts = mlp(nn.BatchNorm1d(12)).train(training), batches(*sizes), torch.randn(3)
    local = {"3.bias": torch.randn(3, 3).double(), "1.running_mean": torch.randn(3, 12).double()}
    before, expected = copy.deepcopy((net.state_dict(), local)), []
    for index, one in enumerate(own):
        worker = copy.deepcopy(net)
        worker.load_state_dict({name: t[index] for name, t in local.items()}, strict=False)
        expected.append(scores(worker, one, 2.0, shifts[index]))
    data = dp.stack(own) if len(set(sizes)) == 1 else dp.clients(own)
    found = dp.evaluate(
        scores, net, data, local=local, args=(2.0,), client_args=(shifts,), **options
    )
    assert_close(found, dp.stack(expected))
    assert not any(tensor.requires_grad for tensor in found.values())
    found["bias"].zero_()
    assert_close((net.state_dict(), local), before)


@pytest.mark.parametrize("vmap", [None, False])
def test_evaluate_takes_a_frozen_model_in_inference_mode(vmap):
    net, (x, _) = mlp().requires_grad_(False), batch(3, 600)
    with torch.inference_mode():
        assert_close(dp.evaluate(lambda net, x: net(x), net, x, vmap=vmap), net(x))


def test_evaluate_is_explained_and_names_a_python_number():
    def item(net, batch):
        return loss(net, batch).item()

    net, data = mlp(), batch(3, 4)
    assert dp.explain(dp.evaluate, loss, net, data).vectorised
    assert not dp.explain(dp.evaluate, lambda *own: torch.tensor(item(*own)), net, data).vectorised
    with pytest.raises(TypeError, match="Leave item"):
        dp.evaluate(item, net, data)


def test_take_and_put_copy_any_stack_and_keep_the_graph():
    nets, rows = [mlp() for _ in range(4)], torch.randn(4, 2, requires_grad=True)
    tree = {"models": dp.stack(nets), "rows": rows, "name": "study"}
    part = dp.take(tree, torch.tensor([3, 1]))
    assert_close(part["models"].flat(), torch.stack([flat(nets[i].parameters()) for i in (3, 1)]))
    assert_close(dp.functional(nets[3]).flat(), part["models"].flat()[0])
    new = dp.put(tree, [0, 2], part)
    assert_close(new["models"].flat(), tree["models"].flat()[[3, 1, 1, 3]])
    new["rows"].sum().backward()
    assert rows.grad[:, 0].tolist() == [0, 2, 0, 2]
    plain = torch.arange(4)
    dp.take(plain, range(2)).zero_()
    assert dp.put(plain, [], dp.take(plain, [])).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda t: dp.take(t, [0, 4]), IndexError, "ids has 4, but the 4 clients"),
        (lambda t: dp.take(t, [-1]), IndexError, "ids has -1"),
        (lambda t: dp.take(t, torch.ones(4, dtype=bool)), TypeError, "nonzero"),
        (lambda t: dp.take(t, 2), TypeError, "sequence of whole numbers"),
        (lambda t: dp.put(t, [9], dp.take(t, [0])), IndexError, "ids has 9"),
        (lambda t: dp.put(t, [1, 1], dp.take(t, [0, 1])), ValueError, "1 more than once"),
        (lambda t: dp.put(t, [1], dp.take(t, [0, 1])), ValueError, r"part\['w'\].*\(1, 2\)"),
        (lambda t: dp.put(t, [1], {"v": t["w"][:1]}), ValueError, "like take"),
    ],
)
def test_a_bad_id_or_part_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call({"w": torch.zeros(4, 2)})


def test_reading_a_stack_during_its_round_leaves_the_mean_alone():
    heads = {"2.bias": torch.randn(2, 3, dtype=torch.float64)}
    stack = dp.functional(mlp()).replace(params=heads)

    def reading(update):
        assert stack.params.keys() == update.keys()
        return update, None

    sgd = dp.updaters.SGD(0.0)
    result = dp.federated_round(loss, stack, sgd, batch(2, 4), transform=reading, vmap=False)
    assert_close(result.model.flat(), stack.flat().mean(0))
