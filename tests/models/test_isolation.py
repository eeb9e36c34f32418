"""The fallback, wrappers, randomness and autocast; and that a call leaves nothing behind."""

import contextlib
import copy
import functools
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import distributed, nn
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointFunction, checkpoint

import diffparams as dp
from diffparams._torch import engine, functorch, private
from tests import oracles, zoo

SGD = functools.partial(torch.optim.SGD, lr=0.1)
VERBS = {
    "client_grads": lambda loss, net, x, **more: dp.client_grads(
        loss, net, x, chunk_size=2, **more
    ),
    "maml": lambda loss, net, x, **more: dp.maml(
        loss, net, dp.updaters.SGD(0.1), x, x, steps=2, chunk_size=2, **more
    ),
}


def squares(net, x):
    return net(x).square().mean()


def branching(net, x):
    return squares(net, x if x.sum() > 0 else -x)


def block():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2)).double()


def data():
    return torch.randn(4, 3, 4, dtype=torch.float64)


# The fallback


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("verb", VERBS)
def test_the_fallback_warns_once_per_call_at_the_user_s_line(verb, compile):
    net, x = block(), data()
    for _ in range(2):
        with pytest.warns(UserWarning, match="branches on a tensor's value") as caught:
            found = VERBS[verb](branching, net, x, compile=compile)
        (warning,) = caught
        assert (warning.filename, warning.lineno) == (
            __file__,
            branching.__code__.co_firstlineno + 1,
        )
        assert ("uncompiled" in str(warning.message)) == compile
    steps = 2 * (verb == "maml")
    expected = [oracles.plain_training(branching, net, SGD, [b] * (steps + 1))[1][-1] for b in x]
    assert_close(found.losses, torch.stack(expected))


class Bug(Exception):
    pass


def _raises(net, x):
    net(x)
    raise Bug("mine")


BUGS = {
    "own exception": (_raises, Bug, "mine"),
    "shapes": (lambda net, x: squares(net, x.T), RuntimeError, r"\(4x3 and 4x4\)"),
    "write": (lambda net, x: net(x)[0].add_(x[:, :2]).sum(), RuntimeError, r"shape \[2\] doesn't"),
    "name": (lambda net, x: net.wieght.sum(), AttributeError, "wieght"),
}


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("verb", VERBS)
@pytest.mark.parametrize("bug", BUGS)
def test_a_real_bug_surfaces_as_itself_with_no_warning(bug, verb, compile):
    loss, kind, message = BUGS[bug]
    with pytest.raises(kind, match=message) as raised:
        VERBS[verb](loss, block(), data(), compile=compile)
    assert raised.value.__context__ is None


def test_torch_s_warning_of_a_slow_op_is_withheld_from_our_calls_alone():
    def slow(x):
        return x.clone().clamp_(-1, 1).sum()

    seen = []

    def elsewhere():
        try:
            torch.func.vmap(slow)(data())
        except UserWarning as warning:
            seen.append(str(warning))

    def loss(net, x):
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        return slow(net(x))

    dp.client_grads(loss, block(), data())
    assert "performance drop" in seen[0]


# Nothing left behind


def _global_state():
    stance = private.find("_dynamo.eval_frame.DynamoStance")
    return (
        *(torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.get_default_dtype()),
        *(torch.is_autocast_cache_enabled(), torch.backends.mha.get_fastpath_enabled()),
        *(torch.backends.mkldnn.enabled, torch.backends.cuda.flash_sdp_enabled()),
        *(
            functorch.transforms(),
            engine.checkpointing(),
            torch.overrides.has_torch_function((data(),)),
        ),
        *(list(warnings.filters), dict(vars(CheckpointFunction)), stance and dict(vars(stance))),
    )


def _module_state(net):
    tables = [
        {k: copy.copy(v) if isinstance(v, dict) else v for k, v in vars(m).items()}
        for m in net.modules()
    ]
    ids = [
        {k: list(map(id, v.values())) if isinstance(v, dict) else id(v) for k, v in t.items()}
        for t in tables
    ]
    tensors = [*net.parameters(), *net.buffers()]
    return ids, [(t.tolist(), t.requires_grad, t.grad) for t in tensors]


