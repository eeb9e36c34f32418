import copy
import gc
import io
import threading
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import diffparams as dp


class Factored(nn.Module):
    def __init__(self):
        super().__init__()
        self.A = nn.Parameter(torch.randn(21, 11))
        self.B = nn.Parameter(torch.randn(11, 31))

    def forward(self, x):
        self.intermediate = torch.mm(torch.mm(x, self.A), self.B)
        return self.intermediate.tanh()


def mlp(inplace=False):
    return nn.Sequential(nn.Linear(3, 4), nn.ReLU(inplace), nn.Linear(4, 2))


def by_hand(net, x):
    """The first layer's output and its gradient, for the loss `net(x).square().sum()`."""
    h = F.linear(x, net[0].weight, net[0].bias).detach().requires_grad_()
    loss = F.linear(h.relu(), net[2].weight, net[2].bias).square().sum()
    return h.detach(), torch.autograd.grad(loss, h)[0]


def test_an_optimiser_reads_the_gradient_of_an_attribute_that_forward_assigns():
    seen = []

    def precondition(value, grad):
        seen.append((value, grad))

    class Fancy(torch.optim.SGD):
        def __init__(self, net, lr):
            super().__init__(net.parameters(), lr=lr)
            self.taps = dp.Taps(net, ["intermediate"])

        def step(self):
            for call in self.taps["intermediate"]:
                precondition(call.value, call.grad)
            self.taps.clear()
            super().step()

    net = Factored()
    optimizer = Fancy(net, lr=0.1)
    for step in range(1, 4):
        x = 0.1 * torch.randn(100, 21)
        value = (x @ net.A @ net.B).detach()
        optimizer.zero_grad()
        net(x).sum().backward()
        optimizer.step()
        assert len(seen) == step
        assert_close(seen[-1], (value, 1 - value.tanh() ** 2))


@given(
    st.sampled_from([(3,), (5, 3), (2, 5, 3)]),
    st.booleans(),
    st.sampled_from(["0", "0.weight", "0.bias"]),
)
def test_a_record_is_from_before_an_activation_in_place(shape, inplace, name):
    net, x = mlp(inplace), torch.randn(shape)
    plain = copy.deepcopy(net)
    with dp.Taps(net, [name, "1"]) as taps:
        net(x).square().sum().backward()
    plain(x).square().sum().backward()

    (call,), (activation,) = taps[name], taps["1"]
    assert_close((call.value, call.grad), by_hand(net, x))
    assert_close(call.inputs, (x,))
    assert_close(activation.inputs[0], call.value)
    assert torch.equal(net[0].weight.grad, plain[0].weight.grad)


class Stored(nn.Module):
    def __init__(self, view):
        super().__init__()
        self.fc, self.view = nn.Linear(3, 4), view

    def forward(self, x):
        h = self.view(self.fc(x))
        self.kept = h
        dp.tap(h, "marked")
        return h.sigmoid_()


VIEWS = [lambda h: h, lambda h: h.view(-1), lambda h: h.T, lambda h: h[1:, ::2]]


@pytest.mark.parametrize("view", VIEWS)
def test_an_attribute_or_a_mark_may_be_a_view_that_is_later_written(view):
    net, x = Stored(view), torch.randn(5, 3)
    with dp.Taps(net, ["kept", "marked"]) as taps:
        net(x).sum().backward()
    value = view(net.fc(x)).detach()
    for (call,) in taps.values():
        assert_close((call.value, call.grad), (value, value.sigmoid() * (1 - value.sigmoid())))


class Twice(nn.Module):
    def __init__(self, run=lambda fn, x: fn(x)):
        super().__init__()
        self.fc, self.run = nn.Linear(3, 3), run

    def block(self, x):
        return dp.tap(self.fc(x), "h").tanh()

    def forward(self, x):
        return self.run(self.block, self.run(self.block, x))


RUNS = {
    "plain": lambda fn, x: fn(x),
    "checkpoint": lambda fn, x: checkpoint(fn, x, use_reentrant=False),
    "reentrant": lambda fn, x: checkpoint(fn, x, use_reentrant=True),
}


@pytest.mark.parametrize("run", RUNS)
def test_each_call_of_each_accumulated_batch_has_one_record_in_order(run):
    net, expected = Twice(RUNS[run]), []
    taps = dp.Taps(net, ["fc", "fc.weight", "h"])
    for x in torch.randn(2, 5, 3).unbind():
        net(x.requires_grad_()).sum().backward()
        first = F.linear(x, net.fc.weight.clone(), net.fc.bias)
        second = F.linear(first.tanh(), net.fc.weight.clone(), net.fc.bias)
        grads = torch.autograd.grad(second.tanh().sum(), [first, second])
        expected += zip((first, second), grads, strict=True)
    for calls in taps.values():
        assert_close([(call.value, call.grad) for call in calls], expected)
    assert_close(sum(c.grad.T @ c.inputs[0] for c in taps["fc.weight"]), net.fc.weight.grad)


