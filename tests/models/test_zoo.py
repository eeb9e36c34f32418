"""Every model of the zoo, through every verb. A fallback would warn, and so fail."""

import contextlib
import copy
import functools

import pytest
import torch
from torch.testing import assert_close

import diffparams as dp
from diffparams._utils.call_context import CallContext
from tests import oracles, zoo
from tests.models import FULL

LR, STEPS = 0.1, 2
EXACT = [name for name in zoo.CASES if name != "dropout"]
QUICKLY_COMPILED = {"batch_norm_cumulative", "checkpointed", "python_branch"}


class Setting:
    """One model in one dtype and mode, with float64 references that are computed once."""

    def __init__(self, name, dtype, training):
        self.name, self.dtype = name, dtype
        case = zoo.CASES[name]()
        self.loss, self.wide = case.loss, case.model.train(training)
        self.wide_batches = [case.batch(3, seed) for seed in range(4)]
        self.wide_params = list(oracles.trainable(self.wide).values())
        # A padding row is a constant to autograd, so finite differences must hold it still.
        self.way = oracles.random_direction(self.wide_params)
        self.moved = [way.clone() for way in self.way]
        for module in self.wide.modules():
            for param, way in zip(self.wide_params, self.moved, strict=True):
                if getattr(module, "padding_idx", None) is not None and param is module.weight:
                    way[module.padding_idx] = 0
        self.net = copy.deepcopy(self.wide).to(dtype)
        self.batches = [
            (x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x, y)
            for x, y in self.wide_batches
        ]
        self.support, self.query = dp.stack(self.batches[:2]), dp.stack(self.batches[2:])

    def close(self, actual, expected):
        scale = max(1.0, float(expected.abs().max()))
        tolerance = 1e-7 if self.dtype == torch.float64 else 1e-4
        assert actual.dtype == self.dtype or not actual.is_floating_point()
        assert_close(actual.to(expected.dtype), expected, rtol=0, atol=tolerance * scale)

    def all_close(self, actual, expected):
        assert list(actual) == list(expected)
        for name in expected:
            self.close(actual[name].detach(), expected[name].detach())

    @contextlib.contextmanager
    def vectorised(self):
        """Only a Python branch on data may fall back, and no op may be looped."""
        branches = self.name == "python_branch"
        with (
            pytest.warns(match="zoo.py") if branches else contextlib.nullcontext(),
            CallContext() as call,
        ):
            yield
        assert branches or not call.slow_ops

    def query_losses(self, steps):
        sgd = functools.partial(torch.optim.SGD, lr=LR)
        supports, queries = self.wide_batches[:2], self.wide_batches[2:]
        return oracles.plain_maml_losses(self.loss, self.wide, sgd, supports, queries, steps)

    @functools.cache  # noqa: B019
    def query_slopes(self, steps):
        """The derivative of each task's query loss along `way`."""
        if self.name == "spectral_norm" and self.wide.training:
            return torch.stack([self._autograd_slope(task, steps) for task in range(2)])
        losses = functools.partial(self.query_losses, steps)
        return oracles.finite_difference(losses, self.wide_params, self.moved)

    def _autograd_slope(self, task, steps):
        """The power iteration runs under `no_grad`, which finite differences would not respect."""
        net = copy.deepcopy(self.wide)
        params = start = oracles.trainable(net)

        def loss(batch):
            return self.loss(lambda x: torch.func.functional_call(net, params, x), batch)

        for _ in range(steps):
            value = loss(self.wide_batches[task])
            grads = torch.autograd.grad(value, list(params.values()), create_graph=True)
            params = {n: p - LR * g for (n, p), g in zip(params.items(), grads, strict=True)}
        grads = torch.autograd.grad(loss(self.wide_batches[2 + task]), list(start.values()))
        return oracles.flat(grads) @ oracles.flat(self.way)

    def slope(self, value):
        params = list(oracles.trainable(self.net).values())
        grads = torch.autograd.grad(value, params, materialize_grads=True)
        return oracles.flat(grads) @ oracles.flat(self.way).to(self.dtype)


_setting = functools.cache(Setting)
GRID = [
    pytest.param((name, dtype, training), id=f"{name}-{str(dtype)[6:]}-{mode}")
    for name in EXACT
    for dtype in (torch.float64, torch.float32)
    for training, mode in ((True, "train"), (False, "eval"))
] + [pytest.param(("dropout", torch.float64, False), id="dropout-float64-eval")]


