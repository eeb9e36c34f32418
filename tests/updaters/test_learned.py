import gc
import io
import math

import pytest
import torch
from torch import nn

import diffparams as dp
from diffparams.updaters import LSTM, MLP, SGD, Coordinatewise, MetaSGD
from tests import oracles
from tests.updaters.cases import assert_same, loss, module, run, score, slope, weights


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.first = nn.GRUCell(2, 3), nn.Parameter(torch.randn(3))

    def init(self, weights):
        return self.first.expand(len(weights), 3)

    def forward(self, inputs, memory):
        memory = self.cell(inputs, memory)
        return 0.1 * memory.mean(1), memory


def both(grads, weights):
    return torch.stack([grads, weights], 1)


SHARED = {
    "LSTM": lambda: LSTM(3, scale=1.0),
    "MLP": lambda: MLP(6, scale=1.0),
    "feedforward": lambda: Coordinatewise(
        nn.Sequential(nn.Linear(1, 3), nn.LayerNorm(3), nn.Linear(3, 1))
    ),
    "recurrent": lambda: Coordinatewise(Recurrent(), features=both),
}
LEARNED = SHARED | {"MetaSGD": lambda: MetaSGD(weights("Muon"), 0.1)}
shared = pytest.mark.parametrize("make", SHARED.values(), ids=SHARED)
learned = pytest.mark.parametrize("make", LEARNED.values(), ids=LEARNED)


def test_lstm_is_a_stack_of_lstm_cells_on_log_and_sign_inputs():
    updater, params = LSTM(4), {"w": torch.zeros(505)}
    grads = torch.cat([torch.tensor([0.0, 1e-6, -1e-5, 0.3, -40.0]), torch.randn(500)])
    inputs = torch.tensor(
        [
            (math.log(abs(g)) / 10, math.copysign(1, g))
            if abs(g) >= math.exp(-10)
            else (-1, math.exp(10) * g)
            for g in grads.tolist()
        ]
    )
    state, memory, expected = updater.init(params), [None, None], 0
    for _ in range(3):
        params, state = updater.update({"w": grads}, state, params)
        memory[0] = updater.net.cells[0](inputs, memory[0])
        memory[1] = updater.net.cells[1](memory[0][0], memory[1])
        expected = expected + 0.1 * updater.net.output(memory[1][0])[:, 0]
    assert_same(params["w"], expected)


