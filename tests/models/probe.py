"""Take one layer or op through each kind of derivative, against float64 finite differences."""

import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from diffparams._utils.call_context import CallContext
from tests import oracles

CLIENTS = 2
YES, OP_LOOP, LOOP, UNCOMPILED, REFUSED = "yes", "op loop", "loop", "uncompiled", "error"


@dataclasses.dataclass(frozen=True)
class Entry:
    """A row of the sweep.

    `make` gives a module or a function. An input is the shape of a Gaussian tensor, which is then
    differentiated through, or a function that draws a constant one. `call(layer, *inputs)` runs it.
    """

    name: str
    options: str
    make: Callable[[], Any]
    inputs: tuple[Any, ...]
    call: Callable[..., Any] = lambda layer, *inputs: layer(*inputs)
    random: bool = False
    training: bool = True
    trusted: bool = True
    """Whether plain autograd's first derivative can serve as an oracle."""
    expected: dict[str, str] = dataclasses.field(default_factory=dict)
    """The outcome in each column where it is not `YES`."""

    def __str__(self):
        return f"{self.name}({self.options})"


def integers(high, *shape, low=0):
    return lambda: torch.randint(low, high, shape)


def constant(values):
    return lambda: torch.tensor(values)


class _Host(nn.Module):
    """Parameters before the layer carry the derivatives by its inputs."""

    def __init__(self, entry):
        super().__init__()
        self.layer, self.call = entry.make(), entry.call
        shapes = [shape for shape in entry.inputs if isinstance(shape, tuple)]
        self.gains = nn.ParameterList(torch.ones(shape) for shape in shapes)
        self.learnt = tuple(isinstance(shape, tuple) for shape in entry.inputs)

    def forward(self, inputs):
        gains = iter(self.gains)
        inputs = [x * next(gains) if on else x for x, on in zip(inputs, self.learnt, strict=True)]
        return self.call(self.layer, *inputs)


def _floats(out):
    if isinstance(out, torch.Tensor):
        return [out] if out.is_floating_point() else []
    return [t for item in out or () for t in _floats(item)]


def loss(net, batch):
    """Curved, and different in every output."""
    out = oracles.flat(_floats(net(batch)))
    return (out + torch.arange(len(out), dtype=out.dtype)).sin().sum()


def _close(actual, expected):
    assert_close(actual, expected, rtol=2e-5, atol=1e-7 * max(1, float(expected.abs().max())))


def _rows(grads):
    return torch.cat([grad.reshape(CLIENTS, -1) for grad in grads.values()], 1)


