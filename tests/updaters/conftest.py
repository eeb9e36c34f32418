import pytest
import torch


@pytest.fixture(autouse=True)
def _float64():
    """torch.optim keeps some scalars in the default dtype."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(before)
