import copy
import functools
import pickle
import threading

import optree
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from tests.oracles import plain_gradient
from tests.zoo import CASES


def squared(net, x):
    return net(x).square().sum()


def shifted(net):
    """The net's parameters plus one, and a deep copy that holds them."""
    params = {name: p.detach() + 1 for name, p in net.named_parameters() if p.requires_grad}
    twin = copy.deepcopy(net)
    with torch.no_grad():
        for name, value in params.items():
            twin.get_parameter(name).copy_(value)
    return params, twin


def test_model_is_a_live_view_of_the_tensors():
    net, x = nn.Linear(3, 2), torch.randn(4, 3)
    model = dp.functional(net)
    squared(model, x).backward()
    assert_close(net.weight.grad, plain_gradient(squared, net, x)[1]["weight"])
    torch.optim.SGD(net.parameters(), 0.5).step()
    assert_close(model(x), net(x))


def test_editing_the_dicts_leaves_the_model_alone():
    model = dp.functional(nn.BatchNorm1d(2))
    model.params.clear()
    model.buffers.clear()
    assert list(model.params) == ["weight", "bias"]
    assert len(model.buffers) == 3


@pytest.mark.parametrize("name", ["tied_weights", "module_called_twice", "frozen_params"])
def test_replaced_params_act_like_loaded_ones(name):
    case = CASES[name]()
    params, twin = shifted(case.model)
    model = dp.functional(case.model).replace(params=params)
    assert list(model.params) == list(params)
    assert_close(case.loss(model, case.batch(4, 0)), case.loss(twin, case.batch(4, 0)))
    assert list(model.state_dict()) == list(twin.state_dict())
    assert_close(model.state_dict(), twin.state_dict())


def test_state_dict_leaves_out_buffers_that_do_not_persist():
    net = nn.Linear(1, 1)
    net.register_buffer("mask", torch.ones(1), persistent=False)
    assert list(dp.functional(net).state_dict()) == ["weight", "bias"]


def test_run_gives_a_real_instance_and_the_new_buffers():
    net, x = nn.BatchNorm1d(3), torch.randn(5, 3)
    twin = copy.deepcopy(net)
    model = dp.functional(net)
    (kind, out), after = model.run(lambda net, *, x: (type(net), net(x)), x=x)
    assert kind is nn.BatchNorm1d
    assert_close(out, twin(x))
    assert_close(after.buffers, dict(twin.named_buffers()))
    assert net.num_batches_tracked == model.buffers["num_batches_tracked"] == 0


def test_a_buffer_that_forward_assigns_is_returned():
    class Counter(nn.Linear):
        def forward(self, x):
            self.seen = self.seen + len(x)
            return x

    net = Counter(1, 1)
    net.register_buffer("seen", torch.zeros(()))
    assert dp.functional(net).run(lambda n: n(torch.ones(3)))[1].buffers["seen"] == 3
    assert net.seen == 0


def test_training_mode_is_replaced_on_the_model_alone():
    net, x = nn.Sequential(nn.Linear(2, 50), nn.Dropout()), torch.ones(2)
    assert_close(dp.functional(net).replace(training=False)(x), net[0](x))
    assert net.training
    assert (dp.functional(net)(x) == 0).any()


def test_functional_sees_every_change_since_the_last_call():
    net, x = nn.Sequential(nn.Linear(2, 2), nn.LeakyReLU(0.1)), -torch.ones(2)
    changes = [
        lambda: setattr(net[1], "negative_slope", 0.7),
        lambda: setattr(net[0], "bias", nn.Parameter(torch.ones(2))),
        lambda: net.append(nn.Tanh()),
        lambda: setattr(net[2], "__class__", nn.Sigmoid),
        lambda: net[0].weight.requires_grad_(False),
        lambda: net[0].register_forward_hook(lambda module, inputs, out: out * 3),
    ]
    for change in changes:
        dp.functional(net)
        change()
        model = dp.functional(net)
        assert_close(model(x), net(x))
        assert list(model.params) == [n for n, p in net.named_parameters() if p.requires_grad]


