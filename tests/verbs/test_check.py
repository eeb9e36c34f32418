import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from diffparams._ops import mode
from diffparams._ops.terms import norms
from tests import zoo
from tests.models import FULL
from tests.models.constructs import OldCube, OnceCube

QUICK = ("batch_norm", "dropout", "embedding_padding", "spectral_norm", "checkpointed", "cnn")


def squares(net, x):
    return net(x).square().mean()


class Through(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.last, self.function = nn.Linear(3, 4), nn.Linear(4, 2), function

    def forward(self, x):
        return self.last(self.function(self.first(x)))


def checked(function):
    return dp.check(squares, Through(function), torch.randn(5, 3))


@pytest.mark.parametrize("name", zoo.CASES if FULL else QUICK)
def test_the_zoo_passes(name):
    case = zoo.CASES[name]()
    x, y = case.batch(3, 0)
    x = x.float() if torch.is_tensor(x) and x.is_floating_point() else x
    report = dp.check(case.loss, case.model.float(), (x, y))
    assert report.ok, report
    assert max(report.first_order_error, report.second_order_error) < 1e-5
    assert report.vectorised == report.compilable == (name != "python_branch")
    assert bool(report.no_gradient) == (name == "unused_params")


def test_weights_that_sit_on_a_kink_pass():
    net = Through(F.relu)
    nn.init.zeros_(net.first.bias)
    assert dp.check(squares, net, torch.randn(5, 3) * torch.arange(5)[:, None]).ok


def test_a_step_that_crosses_kinks_is_shortened():
    def loss(net, x):
        return (net.weight.sum() + net.weight.square().sum() - x).relu().square().sum() + (
            (net.weight.sum() - x).relu().sum()
        )

    net = nn.Linear(2, 1, bias=False)
    net.weight.data = torch.tensor([[3.0, -3.1]])
    assert dp.check(loss, net, torch.linspace(-0.4, 0.4, 400_000)).ok


def test_casts_to_float32_and_captured_float32_tensors_pass():
    mix = torch.randn(4, 4)
    assert checked(lambda x: (x.float().to(torch.float32) @ mix + torch.zeros(4)).tanh()).ok


def test_a_loss_with_no_curvature_or_no_batch_passes():
    assert dp.check(lambda net, _: net.weight.sum() / 3, nn.Linear(2, 2), None).ok


def test_aux_and_args_are_taken():
    def loss(net, x, teacher, scale):
        return scale * (net(x) - teacher(x)).square().mean(), "aux"

    args = (nn.Linear(3, 2), torch.tensor(2.0, requires_grad=True))
    assert dp.check(loss, Through(torch.tanh), torch.randn(5, 3), args=args).ok


class SlightlyWrong(OldCube):
    @staticmethod
    def backward(ctx, grad):
        return 1.001 * OldCube.backward(ctx, grad)


class WrongCurvature(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope


def test_a_wrong_backward_fails_and_names_a_parameter_behind_it():
    report = checked(SlightlyWrong.apply)
    assert not report.ok
    assert not report
    assert report.first_order_error > 1e-5
    assert "gradient of 'first.bias' is not the slope" in report.problems[0]


def test_a_backward_that_cannot_be_differentiated_fails_at_second_order_alone():
    report = checked(WrongCurvature.apply)
    assert report.first_order_error < 1e-5
    assert len(report.problems) == 1
    assert "WrongCurvature has a backward pass that autograd cannot" in report.problems[0]


def mixing_identity():
    """Return the identity, with a `vmap` rule that averages the clients' second derivatives."""

    class Identity(torch.autograd.Function):
        @staticmethod
        def forward(x, order):
            return x.clone()

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.order = inputs[1]

        @staticmethod
        def backward(ctx, grad):
            return Identity.apply(grad, ctx.order + 1), None

        @staticmethod
        def vmap(info, axes, x, order):
            x = x.movedim(axes[0], 0)
            if order == 0:
                return Identity.apply(x, order), 0
            mean = x.mean(0)
            return x.detach() + (mean - mean.detach()), 0

    return lambda x: Identity.apply(x, 0)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_rule_that_mixes_the_clients_only_at_second_order_fails(dropout):
    mixing = mixing_identity()
    report = checked(lambda x: F.dropout(mixing(x).tanh(), dropout))
    assert max(report.first_order_error, report.second_order_error) < 1e-5
    assert "maml() gives other results vectorised than in a loop" in report.problems[0]


@pytest.mark.accelerator
def test_a_wrong_norm_of_a_factored_gradient_fails(monkeypatch):
    monkeypatch.setattr(norms, "_correct_cancellation", lambda term, squares, size: size)
    net = dp.functional(nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)))
    assert "client_stats() gives other" in dp.check(squares, net, torch.randn(2, 64)).problems[0]


