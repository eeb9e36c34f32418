"""The switch, on packages that the tests make up."""

import importlib.machinery
import sys
import types

import pytest
import torch

from diffparams._compile.accelerator import CPU_LOOP, Accelerator, state
from diffparams._torch import versions
from diffparams._utils import accelerators


@pytest.fixture
def made(monkeypatch):
    def make(**members):
        package = types.ModuleType("diffparams._compile.native.made_up")
        package.__spec__ = importlib.machinery.ModuleSpec(package.__name__, None)
        vars(package).update(**members)
        monkeypatch.setitem(sys.modules, package.__name__, package)
        return Accelerator("made_up")

    return make


def test_the_variable_turns_it_off_and_on_and_changes_the_state(made, monkeypatch):
    accelerator, before = made(), state()
    assert accelerator.get()
    monkeypatch.setenv("DIFFPARAMS_ACCELERATORS", "0")
    assert (accelerator.get(), accelerators.obstacle()) == (None, "DIFFPARAMS_ACCELERATORS is 0")
    assert state() != before
    monkeypatch.setenv("DIFFPARAMS_ACCELERATORS", "off")
    with pytest.raises(ValueError, match="must be '0' or '1', not 'off'"):
        accelerator.get()
    monkeypatch.delenv("DIFFPARAMS_ACCELERATORS")
    assert accelerator.get()
    assert state() == before


def test_it_is_not_even_loaded_on_an_untested_torch(made, monkeypatch):
    monkeypatch.setattr(versions, "RUNNING", "2.99")
    accelerator = made(agrees=lambda: pytest.fail("it was loaded"))
    assert accelerator.get() is None
    assert "torch 2.99" in accelerators.obstacle()


def test_one_that_is_missing_or_unavailable_is_off_without_a_warning(made, monkeypatch):
    assert Accelerator("missing").get() is None
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        package = made().get()
    assert package is None


@pytest.mark.parametrize(
    ("agrees", "words"),
    [(lambda: False, "not that of the plain path"), (lambda: 1 / 0, "ZeroDivisionError")],
)
def test_one_that_disagrees_or_raises_warns_once_and_stays_off(made, agrees, words):
    accelerator = made(agrees=agrees)
    with pytest.warns(UserWarning, match=f"made_up failed.*{words}.*The fault is ours"):
        assert accelerator.get() is None
    assert accelerator.get() is None
    assert words in accelerator.failure


def test_it_is_compared_once_and_outside_the_callers_modes(made):
    modes = []
    accelerator = made(agrees=lambda: modes.append(torch.is_grad_enabled()) or True)
    with torch.no_grad():
        assert accelerator.get() is accelerator.get() is not None
    assert modes == [True]


def test_an_attempt_that_fails_gives_the_plain_result_from_then_on(made):
    accelerator = made()
    assert accelerator.attempt(lambda: "fast", lambda: "plain") == "fast"
    with pytest.warns(UserWarning, match="made_up failed.*ZeroDivisionError"):
        assert accelerator.attempt(lambda: 1 / 0, lambda: "plain") == "plain"
    assert accelerator.attempt(lambda: "fast", lambda: "plain") == "plain"
    assert accelerator.get() is None


def test_an_error_of_the_callers_arrives_alone_and_leaves_it_on(made):
    accelerator = made()
    with pytest.raises(KeyError) as caught:
        accelerator.attempt(lambda: 1 / 0, lambda: {}["typo"])
    assert caught.value.__context__ is None
    assert accelerator.get()


def test_a_failure_changes_the_state():
    before = state()
    with pytest.warns(UserWarning, match="cpu_loop failed"):
        CPU_LOOP.fail("a test")
    assert state() != before
