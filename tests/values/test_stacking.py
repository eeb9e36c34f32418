import collections
import dataclasses
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from tests.oracles import flat


@dataclasses.dataclass(frozen=True)
class Pair:
    x: torch.Tensor
    label: str = "train"


class Encoded(collections.UserDict):
    pass


shapes = st.lists(st.integers(0, 3), max_size=2).map(tuple)
layouts = st.recursive(
    shapes.map(torch.Size),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3)
        | st.dictionaries(st.sampled_from(["b", "a", "10", "2"]), inner, min_size=1)
    ),
    max_leaves=6,
)


def filled(layout):
    if isinstance(layout, torch.Size):
        return torch.randn(layout)
    if isinstance(layout, dict):
        return {key: filled(part) for key, part in layout.items()}
    return [filled(part) for part in layout]


@given(layouts, st.integers(1, 3))
def test_unstack_inverts_stack(layout, count):
    trees = [filled(layout) for _ in range(count)]
    assert_close(dp.unstack(dp.stack(trees)), trees)


@given(layouts)
def test_unravel_inverts_ravel(layout):
    tree = filled(layout)
    vector, unravel = dp.ravel(tree)
    assert_close(unravel(vector), tree)
    assert_close(dp.ravel(unravel(2 * vector))[0], 2 * vector)


def test_any_container_is_a_pytree():
    def batch(value):
        x = torch.full((2,), value)
        return Pair(x), Encoded(ids=x), types.SimpleNamespace(x=x), None

    pair, encoded, bag, nothing = dp.stack([batch(0.0), batch(1.0)])
    assert (type(pair), pair.label, type(encoded), nothing) == (Pair, "train", Encoded, None)
    for tensor in (pair.x, encoded["ids"], bag.x):
        assert tensor.tolist() == [[0, 0], [1, 1]]


def test_dicts_are_matched_by_key_and_keep_the_first_order():
    one, two = torch.tensor(1), torch.tensor(2)
    stacked = dp.stack([{"w": one, "b": two}, {"b": two, "w": one}])
    assert [(key, t.tolist()) for key, t in stacked.items()] == [("w", [1, 1]), ("b", [2, 2])]


def test_stack_keeps_the_graph_to_each_module():
    nets = [nn.Linear(2, 1) for _ in range(3)]
    (dp.stack(nets).params["bias"][:, 0] * torch.arange(3)).sum().backward()
    assert [net.bias.grad.item() for net in nets] == [0, 1, 2]


def test_stack_shares_a_common_frozen_backbone():
    backbone, x = nn.Linear(2, 2).requires_grad_(False), torch.randn(2)
    nets = [nn.Sequential(backbone, nn.Linear(2, 1)) for _ in range(3)]
    stacked = dp.stack(nets)
    assert stacked.frozen["0.weight"] is backbone.weight
    assert_close([model(x) for model in dp.unstack(stacked)], [net(x) for net in nets])


def test_stack_keeps_each_modules_plain_tensor_attribute():
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.gain

    nets, x = [Scaled(1, 1) for _ in range(3)], torch.ones(3, 1)
    for index, net in enumerate(nets):
        net.gain = torch.tensor(float(index))
    grads = dp.client_grads(lambda net, x: net(x).sum(), dp.stack(nets), x).grads
    assert grads["bias"][:, 0].tolist() == [0, 1, 2]


def with_lambda(factor):
    net = nn.Linear(1, 1)
    net.act = lambda x: x * factor
    return net


@pytest.mark.parametrize(
    ("trees", "message"),
    [
        ([], "no trees"),
        ([torch.ones(2), torch.ones(3)], r"trees\[1\] has shape \(3,\) instead of \(2,\)"),
        ([torch.ones(2), torch.ones(2).double()], "dtype torch.float64"),
        ([torch.ones(2), torch.ones(2, device="meta")], "device meta"),
        ([{"a": torch.ones(1)}, {"b": torch.ones(1)}], "structure"),
        ([(torch.ones(1), 1), (torch.ones(1), 2)], r"trees\[1\]\[1\] is the int 2"),
        ([nn.Linear(1, 1), nn.Linear(1, 1).eval()], "'training'"),
        ([nn.Linear(1, 1), nn.Linear(1, 1).requires_grad_(False)], "trainable"),
        ([nn.Linear(1, 1), nn.Sequential(nn.Linear(1, 1))], "other submodules"),
        ([nn.BatchNorm1d(1), nn.BatchNorm1d(1, eps=0.1)], "'eps'"),
        ([with_lambda(1), with_lambda(2)], "'act'"),
    ],
)
def test_stack_refuses_what_it_would_silently_merge(trees, message):
    with pytest.raises(ValueError, match=message):
        dp.stack(trees)


def test_stack_takes_equal_sets_as_equal_in_any_order():
    names, (a, b) = [f"name{i}" for i in range(20)], (nn.Linear(1, 1) for _ in range(2))
    a.skipped, b.skipped = set(names), {*map(str, range(1000)), *names}
    for number in range(1000):
        # One at a time, so that the set keeps its large table.
        b.skipped.remove(str(number))
    assert list(a.skipped) != list(b.skipped)
    assert dp.stack([a, b]).batch_shape == (2,)
    b.skipped.pop()
    with pytest.raises(ValueError, match="skipped"):
        dp.stack([a, b])


def test_stack_takes_equal_lambdas_as_equal():
    assert dp.stack([with_lambda(3), with_lambda(3)]).batch_shape == (2,)


def test_unstack_refuses_a_single_model_and_uneven_axes():
    with pytest.raises(ValueError, match="not stacked"):
        dp.unstack(nn.Linear(2, 2))
    with pytest.raises(ValueError, match=r"tree\[1\] has 3 clients .* tree\[0\] has 2"):
        dp.unstack((torch.ones(2), torch.ones(3)))


def test_detach_is_a_snapshot_that_verbs_still_differentiate():
    net = nn.Linear(2, 1)
    snapshot, before = dp.detach(net), net.weight.detach().clone()
    nn.init.zeros_(net.weight)
    assert_close(snapshot.params["weight"], before)
    result = dp.gradient(lambda net, x: net(x).sum(), snapshot, torch.ones(2))
    assert_close(result.grads["weight"], torch.ones(1, 2))
    assert not result.loss.requires_grad


def test_ravel_takes_a_models_params_in_order_and_is_differentiable():
    net = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.BatchNorm1d(2), nn.Linear(2, 1))
    vector, unravel = dp.ravel(net)
    assert_close(vector, flat([p for p in net.parameters() if p.requires_grad]))
    vector = vector.detach().requires_grad_()
    unravel(vector).params["2.bias"].sum().backward()
    assert vector.grad.tolist() == [0] * 6 + [1]
    with pytest.raises(ValueError, match=r"shape \(7,\)"):
        unravel(torch.ones(8))


def test_ravel_gives_each_member_of_a_stack_its_own_row():
    nets = [nn.Linear(3, 2) for _ in range(4)]
    rows, unravel = dp.ravel(dp.stack(nets))
    expected = torch.stack([nn.utils.parameters_to_vector(net.parameters()) for net in nets])
    assert torch.equal(rows, expected)
    assert torch.equal(unravel(rows.flip(0)).params["weight"][0], nets[-1].weight)


def test_ravel_refuses_a_stack_inside_another_tree():
    with pytest.raises(ValueError, match="Pass the stack on its own"):
        dp.ravel({"nodes": dp.stack([nn.Linear(3, 2), nn.Linear(3, 2)])})
