"""The loop over clients reuses one copy of the module, and must not let that show."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from tests.clients.cases import batch, batches, loss, mlp
from tests.oracles import plain_client_grads, plain_gradient, plain_training


def test_all_clients_and_steps_run_on_one_copy(monkeypatch):
    net, seen = mlp(nn.BatchNorm1d(12)).eval(), []
    functional_call = torch.func.functional_call

    def noting(module, *args, **kwargs):
        seen.append(module)
        return functional_call(module, *args, **kwargs)

    def train():
        dp.federated_round(loss, net, dp.updaters.SGD(0.1), batch(4, 5), steps=2, vmap=False)

    train()  # The first call also inspects the loss.
    monkeypatch.setattr(torch.func, "functional_call", noting)
    train()
    assert len(seen) == 8
    assert len(set(map(id, seen))) == 1
    assert seen[0] is not net


@pytest.mark.cpu
def test_it_keeps_torchs_fused_kernels():
    def attending(net, x):
        hidden = net["lstm"](x)[0][None]
        return nn.functional.scaled_dot_product_attention(hidden, hidden, hidden).sum()

    def ops(run):
        with torch.profiler.profile() as profile:
            run()
        return {e.name for e in profile.events() if "attention" in e.name or "rnn" in e.name}

    net, x = nn.ModuleDict({"lstm": nn.LSTM(3, 8)}), torch.randn(2, 5, 4, 3)
    plain = ops(lambda: plain_gradient(attending, net, x[0]))
    assert any("backward" in name for name in plain)
    assert ops(lambda: dp.client_grads(attending, net, x, vmap=False)) == plain


def count_calls(net):
    net.calls = getattr(net, "calls", 0) + 1
    return net.calls


def fill_a_list(net):
    net.history.append(None)
    return len(net.history)


def write_an_attribute(net):
    return net.plain.add_(1)


def write_a_buffer(net):
    return net.counter.add_(1)


def replace_a_buffer(net):
    net.counter = net.counter + 1
    return net.counter


def change_the_mode(net):
    was, _ = net[0].training, net.eval()
    return 1 + was


def add_a_hook(net):
    net[0].register_forward_hook(lambda module, inputs, output: 2 * output)
    return 1


def hook_a_weight(net):
    net[0].weight.register_hook(lambda grad: 2 * grad)
    return 1


@pytest.mark.parametrize(
    "change",
    [
        *(count_calls, fill_a_list, write_an_attribute, write_a_buffer, replace_a_buffer),
        *(change_the_mode, add_a_hook, hook_a_weight),
    ],
)
def test_what_a_loss_does_to_its_module_does_not_reach_the_next_client(change):
    def changing(net, batch):
        return change(net) * loss(net, batch)

    net, own = mlp(), batches(4, 4, 4)
    net.history, net.plain = [], torch.zeros((), dtype=torch.float64)
    net.register_buffer("counter", torch.zeros((), dtype=torch.float64))
    found = dp.client_grads(changing, net, dp.stack(own), vmap=False)
    assert_close((found.losses, found.grads), plain_client_grads(changing, net, own))
    assert (net.history, net.plain, net.counter, net.training) == ([], 0, 0, True)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("Adam", {}),
    ],
)
def test_a_round_matches_torch_optim_and_leaves_its_inputs_alone(name, options):
    net, own = mlp(nn.BatchNorm1d(12)), [batches(4, 4, 4) for _ in range(3)]
    net[0].bias.requires_grad_(False)
    updater = getattr(dp.updaters, name)(0.1, **options)
    state = updater.init(dp.functional(net).params)
    before = copy.deepcopy((net.state_dict(), state))

    def weighing(net, batch):
        return loss(net, batch), net[0].weight.detach()

    data = dp.per_step(dp.stack([dp.stack(steps) for steps in own]))
    more = {"state": state, "keep_clients": True, "has_aux": True, "vmap": False}
    found = dp.federated_round(weighing, net, updater, data, **more)

    def after(steps):
        make = getattr(torch.optim, name)
        return plain_training(loss, net, lambda p: make(p, 0.1, **options), steps)[0]

    for index, steps in enumerate(own):
        expected = after(steps)
        assert_close(
            {key: tensor[index] for key, tensor in found.clients.buffers.items()},
            dict(expected.named_buffers()),
        )
        assert_close(found.clients.params["0.weight"][index], expected[0].weight)
        weights = [one[0].weight for one in (net, after(steps[:1]), after(steps[:2]))]
        assert_close(found.aux[index], torch.stack(weights).mean(0))
    assert_close((net.state_dict(), state), before, rtol=0, atol=0)
    assert all(param.grad is None for param in net.parameters())
