"""What the cached copy of a module counts on in torch."""

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

from diffparams._torch import engine, modules


def test_a_module_keeps_its_state_in_the_named_tables():
    net = nn.Sequential(nn.BatchNorm1d(1))
    net.register_buffer("cache", torch.zeros(1), persistent=False)
    handle = net.register_forward_hook(print)
    state = vars(net)
    assert list(vars(net[0])[modules.PARAMETERS]) == ["weight", "bias"]
    assert list(state[modules.BUFFERS]) == ["cache"]
    assert state[modules.CHILDREN] == {"0": net[0]}
    assert state[modules.NON_PERSISTENT] == {"cache"}
    assert any(handle.id in state[name] for name in modules.HOOKS)
    assert getattr(net, modules.COMPILED_CALL) is None


def test_functional_call_fills_empty_slots_and_reports_assigned_buffers():
    class Assigns(nn.Module):
        def forward(self):
            self.total = self.weight + 1

    net = Assigns()
    net.register_parameter("weight", None)
    net.register_buffer("total", None)
    tensors = {"weight": torch.ones(()), "total": None}
    torch.func.functional_call(net, tensors, (), tie_weights=False)
    assert tensors["total"] == 2
    assert net.weight is None
    assert net.total is None


def test_a_block_can_have_a_parametrization_cache_of_its_own():
    net = parametrizations.weight_norm(nn.Linear(2, 2))
    with parametrize.cached():
        outer = net.weight
        with modules.separate_parametrization_cache():
            assert net.weight is not outer
        assert net.weight is outer


def test_only_the_hooks_of_checkpoints_are_lifted():
    seen = []

    def look(x):
        with engine.without_checkpointing():
            seen.append(engine.has_saved_tensor_hooks())
        seen.append(engine.checkpointing())
        return x

    def nested(x):
        return checkpoint(look, x, use_reentrant=False)

    x = torch.ones(1, requires_grad=True)
    checkpoint(nested, x, use_reentrant=False)
    with saved_tensors_hooks(torch.clone, torch.clone):
        look(x)
    assert seen == [False, True, True, False]
