"""Calls share one copy of the module, unless something can still read an earlier call's."""

import copy
import gc
import io
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import diffparams as dp
from tests import oracles
from tests.closed.verbs import assert_right, data, fresh, mlp, squares


def small():
    return mlp(3, 4, 2)


def scaled(model, factor):
    return model.replace(params={name: factor * p for name, p in model.params.items()})


def test_the_calls_of_a_model_run_on_one_copy_through_functional_call(monkeypatch):
    copies = []
    functional_call = torch.func.functional_call

    def spy(module, *args, **kwargs):
        copies.append(module)
        return functional_call(module, *args, **kwargs)

    net = fresh(small)
    monkeypatch.setattr(torch.func, "functional_call", spy)
    for x in data():
        dp.functional(net)(x)
    assert len(copies) == 3
    assert all(module is copies[0] for module in copies)


@pytest.mark.parametrize("part", [lambda net: net, lambda net: net[0], lambda net: net[0].forward])
def test_what_is_kept_of_a_net_keeps_the_weights_of_its_call(part):
    net = fresh(small)
    x = data()[0]
    model = dp.functional(net)
    kept, _ = model.run(part)
    scaled(model, 3)(x)
    assert_close(kept(x), part(net)(x))


def test_a_net_that_is_kept_by_a_failed_call_keeps_its_weights():
    net = fresh(small)
    kept = []

    def fail(private):
        kept.append(private)
        raise KeyError

    with pytest.raises(KeyError):
        dp.functional(net).run(fail)
    scaled(dp.functional(net), 3)(data()[0])
    assert_close(kept[0].state_dict(), net.state_dict())


class ReadsItsLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        ctx.layer = layer
        return x @ layer.weight.T

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.layer.weight, None


LATE_READERS = {
    "function": lambda net, x: ReadsItsLayer.apply(x, net[0]),
    "checkpoint": lambda net, x: checkpoint(net, x, use_reentrant=False),
}


@pytest.mark.parametrize("reader", LATE_READERS.values(), ids=LATE_READERS)
def test_a_later_backward_reads_the_weights_of_its_own_call(reader):
    net = fresh(small)
    x = data()[0].requires_grad_()
    model = dp.functional(net)
    out, _ = model.run(reader, x)
    scaled(model, 3)(x)
    assert_close(torch.autograd.grad(out.sum(), x), torch.autograd.grad(reader(net, x).sum(), x))


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("register", ["register_backward_hook", "register_full_backward_hook"])
def test_a_backward_hook_gets_the_layer_of_its_own_call(register):
    def scale(layer, grads, _):
        return tuple(None if grad is None else grad * layer.bias[0] for grad in grads)

    net = fresh(small)
    getattr(net[2], register)(scale)
    x = data()[0]
    model = dp.functional(net)
    loss = squares(model, x)
    scaled(model, 3)(x)
    expected = torch.autograd.grad(squares(net, x), net[0].bias)
    assert_close(torch.autograd.grad(loss, net[0].bias), expected)


def test_a_call_inside_a_call_leaves_the_outer_weights_alone():
    net = fresh(small)
    x = data()[0]
    model = dp.functional(net)
    model(x)

    def outer(private):
        scaled(model, 3)(x)
        return private(x)

    assert_close(model.run(outer)[0], net(x))


def test_threads_that_are_in_a_call_at_once_have_their_own_weights():
    model = dp.functional(fresh(small))
    model(data()[0])
    barrier = threading.Barrier(2, timeout=30)
    weights = {}

    def read(net):
        barrier.wait()
        weight = net[0].weight.clone()
        barrier.wait()
        return weight

    def work(factor):
        weights[factor], _ = scaled(model, factor).run(read)

    threads = [threading.Thread(target=work, args=(factor,)) for factor in (2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close(weights, {factor: factor * model.params["0.weight"] for factor in (2, 3)})


CHANGES = {
    "deleted weight": lambda net: delattr(net[0], "weight"),
    "new child": lambda net: net.append(nn.Tanh()) and None,
    "new class": lambda net: setattr(net[1], "__class__", nn.Sigmoid),
    "parametrization": lambda net: nn.utils.parametrizations.weight_norm(net[0]) and None,
    "own forward": lambda net: setattr(net[1], "forward", torch.sin),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_to_the_copy_does_not_reach_the_next_call(change):
    net = fresh(small)
    x = data()[0]
    expected = net(x)
    model = dp.functional(net)
    model.run(change)
    assert_close(model(x), expected)
    assert_close(net(x), expected)


def test_global_hooks_see_the_users_modules_only():
    seen = []
    model = dp.functional(fresh(small))
    with nn.modules.module.register_module_forward_pre_hook(lambda m, _: seen.append(type(m))):
        model(data()[0])
    assert seen == [nn.Sequential, nn.Linear, nn.Tanh, nn.Linear]


def test_the_cache_keeps_neither_the_module_nor_the_tensors_of_a_call():
    net = fresh(small)
    model = scaled(dp.functional(net), 2)
    model.run(lambda private, x: setattr(private, "stored", private(x)), data()[0])
    weight = weakref.ref(model.params["0.weight"])
    del model
    gc.collect()
    assert weight() is None

    references = [weakref.ref(net), weakref.ref(net[0].weight)]
    del net
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_loss_may_freeze_a_layer_for_one_term():
    def two_terms(net, x):
        net[2].requires_grad_(False)
        first = net(x).sin().sum()
        net[2].requires_grad_(True)
        return first + squares(net, x)

    assert_right(two_terms, small, verbs=("grads", "round"), warns="in a loop")


def test_a_loss_that_leaves_a_layer_frozen_is_refused():
    def freezing(net, x):
        net[2].requires_grad_(False)
        return squares(net, x)

    net = fresh(small)
    with pytest.raises(RuntimeError, match=r"leaves the parameter '2\.weight' frozen"):
        dp.client_grads(freezing, net, dp.stack(data()))
    assert net[2].weight.requires_grad


def test_a_loss_may_move_its_net_to_where_it_is():
    assert_right(lambda net, x: squares(net.to(x.device), x), small, verbs=("grads", "round"))


def test_accumulate_skips_what_gradient_found_unused():
    net = fresh(small)
    grads = dp.gradient(lambda net, x: squares(net[0], x), net, data()[0]).grads
    grads["2.bias"].add_(1)
    dp.accumulate(net, grads)
    assert [p.grad is None for p in net.parameters()] == [False, False, True, False]


def test_a_snapshot_raises_once_a_frozen_weight_has_moved():
    net = fresh(small)
    net[0].requires_grad_(False)
    x = data()[0]
    view = dp.functional(net)
    snapshot = dp.detach(net)
    old = copy.deepcopy(net)
    net[0].weight.mul_(2)
    assert_close(view(x), net(x))
    for use in (
        snapshot.state_dict,
        lambda: snapshot(x),
        lambda: dp.gradient(squares, snapshot, x),
    ):
        with pytest.raises(RuntimeError, match=r"frozen parameter '0\.weight'"):
            use()
    assert_close(snapshot.replace(params={"0.weight": old[0].weight})(x), old(x))


def test_the_saved_state_of_a_member_holds_no_other_member():
    nets = [small() for _ in range(3)]
    file = io.BytesIO()
    torch.save(dp.unstack(dp.stack(nets))[1].state_dict(), file)
    file.seek(0)
    loaded = torch.load(file)
    assert_close(loaded, nets[1].state_dict())
    stored = sum(tensor.untyped_storage().nbytes() for tensor in loaded.values())
    assert stored == oracles.flat(nets[1].parameters()).nbytes
