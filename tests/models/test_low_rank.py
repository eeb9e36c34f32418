"""Every layer of the sweep gives with a `LowRank` added what it gives with the formed weight."""

import warnings

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import diffparams as dp
from tests import oracles
from tests.models import support
from tests.models.probe import CLIENTS, REFUSED, Probe, loss


def has_a_matrix(entry):
    layer = entry.make()
    return isinstance(layer, torch.nn.Module) and any(p.ndim > 1 for p in layer.parameters())


ENTRIES = [
    entry
    for entries in support.SECTIONS.values()
    for entry in entries
    if not entry.random and entry.expected.get("second") != REFUSED and has_a_matrix(entry)
]
ONCE_DIFFERENTIABLE = {"EmbeddingBag", "LinearCrossEntropyLoss"}
"""A plain call runs torch's kernels, and those have no second derivative."""


def gradient(value, inputs, **options):
    return oracles.flat(torch.autograd.grad(value, inputs, materialize_grads=True, **options))


@pytest.mark.slow
@pytest.mark.parametrize("entry", ENTRIES, ids=str)
def test_values_and_two_derivatives_are_those_of_dense_weights(entry):
    probe = Probe(entry)
    model = dp.functional(probe.net)
    matrices = {name: param for name, param in model.params.items() if param.ndim > 1}
    factors = [
        (torch.randn(shape, dtype=torch.float64) / 8).requires_grad_()
        for param in matrices.values()
        for shape in [(CLIENTS, len(param), 2), (CLIENTS, 2, param[0].numel())]
    ]

    def changes():
        return zip(matrices.items(), factors[::2], factors[1::2], strict=True)

    def thin():
        return model.add({name: dp.LowRank(left, right) for (name, _), left, right in changes()})

    def dense():
        sums = {name: p + (left @ right).view(-1, *p.shape) for (name, p), left, right in changes()}
        return model.replace(params=sums)

    def one_by_one(models):
        return torch.stack([models[i].run(loss, probe.each[i])[0] for i in range(CLIENTS)])

    inputs = [*probe.params, *factors]
    direction = oracles.flat(oracles.random_direction(inputs))

    def results(values):
        first = gradient(values.square().sum(), inputs, create_graph=True)
        if entry.name in ONCE_DIFFERENTIABLE:
            return values, first
        return values, first, gradient(first @ direction, inputs)

    # As in plain torch, the fused attention has no second derivative.
    with warnings.catch_warnings(), sdpa_kernel(SDPBackend.MATH):
        # Which layers loop is the matter of another test.
        warnings.simplefilter("ignore")
        expected = results(one_by_one(dense()))
        assert_close(results(one_by_one(thin())), expected)
        assert_close(results(thin().run(loss, probe.batches)[0]), expected)