class Probe:
    """Each method that `COLUMNS` names asserts that one kind of derivative is right."""

    def __init__(self, entry, dtype=torch.float64):
        torch.manual_seed(0)
        self.entry = entry
        self.net = _Host(entry).to(dtype).train(entry.training)
        self.params = list(oracles.trainable(self.net).values())
        with torch.no_grad():
            for param in self.params:
                param += torch.randn_like(param) / 8
        self.each = [
            [torch.randn(i, dtype=dtype) if isinstance(i, tuple) else i() for i in entry.inputs]
            for _ in range(CLIENTS)
        ]
        self.batches = dp.stack(self.each)
        self.way = oracles.random_direction(self.params, 1)
        # A padding row is a constant: the oracle holds it still, and we must ignore its tangent.
        self.moved = [way.clone() for way in self.way]
        if getattr(self.net.layer, "padding_idx", None) is not None:
            self.moved[0][self.net.layer.padding_idx] = 0
        self.plain = entry.trusted and not entry.random
        self.weights = oracles.flat(oracles.random_direction(self.params, 2))

    def _reference(self):
        """Each client's loss, then its gradient."""
        if not self.plain:
            # The loss's own slope still checks the gradient.
            found = self._clients(self.net)
            losses, grads = found.losses, found.grads
        else:
            losses, grads = oracles.plain_client_grads(loss, self.net, self.each)
        return torch.cat([losses[:, None], _rows(grads)], 1)

    @functools.cached_property
    def values(self):
        return self._reference()

    @functools.cached_property
    def slopes(self):
        return oracles.finite_difference(self._reference, self.params, self.moved)

    def _clients(self, model, **options):
        torch.manual_seed(1)
        return dp.client_grads(loss, model, self.batches, **options)

    def _assert_second(self, rows, slopes):
        if not rows.requires_grad:
            return _close(torch.zeros_like(slopes), slopes)
        scalar = (rows @ self.weights).sum()
        grads = torch.autograd.grad(scalar, self.params, materialize_grads=True)
        return _close(oracles.flat(grads) @ oracles.flat(self.way), (slopes @ self.weights).sum())

    def first(self):
        found = self._clients(self.net)
        _close(found.losses, self.values[:, 0])
        _close(found.flat(), self.values[:, 1:])
        _close(found.flat() @ oracles.flat(self.way), self.slopes[:, 0])
        if self.entry.random:
            return
        _close(found.losses[0], loss(copy.deepcopy(self.net), self.each[0]).detach())
        if not self.plain:
            return
        nets = [self.net, copy.deepcopy(self.net)]
        with torch.no_grad():
            for param, way in zip(oracles.trainable(nets[1]).values(), self.way, strict=True):
                param += way / 8
        found = self._clients(dp.stack(nets))
        for client, (net, batch) in enumerate(zip(nets, self.each, strict=True)):
            _, grads, after = oracles.plain_gradient(loss, net, batch)
            _close(found.flat()[client], oracles.flat(grads))
            for name, buffer in after.named_buffers():
                assert_close(found.buffers[name][client], buffer)

    def second(self):
        self._assert_second(self._clients(self.net, create_graph=True).flat(), self.slopes[:, 1:])
        if not self.entry.random:
            alone = oracles.flat(dp.gradient(loss, self.net, self.each[0]).grads)
            self._assert_second(alone, self.slopes[0, 1:])

    def forward(self):
        model = dp.functional(self.net)
        primals = {name: param.detach() for name, param in model.params.items()}
        tangents = dict(zip(primals, self.way, strict=True))

        def both(params):
            found = self._clients(model.replace(params=params))
            return torch.cat([found.losses[:, None], found.flat()], 1)

        def value(params):
            return model.replace(params=params).run(loss, self.each[0])[0]

        def slope(params):
            return torch.func.jvp(value, (params,), (tangents,))[1]

        _close(torch.func.jvp(both, (primals,), (tangents,))[1], self.slopes)
        if not self.entry.random:
            curvature, actual = torch.func.grad_and_value(slope)(primals)
            _close(actual, self.slopes[0, 0])
            _close(oracles.flat(curvature), self.slopes[0, 1:])

    def compiled(self):
        twice = self.entry.expected.get("second") != REFUSED
        found = self._clients(self.net, compile=True, create_graph=twice)
        if self.entry.random:
            # Inductor has a generator of its own.
            slopes = oracles.finite_difference(
                lambda: self._clients(self.net, compile=True, create_graph=twice).losses,
                self.params,
                self.way,
            )
            return _close(found.flat() @ oracles.flat(self.way), slopes)
        _close(found.flat(), self.values[:, 1:])
        return self._assert_second(found.flat(), self.slopes[:, 1:]) if twice else None

    def outcome(self, column):
        """How `column` ran. A wrong value fails, and so does an error that is not expected."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert self.values.isfinite().all()
            assert self.slopes.isfinite().all()
        with CallContext() as call:
            try:
                getattr(self, column)()
            except (RuntimeError, NotImplementedError):
                if self.entry.expected.get(column) == REFUSED:
                    return REFUSED
                raise
            finally:
                outcomes = {outcome for noted in call.notes.values() for outcome in noted}
                self.reasons = [
                    *(fallback_reason.text for fallback_reason in call.notes),
                    *call.slow_ops,
                ]
                call.notes.clear()
        if column == "compiled":
            return UNCOMPILED if "uncompiled" in outcomes else YES
        return LOOP if outcomes else OP_LOOP if call.slow_ops else YES


COLUMNS = {
    "first": "gradients",
    "second": "second order",
    "forward": "forward mode",
    "compiled": "compile",
}
