"""Steps that run without the function mode."""

import pytest
import torch
from torch.testing import assert_close

import diffparams as dp
from diffparams._loops import bare_steps
from diffparams._loops.bare_steps import rollouts
from diffparams._loops.bare_steps.rollouts import repeats_its_ops
from diffparams._loops.forward_rules import ForwardRules
from diffparams._utils.accelerators import BARE_STEPS


def square(y, _):
    return y**2, y**2


def test_only_code_without_choices_counts_as_repeating_its_ops():
    ops = [torch.sin, torch.cos]
    assert repeats_its_ops(square)
    assert repeats_its_ops(lambda y, x: square(y, x))
    assert not repeats_its_ops(lambda y, t: y if t else -y)
    assert not repeats_its_ops(lambda y, t: ops[t](y))
    assert not repeats_its_ops(lambda y, t: (torch.sin, torch.cos)[t](y))


def test_later_steps_run_bare_unless_it_is_off(monkeypatch):
    assert BARE_STEPS.get()
    ops, seen = [], ForwardRules.__torch_function__
    monkeypatch.setattr(
        ForwardRules, "__torch_function__", lambda *args: ops.append(args[1]) or seen(*args)
    )
    found = dp.step_grads(square, torch.ones(()), length=30)
    assert torch.Tensor.__pow__ not in ops
    monkeypatch.setenv("DIFFPARAMS_ACCELERATORS", "0")
    assert_close(found, dp.step_grads(square, torch.ones(()), length=30))
    assert ops.count(torch.Tensor.__pow__) == 60


def test_a_faulty_analysis_leaves_the_rules_on(monkeypatch):
    monkeypatch.setattr(rollouts, "repeats_its_ops", lambda _: 1 / 0)
    with pytest.warns(UserWarning, match="bare_steps failed.*ZeroDivisionError"):
        assert dp.step_grads(square, torch.ones(()), length=3)[1].tolist() == [2, 4, 8]


def test_the_first_check_needs_no_forward_mode_and_notices_a_wrong_step(monkeypatch):
    with torch.autograd.forward_ad.dual_level():
        assert bare_steps.agrees()
    monkeypatch.setattr(rollouts, "take_step", lambda _, like, *rest: [like])
    assert not bare_steps.agrees()