def test_mlp_follows_its_documented_formula():
    updater, expected = MLP(4, decays=(0.5, 0.9)), weights()
    for name, param in expected.items():
        fast = slow = 0
        for time in range(3):
            grad = slope(param, time)
            fast, slow = 0.5 * fast + 0.5 * grad, 0.9 * slow + 0.1 * grad
            inputs = [x / x.square().mean().sqrt() for x in (grad, param, fast, slow)]
            for horizon in (3, 10, 30, 100, 300, 1000, 3000):
                inputs.append(torch.full_like(param, math.tanh(time / horizon - 1)))
            d, m = updater.net(torch.stack(inputs, -1)).unbind(-1)
            param = param + 0.01 * d * (m / 10).exp()
        expected[name] = param
    assert_same(run(updater, weights(), range(3))[0], expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_a_linear_network_and_a_new_meta_sgd_are_sgd(dtype):
    linear, params = Coordinatewise(nn.Linear(1, 1, bias=False)), weights(dtype=dtype)
    nn.init.constant_(linear.net.weight, -0.1)
    expected, _ = run(SGD(0.1), params, range(3))
    assert_same(run(linear, params, range(3))[0], expected)
    assert_same(run(MetaSGD(params, 0.1), params, range(3))[0], expected)


@learned
def test_meta_gradients_match_finite_differences(make):
    updater = make()
    params = {key: value.requires_grad_() for key, value in weights("Muon").items()}

    def outcome():
        return score(run(updater, params, range(3))[0])

    oracles.assert_gradient(outcome(), outcome, updater.parameters())
    oracles.assert_gradient(outcome(), outcome, params.values())


@pytest.mark.slow
@learned
@pytest.mark.parametrize("compile", [False, True])
def test_maml_gives_the_meta_gradient_of_a_loop_over_tasks(make, compile):
    updater, net, times = make(), module(weights("Muon")), torch.tensor([1.0, 2.0])
    wrt = [*updater.parameters(), *net.parameters()]
    finals = [run(updater, dict(net.named_parameters()), [time] * 2)[0] for time in times]
    expected = torch.autograd.grad(sum(map(score, finals)), wrt)
    tasks = dp.maml(loss, net, updater, times, times, steps=2, compile=compile)
    assert_same(torch.autograd.grad(score(tasks.adapted.model.params), wrt), expected)


@shared
def test_meta_gradients_are_finite_where_a_gradient_is_zero(make):
    updater, start = make().float(), torch.zeros(3, dtype=torch.float32, requires_grad=True)
    params, _ = updater.update({"w": 2 * start}, updater.init({"w": start}), {"w": start})
    grads = torch.autograd.grad(params["w"].sum(), [start, *updater.parameters()])
    assert oracles.flat(grads).isfinite().all()


@shared
def test_all_parameters_share_one_call_whatever_their_order_and_dtype(make):
    updater, params, calls = make(), weights() | {"empty": torch.ones(0, 2)}, []
    params["cube"] = params["cube"].float()
    updater.net.register_forward_hook(lambda _, inputs, out: calls.append(len(inputs[0])))
    params, state = run(updater, params, [0])
    assert calls == [len(oracles.flat(params))]
    assert params["cube"].dtype == torch.float32
    backwards, _ = run(updater, dict(reversed(params.items())), [1], state)
    assert list(backwards) == list(reversed(params))
    assert_same(backwards, run(updater, params, [1], state)[0])


@shared
def test_a_saved_updater_transfers_to_a_model_of_other_shapes(make):
    trained, fresh = make(), make()
    run(trained, weights(), range(2))
    torch.save(trained.state_dict(), file := io.BytesIO())
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    other = {"kernel": torch.randn(2, 1, 3, 3)}
    assert_same(run(fresh, other, range(2)), run(trained, other, range(2)))


def test_the_keys_that_users_store_stay():
    cell = [f"net.cells.0.{kind}_{of}" for kind in ("weight", "bias") for of in ("ih", "hh")]
    assert list(LSTM(num_layers=1).state_dict()) == [*cell, "net.output.weight", "net.output.bias"]
    layers = [f"net.{at}.{kind}" for at in (0, 2, 4) for kind in ("weight", "bias")]
    assert list(MLP().state_dict()) == layers
    assert list(MetaSGD(nn.Sequential(nn.Linear(1, 1))).state_dict()) == [
        "lr.0.weight",
        "lr.0.bias",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("make", [lambda: LSTM(8), lambda: MLP(8, scale=0.1)], ids=["LSTM", "MLP"])
def test_meta_training_learns_to_descend_and_keeps_no_tensors(make):
    updater, net = make(), module({"w": torch.zeros(16)})
    optimizer = torch.optim.Adam(updater.parameters(), 0.03)

    def distance(net, target):
        return (net.w - target).square().mean()

    def train(iterations):
        for _ in range(iterations):
            optimizer.zero_grad()
            losses = dp.adapt(distance, dp.detach(net), updater, torch.randn(16), steps=5).losses
            losses.sum().backward()
            optimizer.step()
        gc.collect()
        return losses.detach(), sum(type(value) is torch.Tensor for value in gc.get_objects())

    before, tensors = train(2)
    assert before[-1] > 0.8 * before[0]
    del before
    after, later = train(60)
    assert after[-1] < 0.3 * after[0]
    assert later <= tensors


@pytest.mark.inductor
def test_two_biases_with_one_gradient_are_summed_over_compiled_steps_apart():
    """As an LSTM's are. Inductor returns one tensor for both, so no total may start from it."""
    biases = [torch.zeros(3, requires_grad=True) for _ in range(2)]

    def step(carry, _, first, second):
        return carry, 3 * (first + second)

    dp.unroll(step, (), args=biases, length=4, compile=True)[1].sum().backward()
    assert [bias.grad.tolist() for bias in biases] == [[12, 12, 12]] * 2