def test_module_is_untouched_after_an_exception_and_by_the_losses_edits():
    net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    net.log = []
    before, tensors = copy.deepcopy(net.state_dict()), list(net.parameters())

    def meddling(net, x):
        net(x)
        net.log.append(1)
        net.eval()
        net[0].register_forward_hook(lambda *_: 1 / 0)
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        dp.gradient(meddling, net, torch.randn(4, 2))
    assert_close(net.state_dict(), before)
    assert all(a is b and a.grad is None for a, b in zip(tensors, net.parameters(), strict=True))
    assert net.training
    assert net.log == []
    net(torch.randn(4, 2))


@pytest.mark.parametrize(
    "write",
    [
        lambda net: net.weight.data.clamp_(-0.1, 0.1),
        lambda net: net.weight.detach()[0].zero_(),
        lambda net: nn.init.zeros_(net.weight),
        lambda net: setattr(net.weight, "data", torch.zeros(2, 2)),
    ],
)
def test_writing_to_a_parameter_is_refused(write):
    net = nn.Linear(2, 2)
    before = net.weight.detach().clone()
    with pytest.raises(RuntimeError, match="parameter 'weight' in place"):
        dp.functional(net).run(write)
    assert_close(net.weight, before)


def test_threads_do_not_see_each_others_tensors():
    net, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)), torch.randn(2, 3)
    model, wrong = dp.functional(net), []

    def work(scale):
        own = model.replace(params={n: p.detach() * scale for n, p in model.params.items()})
        twin = copy.deepcopy(net)
        twin.load_state_dict(own.state_dict())
        expected = plain_gradient(squared, twin, x)[1]["0.weight"]
        for _ in range(40):
            wrong.append(
                not torch.allclose(dp.gradient(squared, own, x).grads["0.weight"], expected)
            )

    threads = [threading.Thread(target=work, args=(scale,)) for scale in (1, 2, 3, 4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert wrong == [False] * 160


class Helper:
    def __init__(self, owner):
        self.owner = owner

    def __call__(self, x):
        return x * self.owner.scale


class Indirect(nn.Module):
    """Reaches its own parameter by a detour that a shallow copy would leave at the original."""

    def __init__(self, detour):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(2.0))
        self.inner = nn.Linear(1, 1)
        scale = self.scale
        self.scaled = {
            "lambda": lambda: lambda x: x * self.scale,
            "captured parameter": lambda: lambda x: x * scale,
            "default": lambda: lambda x, s=scale: x * s,
            "method": lambda: self.times_scale,
            "partial": lambda: functools.partial(torch.mul, scale),
            "object": lambda: Helper(self),
        }.get(detour, lambda: None)()
        self.table = {"all": [(scale,)]} if detour == "list" else None
        if detour == "hook":
            self.inner.register_forward_hook(lambda module, inputs, out: out * self.scale)

    def times_scale(self, x):
        return x * self.scale

    def forward(self, x):
        x = self.inner(x)
        x = x * self.table["all"][0][0] if self.table else x
        return self.scaled(x) if self.scaled else x


@pytest.mark.parametrize(
    "detour",
    ["lambda", "captured parameter", "default", "method", "partial", "object", "list", "hook"],
)
def test_detours_to_the_parameters_reach_the_models_tensors(detour):
    net, x = Indirect(detour), torch.ones(1)
    model = dp.functional(net).replace(params={"scale": torch.tensor(5.0)})
    plain = F.linear(x, net.inner.weight, net.inner.bias).sum()
    result = dp.gradient(lambda net, x: net(x).sum(), model, x)
    assert_close(result.loss, 5 * plain)
    assert_close(result.grads["scale"], plain)
    assert_close(net(x).sum(), 2 * plain)


def test_a_hook_that_names_the_module_as_a_global_reaches_the_models_tensors():
    scope = {"net": nn.Linear(1, 1)}
    exec("net.register_forward_hook(lambda module, inputs, out: 0 * out + net.bias)", scope)
    model = dp.functional(scope["net"]).replace(params={"bias": torch.tensor([9.0])})
    assert model(torch.ones(1)) == 9


def test_a_recorder_that_holds_the_module_still_records():
    class Recorder:
        def __init__(self, net):
            self.net, self.last = net, None
            net.register_forward_hook(self.keep)

        def keep(self, module, inputs, out):
            self.last = out

    recorder = Recorder(nn.Linear(1, 1))
    assert dp.functional(recorder.net)(torch.ones(1)) is recorder.last


def test_an_attribute_derived_from_the_parameters_is_refused_when_read():
    class Transposed(nn.Linear):
        def forward(self, x):
            return x @ self.flipped

    net = Transposed(2, 2)
    net.flipped = net.weight.T
    with pytest.raises(RuntimeError, match="'flipped' was computed from the module's parameters"):
        dp.functional(net)(torch.ones(2))


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"params": {"0.wieght": torch.ones(2, 3)}}, ValueError, "Did you mean '0.weight'"),
        ({"params": {"0.bias": torch.ones(1)}}, ValueError, r"'0.bias' with shape \(1,\)"),
        ({"params": {"0.bias": torch.ones(1, 1, 2)}}, ValueError, "'0.bias' with shape"),
        ({"params": {"0.bias": 1.0}}, TypeError, "'0.bias' is a float"),
        ({"params": [torch.ones(2)]}, TypeError, "map names to tensors"),
        ({"params": {"0.bias": torch.ones(2, device="meta")}}, ValueError, "on device meta"),
        ({"buffers": {"0.bias": torch.ones(2)}}, ValueError, "not a buffer"),
        (
            {"params": {"0.bias": torch.ones(3, 2), "1.bias": torch.ones(4, 2)}},
            ValueError,
            "'0.bias' with 3 members and '1.bias' with 4",
        ),
    ],
)
def test_replace_names_what_is_wrong(given, error, message):
    with pytest.raises(error, match=message):
        dp.functional(nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))).replace(**given)