@pytest.mark.slow
@pytest.mark.parametrize("ending", [None, Bug, KeyboardInterrupt])
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("verb", VERBS)
def test_global_state_and_the_module_are_as_they_were(verb, compile, ending):
    def meddling(net, x):
        net.note = net[0].register_forward_hook(lambda *_: None)
        net[2].eval()
        if ending:
            raise ending
        return squares(net, x)

    def loss(net, x):
        return checkpoint(meddling, net, x, use_reentrant=False)

    net, x = block(), data()
    # The first checkpoint imports the compiler stack, which adds warnings filters of its own.
    checkpoint(torch.sin, x, use_reentrant=False)
    before = _global_state(), _module_state(net)
    with pytest.raises(ending) if ending else contextlib.nullcontext():
        VERBS[verb](loss, net, x, compile=compile)
    assert (_global_state(), _module_state(net)) == before


def test_a_loss_that_writes_to_a_parameter_is_refused():
    def loss(net, x):
        net[0].weight.data.clamp_(-0.1, 0.1)
        return squares(net, x)

    net = block()
    before = _module_state(net)
    with pytest.raises(RuntimeError, match=r"would change the parameter '0\.weight'"):
        dp.client_grads(loss, net, data())
    assert _module_state(net) == before


@pytest.mark.slow
def test_threads_share_one_module():
    net, inputs = block(), [data() for _ in range(24)]

    def loss(net, x):
        return checkpoint(net, x, use_reentrant=True).square().mean()

    def work(x):
        return VERBS["maml"](loss, net, x).losses

    before = _global_state()[:-3], dict(vars(CheckpointFunction))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, inputs))
    for x, losses in zip(inputs, results, strict=True):
        assert_close(losses, oracles.plain_maml_losses(squares, net, SGD, x, x, 2))
    assert (_global_state()[:-3], dict(vars(CheckpointFunction))) == before


def test_another_thread_sees_plain_torch_during_a_call():
    def elsewhere():
        x = torch.ones(2, 2, requires_grad=True)
        outputs = F.layer_norm(x, (2,)), checkpoint(torch.sin, x, use_reentrant=True)
        return [out.grad_fn.name() for out in outputs]

    def loss(net, x):
        with ThreadPoolExecutor(1) as pool:
            seen[:] = pool.submit(elsewhere).result()
        return squares(net, x)

    seen = []
    dp.gradient(loss, block(), data()[0])
    assert seen == elsewhere() == ["NativeLayerNormBackward0", "CheckpointFunctionBackward"]


# Wrappers


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = distributed.FileStore(str(tmp_path / "store"), 1)
    distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def _never(*_):
    raise AssertionError("torch.compile compiled inside a call")


def _assert_like_the_original(wrapped, net, loss=squares):
    x = data()
    _, expected = oracles.plain_client_grads(squares, net, x)
    for compile in (False, True):
        found = dp.client_grads(loss, wrapped, x, compile=compile).grads
        assert list(found) == [name for name, _ in wrapped.named_parameters()]
        assert_close(list(found.values()), list(expected.values()))
    oracles.assert_gradient(
        VERBS["maml"](loss, wrapped, x).losses.sum(),
        lambda: oracles.plain_maml_losses(squares, net, SGD, x, x, 2).sum(),
        net.parameters(),
    )
    alone = dp.gradient(loss, wrapped, x[0]).grads
    assert_close(list(alone.values()), [grads[0] for grads in expected.values()])


@pytest.mark.cpu
@pytest.mark.usefixtures("one_rank")
def test_ddp_runs_as_the_module_inside():
    net = block()
    _assert_like_the_original(nn.parallel.DistributedDataParallel(net), copy.copy(net))


def test_a_compiled_module_runs_as_the_module_inside():
    net = block()
    _assert_like_the_original(torch.compile(net, backend=_never), net)


def test_a_module_compiled_in_place_runs_uncompiled():
    net = block()
    plain = copy.copy(net)
    net.compile(backend=_never)
    _assert_like_the_original(net, plain)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_function_runs_uncompiled_inside_and_still_compiles_outside(fullgraph):
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=fullgraph)
    def mean_square(out):
        return out.square().mean()

    net = block()
    _assert_like_the_original(net, net, lambda net, x: mean_square(net(x)))
    assert not graphs
    mean_square(torch.ones(2))
    assert len(graphs) == 1


# Randomness


def _attend(out):
    return F.scaled_dot_product_attention(out, out, out, dropout_p=0.5)


