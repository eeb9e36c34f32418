import itertools

import pytest
import torch
from torch import nn

import diffparams as dp
from diffparams.updaters import LSTM, MLP, SGD, Adam, Clip, Coordinatewise, MetaSGD
from tests.updaters.cases import TABLE, ours, run

U = dp.updaters
PARAMS = {"fc.weight": torch.ones(2, 3), "out.weight": torch.ones(1, 2)}
EVERY = {name: lambda name=name: ours(name, TABLE[name][0]) for name in TABLE} | {
    "Clip": lambda: Clip(Adam(), 1.0),
    "MetaSGD": lambda: MetaSGD(PARAMS),
    "Coordinatewise": lambda: Coordinatewise(nn.Linear(1, 1)),
    "LSTM": LSTM,
    "MLP": MLP,
}


@pytest.mark.parametrize("make", EVERY.values(), ids=EVERY)
def test_missing_extra_and_misshapen_gradients_are_named(make):
    updater = make()
    for grads, message in [
        ({"fc.weight": torch.ones(2, 3)}, "no entry for the parameter 'out.weight'"),
        (PARAMS | {"fc.wieght": torch.ones(2, 3)}, "'fc.wieght'.*Did you mean 'fc.weight'"),
        (PARAMS | {"fc.weight": torch.ones(3)}, r"'fc.weight' with shape \(3,\)"),
        (PARAMS | {"fc.weight": None}, "'fc.weight' is a NoneType"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            updater.update(grads, updater.init(PARAMS), PARAMS)


def test_the_state_of_another_updater_is_refused_by_the_parameters_name():
    names = ("SGD", "Adam", "NAdam", "Adafactor", "MetaSGD", "Coordinatewise", "LSTM", "MLP")
    updaters = [EVERY[name]() for name in names] + [SGD(lambda step: 0.1)]
    for updater, other in itertools.permutations(updaters, 2):
        with pytest.raises(ValueError, match="'fc.weight'"):
            updater.update(PARAMS, other.init(PARAMS), PARAMS)
    for updater in updaters:
        with pytest.raises(TypeError, match="'fc.weight'"):
            updater.update(PARAMS, (), PARAMS)
    with pytest.raises(ValueError, match="LSTM of another size"):
        LSTM(3).update(PARAMS, LSTM(4).init(PARAMS), PARAMS)


@pytest.mark.parametrize("name", [name for name in EVERY if name != "MetaSGD"])
def test_the_state_of_another_model_is_refused_by_the_parameters_name(name):
    updater = EVERY[name]()
    for other in ({"out.weight": torch.ones(1, 2)}, PARAMS | {"fc.weight": torch.ones(3, 2)}):
        with pytest.raises(ValueError, match="'fc.weight'"):
            updater.update(PARAMS, updater.init(other), PARAMS)


def rates(value):
    return {"fc.weight": value, "out.weight": 0.1}


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: SGD(-0.1), ValueError, "lr must be at least 0"),
        (lambda: SGD(float("nan")), ValueError, "lr must be at least 0"),
        (lambda: SGD("0.1"), TypeError, "lr must be a number"),
        (lambda: SGD(nn.Linear(1, 1).parameters()), TypeError, "not generator"),
        (lambda: SGD(torch.ones(3)), ValueError, "0-d tensor.*stack"),
        (lambda: SGD(momentun=0.9), TypeError, "no argument 'momentun'"),
        (lambda: SGD(nesterov=True), ValueError, "needs a momentum"),
        (lambda: SGD(momentum=rates(0), nesterov=True), ValueError, "needs a momentum"),
        (lambda: SGD(maximize="no"), ValueError, "True or False"),
        (lambda: SGD({"fc.weight": 0.1}), ValueError, "lr has no entry.*'out.weight'"),
        (lambda: SGD(rates(0.1) | {"fc.wieght": 1}), ValueError, "lr has 'fc.wieght'"),
        (lambda: SGD({0: 0.1}), TypeError, "keyed by parameter names"),
        (lambda: SGD(rates(-1)), ValueError, r"lr\['fc.weight'\] must be at least 0"),
        (lambda: SGD(rates(torch.ones(2))), ValueError, r"lr\['fc.weight'\].*broadcast"),
        (lambda: SGD(rates(torch.ones(1, 2, 3))), ValueError, "broadcast"),
        (lambda: SGD(lambda step: torch.ones(3)), ValueError, "schedule of lr.*0-d"),
        (lambda: SGD(lambda step: None), TypeError, "schedule of lr"),
        (lambda: Adam(betas=(0.9, 1.0)), ValueError, r"beta2 must be in \[0, 1\)"),
        (lambda: Adam(betas=0.9), ValueError, r"tuple \(beta1, beta2\)"),
        (lambda: U.ASGD(rates(torch.ones(2, 3))), ValueError, "0-d"),
        (lambda: U.Rprop(lambda step: 0.1), TypeError, "first state"),
        (lambda: U.Muon(adjust_lr_fn="rms"), ValueError, "adjust_lr_fn must be one of"),
        (lambda: Clip(torch.optim.SGD, 1.0), TypeError, "inner must be an Updater"),
        (lambda: Clip(SGD(), -1.0), ValueError, "max_norm"),
        (lambda: LSTM(0), ValueError, "hidden_size"),
        (lambda: MLP(decays=(1.0,)), ValueError, "decays"),
        (lambda: Coordinatewise(nn.Linear(1, 2)), ValueError, r"\(8, 1\), not \(8, 2\)"),
        (lambda: Coordinatewise(nn.LSTMCell(1, 1)), ValueError, "needs a method init"),
    ],
)
def test_bad_options_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        run(make(), PARAMS, [0])


def test_matrix_rules_name_the_parameter_that_they_cannot_update():
    with pytest.raises(ValueError, match="'bias'.*None"):
        U.Muon().init({"bias": torch.ones(3)})
    with pytest.raises(TypeError, match="complex parameter 'z'"):
        U.Adafactor().init({"z": torch.ones(3, dtype=torch.complex64)})


def test_the_switches_of_torch_optim_change_nothing():
    assert repr(Adam(foreach=True, fused=False, capturable=True, differentiable=True)) == repr(
        Adam()
    )
