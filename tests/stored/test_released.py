"""What a release stored opens whole, and goes on as it did there."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import diffparams as dp
from tests.stored import cases, later_cases

pytestmark = pytest.mark.cpu


@pytest.fixture
def stored():
    return torch.load(Path(__file__).with_name("released.pt"), weights_only=True)


def test_a_models_state_dict(stored):
    net, own = cases.network(), stored["model"]
    net.load_state_dict(own["state_dict"])
    assert_close(dp.functional(net).state_dict(), own["state_dict"])
    assert_close(cases.loss(net), own["loss"])


@pytest.mark.parametrize("name", cases.UPDATERS)
def test_an_updater_and_its_state(stored, name):
    updater, own = cases.UPDATERS[name]().double(), stored[name]
    updater.load_state_dict(own["state_dict"])
    assert_close(cases.updated(updater, own["state"], own["params"]), own["next"])


@pytest.mark.parametrize("name", cases.OPTIMISERS)
def test_an_optimisers_state_dict(stored, name):
    net, own = cases.network(), stored[name]
    optimizer = cases.OPTIMISERS[name](net)
    net.load_state_dict(own["net"])
    optimizer.load_state_dict(own["state_dict"])
    cases.step(net, optimizer)
    assert_close(net.state_dict(), own["next"])


@pytest.fixture
def stored_later():
    return torch.load(Path(__file__).with_name("celo_and_sketch.pt"), weights_only=True)


def test_celos_weights_and_its_state(stored_later):
    celo, stored = dp.updaters.Celo().double(), stored_later["celo"]
    celo.load_state_dict(stored["state_dict"])
    assert_close(cases.updated(celo, stored["state"], stored["params"]), stored["next"])


@pytest.mark.parametrize("name", later_cases.SKETCHES)
def test_a_sketch_has_the_same_map(stored_later, name):
    assert_close(later_cases.sketched(later_cases.SKETCHES[name]), stored_later["sketches"][name])