def test_replace_points_from_a_tied_alias_to_its_name():
    model = dp.functional(CASES["tied_weights"]().model)
    with pytest.raises(ValueError, match="tied to 'embed.weight'"):
        model.replace(params={"decode.weight": model.params["embed.weight"]})


def test_replacing_all_params_can_add_a_client_axis():
    model = dp.functional(nn.Linear(3, 2))
    stacked = model.replace(params={n: p.expand(4, *p.shape) for n, p in model.params.items()})
    assert (model.batch_shape, stacked.batch_shape) == ((), (4,))
    assert_close(stacked(torch.ones(4, 3)), model(torch.ones(4, 3)))


def test_to_casts_floating_tensors_alone_and_keeps_the_graph():
    net = nn.BatchNorm1d(2)
    model = dp.functional(net).to(torch.float64)
    assert model.buffers["running_mean"].dtype == torch.float64
    assert model.buffers["num_batches_tracked"].dtype == torch.int64
    model.params["weight"].sum().backward()
    assert_close(net.weight.grad, torch.ones(2))
    assert model.to("meta").buffers["num_batches_tracked"].is_meta


def test_model_is_a_pytree_for_optree_and_torch_func():
    case = CASES["frozen_params"]()
    model, batch = dp.functional(case.model), case.batch(4, 0)
    leaves = optree.tree_leaves(model, namespace="diffparams")
    assert list(map(id, leaves)) == list(map(id, [*model.params.values(), *model.frozen.values()]))
    assert_close(
        torch.func.grad(case.loss)(model, batch).params,
        plain_gradient(case.loss, case.model, batch)[1],
    )
    losses = torch.func.vmap(case.loss, (0, None))(dp.stack([model, model]), batch)
    assert_close(losses, case.loss(case.model, batch).expand(2))


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_model_survives_copying(copied):
    net, x = Indirect("list"), torch.ones(1)
    model = copied(dp.functional(net)).replace(params={"scale": torch.tensor(4.0)})
    assert_close(model(x), 2 * net(x))


def test_modules_without_replaceable_tensors_are_refused():
    with pytest.raises(ValueError, match="lazy module"):
        dp.functional(nn.Sequential(nn.LazyLinear(2)))
    with pytest.raises(TypeError, match="TorchScript"):
        dp.functional(torch.jit.script(nn.Linear(1, 1)))
    with pytest.raises(TypeError, match="nn.Module or a Model, not dict"):
        dp.functional({})


@pytest.mark.parametrize(
    ("name", "way_out"),
    [
        ("parameters", r"params\.values"),
        ("eval", "training=False"),
        ("reset_parameters", r"model\.run"),
    ],
)
def test_a_modules_method_names_what_to_write_instead(name, way_out):
    with pytest.raises(AttributeError, match=way_out):
        getattr(dp.functional(nn.Linear(1, 1)), name)
