"""Indexed writes and ops on scalars give each vectorised client what a loop gives it."""

import itertools
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from tests import oracles
from tests.closed.verbs import fallbacks

ALL = slice(None)
FIXED = [2, 0, 1]
SHARED_IDS = torch.tensor([2, 1, 0])
MASK = torch.ones(3, dtype=torch.bool)
INDICES = {
    "after a slice": lambda ids: (ALL, ids),
    "after an ellipsis": lambda ids: (..., ids),
    "after a new axis": lambda ids: (None, ids),
    "beside an integer": lambda ids: (1, ALL, ids),
    "two together": lambda ids: (ALL, ids[:, None], ids),
    "two apart": lambda ids: (ids, ALL, FIXED),
    "two apart, shared": lambda ids: (FIXED, ALL, FIXED),
    "with a mask": lambda ids: (slice(1, None), ids, MASK),
    "first": lambda ids: (ids,),
    "two first": lambda ids: (ids, FIXED),
    "a matrix": lambda ids: (ALL, ids.expand(1, 3)),
    "after a mask": lambda ids: (MASK, ALL, ids),
    "after True": lambda ids: (True, ALL, ids),
    "between slices": lambda ids: (slice(None, None, 2), ids, slice(1)),
    "a scalar first": lambda ids: (ids[0],),
    "two scalars": lambda ids: (ids[0], ALL, ids[1]),
    "a scalar": lambda ids: (ALL, ids[0]),
    "a scalar between two": lambda ids: (ALL, ids, ids[0], None),
}


def weighted(tensor):
    places = torch.arange(tensor.numel(), dtype=tensor.dtype).reshape(tensor.shape)
    return (tensor * places).sin().sum()


def assert_as_in_a_loop(loss):
    # All sizes are equal, so that a transposed value would fit.
    net = nn.Linear(3, 3).double()
    x = torch.randn(3, 3, 3, 3, dtype=torch.float64)
    ids = torch.tensor([[1, 2, 0], [2, 1, 0], [0, 2, 1]])
    result = dp.client_grads(loss, net, (x, ids), vmap=True)
    losses, grads = oracles.plain_client_grads(loss, net, list(zip(x, ids, strict=True)))
    assert_close((result.losses, result.grads), (losses, grads))


@pytest.mark.parametrize("value", ["whole", "broadcast", "number"])
@pytest.mark.parametrize("form", INDICES)
def test_an_indexed_write_lands_where_it_does_in_a_loop(form, value):
    def loss(net, batch):
        x, ids = batch
        index = INDICES[form](ids)
        shape = torch.empty(3, 3, 3)[INDICES[form](torch.arange(3))].shape
        source = net(x).flatten()[: shape.numel()].reshape(shape).cos()
        hidden = net(x) * 2
        hidden[index] = {"whole": source, "broadcast": source[0], "number": 0.5}[value]
        return weighted(hidden)

    assert_as_in_a_loop(loss)


@pytest.mark.parametrize("use", ["read", "write", "add"])
@pytest.mark.parametrize("form", INDICES)
def test_indexing_is_right_whichever_of_its_tensors_the_clients_share(form, use):
    def loss(net, batch):
        x, ids = batch
        if "scalar" in form and use == "add":
            # That writes to a view, so clients with their own scalars loop.
            ids = SHARED_IDS
        own, shared = net(x), net(torch.arange(27.0, dtype=x.dtype).view(3, 3, 3).sin())
        shape = torch.empty(3, 3, 3)[INDICES[form](torch.arange(3))].shape
        total = 0
        choices = itertools.product([own, shared], [ids, SHARED_IDS], [own, shared])
        for target, some_ids, source in choices:
            index = INDICES[form](some_ids)
            value = source.flatten()[: shape.numel()].reshape(shape).cos()
            hidden = target.clone()
            if use == "read":
                hidden = hidden[index]
            elif use == "write":
                hidden[index] = value
            else:
                hidden[index] += value
            total = total + weighted(hidden)
        return total

    assert_as_in_a_loop(loss)


VIEWS = {
    "own row": lambda hidden, label: hidden[..., -label],
    "joined axes": lambda hidden, label: hidden.view(-1),
}


@pytest.mark.parametrize("write", ["nothing", "view", "base"])
@pytest.mark.parametrize("form", VIEWS)
def test_a_view_that_vmap_must_copy_is_vectorised_unless_a_write_would_show_it(form, write):
    def loss(net, batch):
        hidden = net(batch[0])
        view = VIEWS[form](hidden, batch[1])
        if write != "nothing":
            {"view": view, "base": hidden}[write].mul_(2)
        return weighted(hidden) + weighted(view)

    nets = [nn.Conv1d(2, 3, 2).double() for _ in range(3)]
    batches = torch.randn(3, 2, 2, 4, dtype=torch.float64), torch.tensor([2, 0, 1])
    with fallbacks() as warned:
        result = dp.client_grads(loss, dp.stack(nets), batches)
    expected = oracles.plain_client_grads(loss, nets, list(zip(*batches, strict=True)))
    assert_close((result.losses, result.grads), expected)
    assert ["vmap can only copy" in text for text in warned] == [True] * (write != "nothing")


def test_a_view_that_plain_torch_refuses_is_refused():
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        dp.client_grads(lambda net, x: net(x).T.view(-1)[1], nn.Linear(2, 2), torch.randn(3, 2, 2))


def test_an_empty_matrix_keeps_its_axes_in_pinv_with_each_clients_tolerance():
    def loss(net, batch):
        inverse = torch.linalg.pinv(net.weight[:0], rtol=batch[0].abs().min())
        return inverse.ndim * weighted(net(batch[0]))

    assert_as_in_a_loop(loss)


@pytest.mark.parametrize("accumulate", [False, True])
def test_the_operator_of_an_exported_graph_writes_as_in_a_loop(accumulate):
    def loss(net, batch):
        x, ids = batch
        hidden = net(x) * 2
        torch.ops.aten.index_put_.default(hidden, [None, ids], net(x).cos(), accumulate)
        return weighted(hidden)

    assert_as_in_a_loop(loss)


@pytest.mark.parametrize("op", [lambda s: s.squeeze(-1), lambda s: s.roll(1)])
def test_an_op_on_a_scalar_keeps_the_clients_apart(op):
    assert_as_in_a_loop(lambda net, batch: op(weighted(net(batch[0]))))


def test_squeeze_takes_its_axes_as_separate_arguments():
    assert_as_in_a_loop(lambda net, batch: weighted(net(batch[0])[None, None].squeeze(0, 1)))


@pytest.mark.parametrize("part", [(0, 0), (0,), ()], ids=["scalar", "vector", "matrix"])
def test_a_shared_tensor_is_filled_with_each_clients_value(part):
    def loss(net, batch):
        x, ids = batch
        shared = net.weight[part]
        return weighted(shared.index_fill(0, ids[:1] % shared.numel(), net(x).mean()))

    assert_as_in_a_loop(loss)


COND = """
import torch, diffparams as dp

def loss(net, x):
    return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (net(x),)).sum()

net, x = torch.nn.Linear(1, 1), torch.tensor([[1.0], [-1.0]])
losses = dp.client_grads(loss, net, x).losses
torch.testing.assert_close(losses, torch.cat([net(x[0]).sin(), net(x[1]).cos()]))
"""


@pytest.mark.cpu
@pytest.mark.slow
def test_cond_may_be_the_first_use_of_the_compiler_in_a_process():
    subprocess.run([sys.executable, "-c", COND], check=True)