def test_a_tuple_output_gets_a_tuple_of_gradients():
    net, x = nn.LSTM(2, 3), torch.randn(4, 1, 2)
    with dp.Taps(net, [""]) as taps:
        out, (h, c) = net(x, hx=None)
        (2 * out.sum() + 3 * c.sum()).backward()
    (call,) = taps[""]
    assert_close(call.value, (out, (h, c)))
    assert call.kwargs == {"hx": None}
    assert_close(call.grad[0], torch.full_like(out, 2))
    assert_close(call.grad[1][1], torch.full_like(c, 3))


def test_a_packed_sequence_keeps_its_indices():
    net, sequences = nn.GRU(2, 3), [torch.randn(3, 2), torch.randn(2, 2)]
    with torch.device("cpu"):  # For the lengths.
        packed = nn.utils.rnn.pack_sequence(sequences)
    with dp.Taps(net, [""]) as taps:
        net(packed)[0].data.sum().backward()
    assert_close(taps[""][0].grad[0].data, torch.ones(5, 3))


def test_raw_products_of_a_parameter_are_its_calls():
    net, x = Factored(), 0.1 * torch.randn(7, 21)
    with dp.Taps(net, ["A", "B"]) as taps:
        net(x).sum().backward()
    for name, (call,) in taps.items():
        assert_close(call.inputs[0].T @ call.grad, net.get_parameter(name).grad)


@pytest.mark.parametrize("cross", [False, True])
def test_the_projections_inside_attention_are_seen(cross):
    net, q = nn.MultiheadAttention(4, 2), torch.randn(3, 2, 4)
    memory = torch.randn(5, 2, 4) if cross else q
    with dp.Taps(net, ["in_proj_weight", "out_proj.weight"]) as taps:
        net(q, memory, memory)[0].square().sum().backward()
    for name, calls in taps.items():
        parts = [c.grad.flatten(0, -2).T @ c.inputs[0].flatten(0, -2) for c in calls]
        assert_close(torch.cat(parts), net.get_parameter(name).grad)


def test_a_frozen_first_layer_still_gets_its_output_gradient():
    net, x = mlp(inplace=True), torch.randn(5, 3)
    net[0].requires_grad_(False)
    with dp.Taps(net, ["0"]) as taps:
        net(x).square().sum().backward()
    assert_close(taps["0"][0].grad, by_hand(net, x)[1])
    assert net[0].weight.grad is None


def test_one_backward_pass_gives_the_gradient_by_every_state_of_a_rollout():
    def step(y, _):
        return dp.tap(y, "state") ** 2, None

    with dp.Taps(None, ["state"]) as taps:
        dp.unroll(step, torch.tensor(1.0), length=100)[0].backward()
    assert [call.grad.item() for call in taps["state"]] == [2.0**t for t in range(100, 0, -1)]


def test_a_mark_is_the_identity_unless_watched_and_belongs_to_its_own_module():
    x, net = torch.ones(2, 3), Twice()
    assert dp.tap(x, "h") is x
    with dp.Taps(net, ["h"]) as taps:
        copy.deepcopy(net)(x).sum().backward()
        assert taps["h"] == []
        dp.tap(net(x), "h").sum().backward()
    assert len(taps["h"]) == 3
    assert dp.tap(x, "h") is x


def test_evaluation_records_nothing_unless_a_gradient_is_taken():
    net, x = mlp(), torch.randn(5, 3)
    taps = dp.Taps(net, ["0", "2.weight"])
    with torch.no_grad():
        net(x)
    with torch.inference_mode():
        net(x)
    out = net.eval()(x)
    assert dict(taps) == {"0": [], "2.weight": []}
    out.square().sum().backward()
    assert_close(taps["0"][0].grad, by_hand(net, x)[1])


def test_the_gradient_arrives_with_backward_and_adds_up_like_any_other():
    net, x = mlp(), torch.randn(5, 3)
    taps = dp.Taps(net, ["0"])
    loss = net(x).square().sum()
    (call,) = taps["0"]
    assert call.grad is None
    loss.backward(retain_graph=True)
    loss.backward()
    assert_close(call.grad, 2 * by_hand(net, x)[1])


def test_records_are_copies_that_hold_no_graph():
    class Saved(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, token):
            ctx.token = token
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad, None

    net, token, x = mlp(), nn.Identity(), torch.randn(5, 3, requires_grad=True)
    alive, before = weakref.ref(token), x.detach().clone()
    taps = dp.Taps(net, ["0", "0.weight"])
    torch.autograd.grad(net(Saved.apply(x, token)).square().sum(), x, create_graph=True)
    del token
    assert alive() is None
    x.detach().zero_()
    for (call,) in taps.values():
        assert not any(t.requires_grad for t in (*call.inputs, call.value, call.grad))
        assert_close(call.inputs[0], before)


def test_clear_frees_the_records_even_while_their_graph_lives():
    net = mlp()
    taps = dp.Taps(net, ["0"])
    loss = net(torch.ones(3)).sum()
    value = weakref.ref(taps["0"][0].value)
    taps.clear()
    assert value() is None
    loss.backward()
    assert taps["0"] == []


