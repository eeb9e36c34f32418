"""The private parts by which we see calls that pass no function mode, and step aside from ours."""

import pytest
import torch
from torch.testing import assert_close

from diffparams._ops import Rewrites
from diffparams._torch import calls, engine, faking, functorch, internals, samples

pytestmark = pytest.mark.cpu


def test_function_nodes_and_scripted_calls_are_replaced_only_inside_a_call():
    owners = torch.autograd.function.BackwardCFunction, torch.jit.ScriptFunction
    before = [dict(vars(owner)) for owner in owners]
    with Rewrites(2).applied():
        assert all(vars(owner) != old for owner, old in zip(owners, before, strict=True))
    assert [dict(vars(owner)) for owner in owners] == before


def test_a_scripted_function_knows_its_source():
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    assert calls.source_of(torch.jit.script(double)) is double


def test_ops_give_their_names_and_what_they_write():
    aten = torch.ops.aten
    assert calls.operator_name(aten.add) == calls.operator_name(aten.add.Scalar) == ("aten", "add")
    assert calls.operator_name(torch.ops.higher_order.cond) == ("higher_order", "cond")
    assert calls.operator_name(torch.add) is None
    assert faking.written_arguments(aten.exp.out) == ((1, "out"),)


def test_code_that_steps_aside_sees_the_first_client_in_plain_torch():
    seen, x = [], torch.arange(6.0).view(3, 2)

    def one(row):
        with Rewrites(1).applied(), functorch.aside():
            seen.extend([samples.sample_at(row, 0), functorch.transforms_active()])
            seen.append(internals.function_modes())
        assert functorch.is_on_a_grad_level(row)
        return row.sum()

    torch.func.vmap(torch.func.grad(one), in_dims=1)(x)
    assert_close(seen[0], x[:, 0])
    assert seen[1:] == [False, []]


def test_a_function_s_node_is_foreign_and_a_module_lists_its_backward_hooks():
    net = torch.nn.Linear(1, 1)
    net.register_full_backward_hook(print)
    assert [list(table.values()) for table in internals.backward_hooks(net)] == [[], [print]]
    assert engine.is_foreign(net(torch.ones(1)).grad_fn)
    assert not engine.is_foreign(net.weight.sin().grad_fn)


def test_a_stand_in_can_pose_as_a_parameter():
    (fake,) = faking.stand_ins([torch.ones(1)])
    assert faking.pose_as(fake, torch.nn.Parameter)
    assert isinstance(fake, torch.nn.Parameter)
