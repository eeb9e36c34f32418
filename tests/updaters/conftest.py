import pytest
import torch


@pytest.fixture(autouse=True)
def _float64():
    """torch.optim keeps some scalars in the default dtype."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(before)


@pytest.fixture
def exact_muon(monkeypatch):
    """Keep torch's Muon out of bfloat16, so that it can be compared as closely as the others."""
    monkeypatch.setattr(torch.Tensor, "bfloat16", lambda tensor: tensor.clone())