def test_a_rule_that_is_wrong_only_for_each_clients_own_weights_fails(monkeypatch):
    def wrong_if_slopes_differ(mode, x, slopes):
        rows = torch.func.debug_unwrap(slopes)
        return F.prelu(x, slopes) * (1 + (rows - rows[:1]).abs().sum().detach())

    monkeypatch.setitem(mode._RULES, F.prelu, wrong_if_slopes_differ)
    report = checked(nn.PReLU())
    assert "federated_round() gives other results" in report.problems[0]


def test_once_differentiable_fails_at_second_order_alone():
    report = checked(OnceCube.apply)
    assert report.first_order_error < 1e-5
    assert math.isnan(report.second_order_error)
    assert "once_differentiable" in report.problems[0]


@pytest.mark.parametrize("power", [1, 2])
def test_a_norm_at_zero_fails_unless_it_is_squared(power):
    def loss(net, x, anchor):
        return squares(net, x) + (net.weight - anchor).norm() ** power

    net = nn.Linear(3, 2)
    report = dp.check(loss, net, torch.randn(5, 3), args=(net.weight.detach().clone(),))
    assert report.ok == (power == 2)
    assert power == 2 or "second derivative of 'weight' is not finite" in report.problems[0]


def test_a_gradient_that_is_not_finite_fails():
    assert checked(lambda x: (x * 0).sqrt()).problems == (
        "The gradient of 'first.weight' is not finite.",
    )


def test_a_detached_path_fails_and_its_parameters_are_listed():
    report = checked(torch.Tensor.detach)
    assert not report.ok
    assert report.no_gradient == ("first.weight", "first.bias")


def test_a_dead_layer_is_listed_but_passes():
    report = checked(lambda x: (x - 100).relu())
    assert report.ok
    assert report.zero_gradient == ("first.weight", "first.bias", "last.weight")


def test_a_fallback_is_reported_with_its_line_and_not_warned_of():
    def branch(x):
        return x if x.sum() > 0 else -x

    report = checked(branch)
    assert (report.ok, report.vectorised, report.compilable) == (True, False, False)
    line = f"test_check.py:{branch.__code__.co_firstlineno + 1}"
    assert len(report.fallbacks) == 2
    assert all(line in text and "branches" in text for text in report.fallbacks)


def test_an_op_without_a_batching_rule_is_reported():
    report = checked(lambda x: x.clamp_(-0.5, 0.5))
    assert report.vectorised
    assert report.fallbacks == ("torch runs clamp_ once per client: it has no batching rule.",)


def test_python_s_random_numbers_are_held_fixed_and_cannot_be_compiled():
    report = checked(lambda x: x.tanh() * random.random())
    assert (report.ok, report.compilable) == (True, False)


def test_what_only_some_verbs_refuse_is_a_problem_and_no_error():
    def freezing(net, x):
        net.last.requires_grad_(False)
        value = squares(net, x)
        net.last.requires_grad_(True)
        return value + squares(net, x)

    report = dp.check(freezing, Through(torch.tanh), torch.randn(5, 3))
    assert report.problems[0].startswith("There is no second derivative: The code uses the")
    report = dp.check(squares, nn.Embedding(4, 3, max_norm=9.0), torch.tensor([1, 2]))
    assert report.problems[-1].startswith("Training raises: max_norm")


class Packed(torch.Tensor):
    """A quantised weight, which has no ops."""

    @staticmethod
    def __new__(cls, codes):
        packed = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float64)
        packed.codes = codes
        return packed

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        assert op is torch.ops.aten.detach.default
        return Packed(args[0].codes)


@pytest.mark.cpu
def test_a_packed_frozen_weight_is_not_copied():
    net = nn.Linear(3, 2).double()
    net.scale = nn.Parameter(Packed(torch.tensor([2, 3])), requires_grad=False)
    x = torch.randn(5, 3).double()
    assert dp.check(lambda net, x: (net(x) * net.scale.codes).sin().sum(), net, x).ok


def test_a_bug_in_the_loss_is_raised_as_itself():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        dp.check(squares, nn.Linear(3, 2), torch.randn(5, 4))


def test_the_module_and_the_generator_are_left_alone():
    net, x = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout()), torch.randn(5, 3)
    before, generator = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    with torch.no_grad():
        assert dp.check(squares, net, x).ok
    assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert all(param.grad is None for param in net.parameters())
    assert torch.equal(torch.get_rng_state(), generator)


def test_the_report_prints_and_names_stay_text_in_html():
    net = nn.ModuleDict({"used": nn.Linear(3, 2), "<img src=x>": nn.Linear(3, 2, bias=False)})
    report = dp.check(lambda net, x: squares(net["used"], x), net, torch.randn(5, 3))
    lines = str(report).splitlines()
    assert lines[0] == "derivatives    ok"
    assert lines[-1] == "no gradient    <img src=x>.weight"
    assert "<img" not in report._repr_html_()
    assert "&lt;img src=x&gt;.weight" in report._repr_html_()