NOISES = {
    "dropout": lambda net, x: F.dropout(net(x)),
    "dropout of a shared weight": lambda net, x: x @ F.dropout(net.weight).T,
    "dropout1d": lambda net, x: F.dropout1d(net(x)),
    "alpha_dropout": lambda net, x: F.alpha_dropout(net(x), training=True),
    "attention": lambda net, x: _attend(net(x)),
    "rrelu": lambda net, x: F.rrelu(net(x), training=True),
    "randn": lambda net, x: net(x) + torch.randn(16),
    "bernoulli_": lambda net, x: net(x) * torch.empty(16).bernoulli_(0.5),
    "rsample": lambda net, x: x @ torch.distributions.Normal(net.weight, 1.0).rsample().T,
}


@pytest.mark.parametrize(
    ("kind", "compile"), [*((kind, False) for kind in NOISES), ("dropout", True), ("rsample", True)]
)
def test_noise_differs_between_clients_and_calls_and_repeats_from_a_seed(kind, compile):
    net, x = nn.Linear(4, 16), torch.randn(16, 4).expand(3, 16, 4)

    def loss(net, x):
        return NOISES[kind](net, x).square().mean()

    def run(seed=None):
        if seed is not None:
            torch.manual_seed(seed)
        return dp.client_grads(loss, net, x, compile=compile).flat()

    first, later = run(1), run()
    assert len(torch.cat([first, later]).unique(dim=0)) == 6
    assert torch.equal(run(1), first)


@pytest.mark.parametrize("kind", NOISES)
def test_noise_has_the_distribution_of_plain_torch(kind):
    net, x = nn.Linear(4, 16), torch.randn(4, 4).expand(400, 4, 4)

    def loss(net, x):
        return NOISES[kind](net, x).square().mean()

    ours, plain = dp.client_grads(loss, net, x).losses, torch.stack([loss(net, b) for b in x])
    assert abs(ours.mean() - plain.mean()) < 5 * plain.std() * (2 / len(x)) ** 0.5
    assert 0.7 < ours.std() / plain.std() < 1.4


def test_each_inner_step_and_task_has_its_own_dropout_mask():
    case = zoo.CASES["dropout"]()
    batches = dp.stack([case.batch(8, 0)] * 2)
    tasks = dp.maml(case.loss, case.model, dp.updaters.SGD(0.0), batches, batches, steps=3)
    assert len(tasks.adapted.losses.unique()) == 6


# Autocast


@pytest.mark.slow
@pytest.mark.parametrize("inside", [False, True], ids=["around the call", "in the loss"])
@pytest.mark.parametrize(
    ("name", "compile"),
    [
        *((n, False) for n in ("mlp", "batch_norm", "gru", "transformer_encoder", "hf_gpt2")),
        ("mlp", True),
    ],
)
@pytest.mark.cpu
def test_bfloat16_autocast_computes_in_bfloat16_and_gives_float32_gradients(name, compile, inside):
    case = zoo.CASES[name]()
    net = case.model.float()
    each = [case.batch(4, seed) for seed in range(2)]
    each = [(x.float() if torch.is_tensor(x) else x, y) for x, y in each]

    def loss(net, batch, enabled=inside):
        outputs = []

        def recorded(*args, **kwargs):
            outputs.append(net(*args, **kwargs))
            return outputs[0]

        with torch.autocast("cpu") if enabled else contextlib.nullcontext():
            value = case.loss(recorded, batch)
        assert getattr(outputs[0], "logits", outputs[0]).dtype == torch.bfloat16
        return value

    _, expected = oracles.plain_client_grads(functools.partial(loss, enabled=True), net, each)
    batches, params = dp.stack(each), list(net.parameters())
    with torch.autocast("cpu", enabled=not inside):
        found = dp.client_grads(loss, net, batches, compile=compile)
        tasks = dp.maml(loss, net, dp.updaters.SGD(0.05), batches, batches, compile=compile)
    exact = dp.maml(case.loss, net, dp.updaters.SGD(0.05), batches, batches)
    meta = [oracles.flat(torch.autograd.grad(t.losses.sum(), params)) for t in (tasks, exact)]
    for actual, wanted in ((oracles.flat(found.grads), oracles.flat(expected)), meta):
        assert actual.dtype == torch.float32
        assert (actual - wanted).norm() < 0.08 * wanted.norm()