def state(net):
    return [set(vars(module)) for module in net.modules()]


def test_closing_or_dropping_leaves_no_trace_and_other_taps_working():
    net, x = mlp(), torch.ones(3)
    before = state(net)
    first, second = dp.Taps(net, ["0", "2.weight"]), dp.Taps(net, ["0"])
    first.close()
    first.close()
    net(x)
    assert (len(first["0"]), len(second["0"])) == (0, 1)
    del second
    assert state(net) == before


@pytest.mark.cpu
def test_an_interrupt_leaves_no_mode_on():
    def interrupt(*_):
        raise KeyboardInterrupt

    net = mlp()
    taps = dp.Taps(net, ["0.weight"])
    with net[0].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        net(torch.ones(3))
    assert not torch.overrides.has_torch_function((torch.ones(1),))
    net(torch.ones(3))
    assert len(taps["0.weight"]) == 1


@pytest.mark.parametrize("make", [mlp, lambda: nn.Sequential(nn.GRU(3, 2))])
def test_a_watched_module_is_copied_and_saved_as_if_it_were_not(make):
    net, file = make(), io.BytesIO()
    taps = dp.Taps(net, ["0"])
    torch.save(net, file)
    assert b"diffparams" not in file.getvalue()
    copy.deepcopy(net)(torch.ones(1, 3))
    assert taps["0"] == []


def test_a_module_that_holds_its_taps_can_be_copied_differentiated_and_freed():
    net = mlp()
    net.taps = dp.Taps(net, ["0"])
    assert copy.deepcopy(net).taps["0"] == []
    dp.gradient(lambda net, x: net(x).sum(), net, torch.ones(3))
    assert net.taps["0"] == []
    alive = weakref.ref(net[0])
    del net
    gc.collect()
    assert alive() is None


def test_our_verbs_and_the_transforms_neither_break_nor_leave_records():
    def loss(net, x):
        return dp.tap(net(x), "h").sum()

    net, xs = Twice(), torch.randn(2, 5, 3)
    expected = dp.client_grads(loss, net, xs).grads
    with dp.Taps(net, ["fc", "fc.weight", "h"]) as taps:
        assert_close(dp.client_grads(loss, net, xs).grads, expected)
        assert_close(dp.client_grads(loss, net, xs, compile=True).grads, expected)
        assert_close(dp.gradient(loss, net, xs[0]).grads["fc.bias"], expected["fc.bias"][0])
        torch.func.vmap(torch.func.grad(lambda x: loss(net, x)))(xs)
    assert not any(taps.values())


def test_threads_record_side_by_side():
    net, x = mlp(), torch.ones(3)
    taps = dp.Taps(net, ["0.weight"])
    threads = [threading.Thread(target=lambda: net(x).sum().backward()) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [call.grad.shape for call in taps["0.weight"]] == [(4,)] * 4


def test_records_that_are_never_cleared_warn_once():
    net = nn.Linear(1, 1)
    taps = dp.Taps(net, [""])
    for _ in range(300):
        net(torch.ones(1)).backward()
        taps.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(300):
            net(torch.ones(1)).backward()
    assert ["clear()" in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize(
    ("make", "name", "match"),
    [(mlp, "0.wieght", "'0.weight'"), (Factored, "intermedate", "'intermediate'")],
)
def test_a_misspelt_name_raises_at_once_with_its_near_matches(make, name, match):
    net = make()
    before = state(net)
    with pytest.raises(ValueError, match=f"Did you mean {match}"):
        dp.Taps(net, [name])
    assert state(net) == before


def test_a_name_that_might_have_been_a_mark_raises_when_it_is_read():
    with dp.Taps(mlp(), ["stat"]) as taps:
        dp.tap(torch.ones(1), "state")
    with pytest.raises(ValueError, match="Did you mean 'state'"):
        taps["stat"]
    with pytest.raises(KeyError, match="not watched"):
        taps["0"]


@pytest.mark.parametrize(
    ("module", "names", "error", "words"),
    [
        (mlp(), "0", TypeError, "list of names"),
        (mlp(), [0], TypeError, "list of names"),
        (dp.functional(mlp()), ["0"], TypeError, "taps="),
        (nn.DataParallel(mlp()), ["module.0"], TypeError, "DataParallel"),
        (nn.Sequential(nn.ModuleList([mlp()])), ["0"], ValueError, "never called"),
    ],
)
def test_what_cannot_be_watched_is_refused(module, names, error, words):
    with pytest.raises(error, match=words):
        dp.Taps(module, names)


def test_an_attribute_that_is_assigned_out_of_sight_raises():
    net = Factored()
    taps = dp.Taps(net, ["intermediate"])
    assert taps["intermediate"] == []
    net.forward(torch.ones(1, 21))
    with pytest.raises(ValueError, match="outside a call"):
        taps["intermediate"]


def test_an_attribute_of_a_submodule_needs_its_path():
    with pytest.raises(ValueError, match="Did you mean 'encoder_of_the_input.intermediate'"):
        dp.Taps(nn.ModuleDict({"encoder_of_the_input": Factored()}), ["intermediate"])