@pytest.fixture(params=GRID)
def it(request):
    return _setting(*request.param)


def _cells(keep):
    """The compiled cells: those that `keep` accepts, and with Inductor two for each model."""
    diagonal = {(torch.float32, True), (torch.float64, False)}
    cells = [c for c in GRID if keep(*c.values[0]) or (FULL and c.values[0][1:] in diagonal)]
    return pytest.mark.parametrize("it", cells, indirect=True)


def test_gradient_matches_backward(it):
    value, grads, after = oracles.plain_gradient(it.loss, it.wide, it.wide_batches[0])
    for recording in (True, False):
        with torch.set_grad_enabled(recording):
            found = dp.gradient(it.loss, it.net, it.batches[0])
        it.close(found.loss.detach(), value)
        it.all_close(found.grads, grads)
        it.all_close(found.model.buffers, dict(after.named_buffers()))


def _assert_clients(it, found, wide_nets):
    for client, net in enumerate(wide_nets):
        value, grads, after = oracles.plain_gradient(it.loss, net, it.wide_batches[client])
        it.close(found.losses[client], value)
        it.all_close({name: g[client] for name, g in found.grads.items()}, grads)
        buffers = {name: b[client] for name, b in found.buffers.items()}
        it.all_close(buffers, dict(after.named_buffers()))


def test_client_grads_with_shared_weights_match_a_loop(it):
    with it.vectorised():
        found = dp.client_grads(it.loss, it.net, it.support)
    _assert_clients(it, found, [it.wide] * 2)


def test_client_grads_with_weights_and_buffers_per_client_match_a_loop(it):
    sgd = functools.partial(torch.optim.SGD, lr=LR)
    trained, _ = oracles.plain_training(it.loss, it.wide, sgd, it.wide_batches[2:])
    stack = dp.stack([it.net, copy.deepcopy(trained).to(it.dtype)])
    with it.vectorised():
        found = dp.client_grads(it.loss, stack, it.support)
    _assert_clients(it, found, [it.wide, trained])


def test_adapt_matches_training_and_finite_differences(it):
    sgd = functools.partial(torch.optim.SGD, lr=LR)
    trained, losses = oracles.plain_training(it.loss, it.wide, sgd, it.wide_batches[:1] * STEPS)
    adapted = dp.adapt(it.loss, it.net, dp.updaters.SGD(LR), it.batches[0], steps=STEPS)
    it.close(adapted.losses.detach(), losses)
    it.all_close(adapted.model.params, oracles.trainable(trained))
    it.all_close(adapted.model.buffers, dict(trained.named_buffers()))
    it.close(it.slope(it.loss(adapted.model, it.batches[2])), it.query_slopes(STEPS)[0])


def _assert_maml(it, steps, **options):
    with it.vectorised():
        sgd = dp.updaters.SGD(LR)
        tasks = dp.maml(it.loss, it.net, sgd, it.support, it.query, steps=steps, **options)
    it.close(tasks.losses.detach(), it.query_losses(steps))
    it.close(it.slope(tasks.losses.sum()), it.query_slopes(steps).sum())


@pytest.mark.parametrize("steps", [1, STEPS])
def test_meta_gradient_matches_finite_differences(it, steps):
    _assert_maml(it, steps)


@pytest.mark.slow
def test_jvp_of_maml_matches_finite_differences(it):
    model = dp.functional(it.net)
    tangents = {name: way.to(it.dtype) for name, way in zip(model.params, it.way, strict=True)}

    def losses(params):
        start = model.replace(params=params)
        return dp.maml(it.loss, start, dp.updaters.SGD(LR), it.support, it.query).losses

    with it.vectorised():
        _, slopes = torch.func.jvp(losses, (dp.detach(model).params,), (tangents,))
    it.close(slopes.detach(), it.query_slopes(1))


@pytest.mark.slow
@_cells(lambda name, dtype, training: dtype == torch.float32 and training)
def test_compiled_client_grads_match_a_loop(it):
    with it.vectorised():
        found = dp.client_grads(it.loss, it.net, it.support, compile=True)
    _assert_clients(it, found, [it.wide] * 2)


@pytest.mark.slow
@_cells(lambda name, dtype, training: name in QUICKLY_COMPILED and dtype.itemsize == 8 and training)
def test_compiled_meta_gradient_matches_finite_differences(it):
    _assert_maml(it, STEPS, compile=True)
