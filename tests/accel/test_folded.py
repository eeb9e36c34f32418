import pytest
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from diffparams._curvature import folding
from tests.attribution.cases import apart, directions, hessian_products
from tests.clients.cases import as_matrix, batch, loss

pytestmark = pytest.mark.cpu


@pytest.mark.parametrize("vmap", [True, False])
def test_folded_products_give_the_hessian_of_plain_autograd(vmap, monkeypatch):
    net, calls = nn.Linear(200, 3).double(), []
    batches = batch(*(200, 1) if vmap else (2, 100), example=(200,))
    matrix, vectors, fold = (
        dp.curvature(loss, net, batches, vmap=vmap),
        directions(net, 8),
        folding._fold,
    )
    matrix.matvec(vectors)
    monkeypatch.setattr(folding, "_fold", lambda *args: calls.append(1) or fold(*args))
    assert_close(
        as_matrix(matrix.matvec(vectors)), hessian_products(net, apart(batches), as_matrix(vectors))
    )
    assert calls
