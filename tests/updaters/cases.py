"""Every optimiser with every flag, and a small problem to run them on."""

import pytest
import torch
from torch import nn

import diffparams as dp

ADAM = {"lr": 0.05, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}

# For each optimiser: a value for every continuous hyperparameter, then the flags to try with them.
TABLE = {
    "SGD": (
        {"lr": 0.05, "momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1},
        [{"maximize": True}, {"nesterov": True, "dampening": 0}, {"momentum": 0, "dampening": 0}],
    ),
    "Adam": (ADAM, [{"maximize": True}, {"amsgrad": True}, {"decoupled_weight_decay": True}]),
    "AdamW": (ADAM, [{"maximize": True}, {"amsgrad": True}]),
    "Adamax": (ADAM, [{"maximize": True}]),
    "NAdam": (
        ADAM | {"momentum_decay": 0.2},
        [{"maximize": True}, {"decoupled_weight_decay": True}],
    ),
    "RAdam": (ADAM, [{"maximize": True}, {"decoupled_weight_decay": True}]),
    "RMSprop": (
        {"lr": 0.02, "alpha": 0.8, "eps": 1e-3, "weight_decay": 0.1, "momentum": 0.5},
        [{"maximize": True}, {"centered": True}, {"momentum": 0}],
    ),
    "Adagrad": (
        {
            "lr": 0.1,
            "lr_decay": 0.1,
            "weight_decay": 0.1,
            "initial_accumulator_value": 0.5,
            "eps": 1e-3,
        },
        [{"maximize": True}],
    ),
    "Adadelta": ({"lr": 0.5, "rho": 0.8, "eps": 1e-2, "weight_decay": 0.1}, [{"maximize": True}]),
    "ASGD": (
        {"lr": 0.05, "lambd": 0.3, "alpha": 0.6, "t0": 1.5, "weight_decay": 0.1},
        [{"maximize": True}],
    ),
    "Rprop": ({"lr": 0.05, "etas": (0.4, 1.3), "step_sizes": (0.015, 0.07)}, [{"maximize": True}]),
    "Adafactor": (
        {"lr": 0.45, "beta2_decay": -0.6, "eps": (0.7, 0.9), "d": 1.1, "weight_decay": 0.1},
        [{"maximize": True, "lr": 0.05}, {"eps": (None, 1e-3)}],
    ),
    "Muon": (
        {
            "lr": 0.02,
            "weight_decay": 0.2,
            "momentum": 0.8,
            "ns_coefficients": (3.0, -3.2, 1.2),
            "eps": 1e-3,
        },
        [
            {"nesterov": False},
            {"ns_steps": 1},
            {"eps": 50.0},
            {"adjust_lr_fn": "original"},
            {"adjust_lr_fn": "match_rms_adamw"},
        ],
    ),
}
CASES = [
    pytest.param(name, hypers | flags, id="-".join([name, *flags]))
    for name, (hypers, variants) in TABLE.items()
    for flags in [{}, *variants]
]
DEFAULTS = [pytest.param(name, {}, id=f"{name}-defaults") for name in TABLE]
FULL = [pytest.param(name, hypers, id=name) for name, (hypers, _) in TABLE.items()]


def ours(name, options):
    return getattr(dp.updaters, name)(**options)


def theirs(name, params, options):
    return getattr(torch.optim, name)(params, **options)


def weights(name="", dtype=None):
    """A wide and a tall matrix and, but for Muon, tensors of the other ranks."""
    shapes = {"a.wide": (2, 3), "a.tall": (4, 2), "vector": (3,), "scalar": (), "cube": (2, 3, 2)}
    rng = torch.Generator(torch.get_default_device()).manual_seed(0)
    return {
        key: torch.randn(shape, generator=rng, dtype=dtype)
        for key, shape in shapes.items()
        if name != "Muon" or len(shape) == 2
    }


def slope(param, time):
    """A gradient that depends on the weights, and changes in sign and size over time."""
    return (param + time).sin() * (1 + time % 3)


def run(updater, params, times, state=None):
    state = updater.init(params) if state is None else state
    for time in times:
        grads = {name: slope(param, time) for name, param in params.items()}
        params, state = updater.update(grads, state, params)
    return params, state


def run_torch(optimizer, params, times, scheduler=None):
    for time in times:
        for param in params.values():
            param.grad = slope(param.detach(), time)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return {name: param.detach().clone() for name, param in params.items()}


def module(params):
    """A module whose parameters are copies of `params`, with their names."""
    net = nn.Module()
    net.a = nn.Module()
    for name, value in params.items():
        owner, _, last = name.rpartition(".")
        setattr(net.get_submodule(owner), last, nn.Parameter(value.clone()))
    return net


def loss(net, time):
    """Its gradient is `slope`."""
    return sum((-(p + time).cos() * (1 + time % 3)).sum() for p in net.parameters())


def as_tensors(options, make):
    """`options` with `make(value)` for each float, and a list of the new tensors."""
    made = []

    def convert(value):
        if isinstance(value, tuple):
            return tuple(map(convert, value))
        if not isinstance(value, float):
            return value
        made.append(make(torch.tensor(value)))
        return made[-1]

    return {key: convert(value) for key, value in options.items()}, made


def score(params):
    return sum(param.cos().sum() for param in params.values())


def assert_same(actual, expected, tolerance=1e-10):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
