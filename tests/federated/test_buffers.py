"""The mean of the clients' buffers, and what `clip` does to them."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffparams as dp

SGD = dp.updaters.SGD(0.1)
both_ways = pytest.mark.parametrize("vmap", [True, False], ids=["vmap", "loop"])


class Tracker(nn.Linear):
    """Counts its rows, keeps the largest input, and has a mask that never changes."""

    def __init__(self, peak=0.0):
        super().__init__(2, 2)
        self.register_buffer("rows", torch.tensor(2**40 + 1))
        self.register_buffer("peak", torch.tensor(peak))
        self.register_buffer("mask", torch.tensor([0.1, -torch.inf]))

    def forward(self, x):
        self.rows = self.rows + len(x)
        self.peak = torch.maximum(self.peak, x.max())
        return (super().forward(x) + self.mask).logsumexp(1)


def mean_output(net, x):
    return net(x).mean()


@both_ways
@pytest.mark.parametrize("peak", [-torch.inf, torch.finfo().min, -1e12, 0.0])
def test_buffers_of_any_size_get_their_mean(vmap, peak):
    net, x = Tracker(peak), torch.rand(4, 3, 2)
    weights = torch.tensor([1.0, 0.0, 2.0, 4.0])
    mean = dp.federated_round(mean_output, net, SGD, x, weights=weights, vmap=vmap).model.buffers
    assert_close(mean["peak"], x.amax((1, 2)) @ weights / 7)
    assert mean["rows"] == 2**40 + 4
    assert torch.equal(mean["mask"], net.mask)


@both_ways
@pytest.mark.parametrize("stacked", [False, True])
def test_clip_bounds_a_client_s_parameters_and_buffers_together(vmap, stacked):
    net, x = Tracker(), 30 * torch.rand(1, 3, 2)
    trained = copy.deepcopy(net)
    mean_output(trained, x[0]).backward()
    update = {"weight": -0.1 * trained.weight.grad, "bias": -0.1 * trained.bias.grad}
    update["peak"] = trained.peak - net.peak
    norm = torch.cat([change.flatten() for change in update.values()]).norm()

    model = dp.stack([net]) if stacked else net
    done = dp.federated_round(mean_output, model, SGD, x, clip=0.25, vmap=vmap)
    assert_close(done.norms, norm[None])
    for name, change in update.items():
        assert_close(done.model.state_dict()[name], net.state_dict()[name] + change * 0.25 / norm)
    assert torch.equal(done.model.buffers["mask"], net.mask)


@pytest.mark.parametrize("method", [dp.methods.Reverse(), dp.methods.Checkpoint()], ids=str)
def test_a_gradient_through_a_clip_of_running_statistics_is_refused(method):
    net, x = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)), torch.randn(4, 5, 2)
    with pytest.raises(RuntimeError, match="'1.running_mean' counts in the norm.*local="):
        dp.federated_round(mean_output, net, SGD, x, clip=0.1, create_graph=True, method=method)
    done = dp.federated_round(mean_output, net.eval(), SGD, x, clip=0.1, create_graph=True)
    assert done.model.flat().requires_grad


@pytest.mark.parametrize("jacobian", [torch.func.jacfwd, torch.func.jacrev])
def test_the_derivative_by_the_weights_includes_their_total(jacobian):
    net, x = dp.detach(nn.Linear(2, 1).double()), torch.randn(3, 4, 2).double()
    weights = torch.tensor([0.5, 2.0, 1.0]).double()
    ends = torch.stack([dp.adapt(mean_output, net, SGD, own).model.flat() for own in x]).detach()

    def mean(weights):
        return dp.federated_round(mean_output, net, SGD, x, weights=weights).model.flat()

    expected = (ends - weights @ ends / 3.5).T / 3.5
    assert_close(jacobian(mean)(weights), expected)
