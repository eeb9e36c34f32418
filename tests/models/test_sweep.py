"""Every entry of the sweep is right, and runs as the support table says."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from tests import oracles
from tests.models import FULL, support
from tests.models.layers import LAYERS, NOT_LAYERS
from tests.models.probe import YES, Probe, loss

ENTRIES = [entry for entries in support.SECTIONS.values() for entry in entries]
QUICKLY_COMPILED = {
    *("GaussianNLLLoss()", "F.one_hot()", "Normal(log_prob)", "Dropout()", "x.item()()"),
    *("checkpoint(use_reentrant=True)", "autograd.Function(without setup_context)"),
    *("EmbeddingBag(mode='mean', offsets)", "total += term()"),
}
LAZY = [name for name in dir(nn) if name.startswith("Lazy")]


@pytest.mark.slow
@pytest.mark.parametrize("entry", ENTRIES, ids=str)
def test_derivatives_match_finite_differences(entry):
    probe, columns = Probe(entry), ("first", "second", "forward")
    outcomes = {column: probe.outcome(column) for column in columns}
    assert outcomes == {column: entry.expected.get(column, YES) for column in columns}


@pytest.mark.parametrize(
    "entry", [e for e in ENTRIES if FULL or str(e) in QUICKLY_COMPILED], ids=str
)
def test_compiled_derivatives_match_finite_differences(entry, monkeypatch):
    if str(entry) not in QUICKLY_COMPILED:
        # Inductor would take hours over all of them.
        monkeypatch.setenv("DIFFPARAMS_BACKEND", "trace")
    assert Probe(entry).outcome("compiled") == entry.expected.get("compiled", YES)


@pytest.mark.slow
@pytest.mark.parametrize(
    "entry",
    {e.name: e for e in LAYERS[::-1] if e.trusted and not (e.random or e.expected)}.values(),
    ids=str,
)
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
def test_lower_precisions_match_plain_torch(entry, autocast, device):
    """float32 takes other kernels than float64, and `vmap` hides some ops from autocast."""
    probe = Probe(entry, torch.float32)

    def mixed(net, batch):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            out = net(batch)
        return loss(lambda _: out, None)

    try:
        losses, grads = oracles.plain_client_grads(mixed, probe.net, probe.each)
    except RuntimeError:
        assert autocast
        pytest.skip("plain torch cannot run it under autocast")
    found = dp.client_grads(mixed, probe.net, probe.batches, create_graph=True)
    assert found.losses.dtype == losses.dtype
    actual, expected = oracles.flat(found.grads).detach(), oracles.flat(grads)
    assert (actual - expected).norm() <= (0.15 if autocast else 1e-4) * expected.norm()
    (second,) = torch.autograd.grad(actual @ oracles.flat(found.grads), probe.params[:1])
    assert second.isfinite().all()


@pytest.mark.cpu
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
def test_autocast_lowers_an_lstm_even_on_a_cpu_whose_kernel_cannot():
    def total(net, x):
        with torch.autocast("cpu", torch.bfloat16):
            return net(x)[0].sum()

    found = dp.client_grads(total, nn.LSTM(2, 3), torch.randn(2, 4, 1, 2))
    assert found.losses.dtype == torch.bfloat16


def test_every_class_of_torch_nn_is_covered():
    classes = {n for n, c in vars(nn).items() if isinstance(c, type) and issubclass(c, nn.Module)}
    assert classes - {entry.name for entry in ENTRIES} - set(LAZY) == NOT_LAYERS & classes


def test_the_quickly_compiled_entries_exist():
    assert set(map(str, ENTRIES)) >= QUICKLY_COMPILED


@pytest.mark.parametrize("name", LAZY)
def test_a_lazy_layer_is_refused_until_it_has_run(name):
    sizes = (2, 2) if "Conv" in name else (2,) if name == "LazyLinear" else ()
    layer = getattr(nn, name)(*sizes, dtype=torch.float64)
    dims = 0 if name == "LazyLinear" else int(name[-2])
    batches = torch.randn(2, 3, 2, *[3] * dims, dtype=torch.float64)
    with pytest.raises(ValueError, match="Run it on one batch first"):
        dp.client_grads(loss, layer, batches)
    layer(batches[0])
    _, expected = oracles.plain_client_grads(loss, layer, list(batches))
    assert_close(dp.client_grads(loss, layer, batches).grads, expected)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the page lists layers that are newer")
def test_the_support_table_is_current():
    assert support.PAGE.read_text() == support.render(), "run python -m tests.models.support"
