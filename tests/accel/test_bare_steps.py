"""The later steps of a rollout run without the function mode, where the first had no use for it."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import diffparams as dp


def square(y, _):
    return y**2, y**2


def count_modes(y, _):
    return y.sin(), torch.tensor(torch._C._len_torch_function_stack())


def count_modes_with_a_branch(y, x):
    return count_modes(y, x) if x is None else None


def test_later_steps_run_bare_unless_it_is_off(monkeypatch):
    start = torch.ones(())
    counts, _ = dp.step_grads(count_modes, start, length=300)
    assert counts[0] > counts[1]
    assert counts[1:].unique().numel() == 1
    bare = dp.step_grads(square, start, length=30)

    monkeypatch.setenv("DIFFPARAMS_ACCELERATORS", "0")
    assert dp.step_grads(count_modes, start, length=3)[0].eq(counts[0]).all()
    assert_close(bare, dp.step_grads(square, start, length=30))


def test_a_step_with_a_branch_never_runs_bare():
    counts, _ = dp.step_grads(count_modes_with_a_branch, torch.ones(()), length=3)
    assert counts.unique().numel() == 1


def plain_lookup(ids, table):
    return table[ids]


def padded_lookup(ids, table):
    return F.embedding(ids, table, padding_idx=0)


LOOKUPS = [plain_lookup, padded_lookup]


@pytest.mark.parametrize(
    "step",
    [
        lambda y, t, ids, table: (y, LOOKUPS[t](ids, table).sum()),
        lambda y, t, ids, table: (y, (plain_lookup, padded_lookup)[t](ids, table).sum()),
    ],
)
def test_an_op_that_is_picked_by_an_index_gets_its_rule(step):
    args = torch.tensor([0, 1]), torch.ones(2, 1)
    _, (_, grads) = dp.step_grads(step, torch.ones(()), torch.arange(2), args=args, wrt="args")
    assert grads.flatten(1).tolist() == [[1, 1], [0, 1]]
