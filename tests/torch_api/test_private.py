"""Each private torch API does what `_torch/` assumes.

Inductor's entry points are pinned by the tests marked `inductor` in `tests/compile`.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.func import grad, jvp, vmap
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from diffparams._model import trees
from diffparams._torch import (
    absent_gradients,
    engine,
    faking,
    functorch,
    inductor,
    internals,
    kernels,
    legacy_vmap,
    private,
    versions,
)
from diffparams._torch.overrides import overriding

ONE = torch.ones(())


class Calls(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


class Double(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: 2 * x)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, g: 2 * g)


def test_transforms_are_counted():
    seen = []

    def look(x):
        seen.append(
            (functorch.transforms(), functorch.transforms_active(), functorch.innermost_level())
        )
        return x

    look(ONE)
    vmap(grad(grad(look)))(torch.ones(2))
    jvp(lambda x: jvp(look, (x,), (x,))[1], (ONE,), (ONE,))
    with forward_ad.dual_level():
        look(ONE)
    assert [entry[:2] for entry in seen] == [
        ((0, 0, 0), False),
        ((1, 2, 0), True),
        ((0, 0, 2), True),
        ((0, 0, 1), False),
    ]
    assert seen[0][2] < seen[2][2] < seen[1][2]


def test_a_batched_scalar_takes_writes_from_every_level():
    def write(x):
        zero = functorch.batched_scalar(x.device)
        assert functorch.is_abstract(zero)
        return zero.add_(x)

    x = torch.arange(6.0).view(2, 3)
    assert torch.equal(vmap(vmap(write))(x), x)
    assert not functorch.is_abstract(x)


def test_storage_and_version_are_seen_through_views_and_wrappers():
    x, seen = torch.ones(2, 2), []
    vmap(grad(lambda row: seen.append(functorch.storage_id(row[1:])) or row.sum()))(x)
    assert seen == [functorch.storage_id(x)] != [functorch.storage_id(x.clone())]
    x[0].add_(1)
    assert engine.version(x) == 1


def test_recording_and_values_are_seen_beneath_the_wrappers():
    seen = []

    def look(x):
        seen.append((functorch.needs_grad(x), functorch.on_plain(torch.Tensor.tolist, x)))
        return x

    vmap(look)(torch.ones(2))
    vmap(look)(torch.ones(2, requires_grad=True))
    grad(lambda x: vmap(look)(x).sum())(torch.ones(2))
    assert seen == [(False, [1, 1]), (True, [1, 1]), (True, [1, 1])]


def test_a_grad_level_reports_unused_inputs_and_nests():
    def slope(x):
        with functorch.grad_level() as level:
            used, unused = level.variable(x), level.variable(x)
            grads = torch.autograd.grad(
                used**3, (used, unused), create_graph=True, allow_unused=True
            )
            assert grads[1] is None
            return level.unwrap(grads[0])

    assert grad(slope)(2 * ONE) == 12


def test_nodes_are_numbered_in_order_and_name_their_function():
    x = torch.ones((), requires_grad=True)
    old, start, new = x.sin(), engine.next_node_number(), Double.apply(x)
    assert engine.node_number(old.grad_fn) < start <= engine.node_number(new.grad_fn)
    assert engine.custom_function_of(new.grad_fn) is Double
    assert engine.custom_function_of(old.grad_fn) is None


def test_a_backward_pass_tells_its_options():
    x, seen = torch.ones(2, requires_grad=True), []
    y = x.sin()
    y.register_hook(lambda _: seen.append((engine.graph_is_retained(), functorch.in_legacy_vmap())))
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True, retain_graph=True)
    y.sum().backward()
    assert seen == [(True, True), (False, False)]


@pytest.mark.parametrize("how", ["paused", "cancelled", "under grad"])
def test_a_checkpoint_can_be_made_to_save_its_tensors(how):
    runs = []

    def block(x):
        runs.append(engine.checkpointing())
        if how == "cancelled":
            engine.cancel_checkpoint()
            return x.exp()
        with engine.without_checkpointing():
            return x.exp()

    def loss(x):
        with engine.allowing_checkpoints():
            return checkpoint(block, x, use_reentrant=False)

    x = torch.zeros((), requires_grad=True)
    slope = grad(loss)(x) if how == "under grad" else torch.autograd.grad(loss(x), x)[0]
    assert (slope, runs, engine.checkpointing()) == (1, [True], False)


@pytest.mark.cpu
def test_global_modes_are_read_and_suspended(form):
    x = torch.ones(2, 2)
    assert not engine.any_autocast()
    assert internals.default_device() in (None, x.device)
    with torch.autocast("cpu"):
        with engine.without_autocast():
            assert (x @ x).dtype == torch.float32
        assert (x @ x).dtype == torch.bfloat16
    with torch.device("meta"):
        assert internals.default_device() == torch.device("meta")
    with forward_ad.dual_level(), functorch.forward_grad(False):
        assert forward_ad.unpack_dual(2 * forward_ad.make_dual(x, x)).tangent is None


@pytest.mark.cpu
def test_a_function_mode_sees_the_ops_that_rules_are_keyed_on():
    layer, x = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), torch.ones(1, 2)
    with Calls() as calls, torch.no_grad():
        assert internals.function_modes() == [calls]
        layer(x)
        vmap(Double.apply)(x)
        internals.see_through(F.softsign)(x)
    expected = {internals.WEIGHT_NORM, functorch.CUSTOM_FUNCTION_CALL, engine.SET_GRAD_ENABLED}
    assert expected | {torch.Tensor.abs} <= set(calls.seen)
    assert F.softsign not in calls.seen


def test_module_and_optimiser_internals():
    net = nn.BatchNorm2d(1)
    assert type(net).forward is internals.BatchNorm.forward
    assert internals.is_compiled_wrapper(torch.compile(net))
    assert not internals.is_compiled_wrapper(net)
    optimizer = torch.optim.SGD(net.parameters())
    assert not internals.has_step_hooks(optimizer)
    optimizer.register_step_post_hook(print)
    assert internals.has_step_hooks(optimizer)


def test_tangents_can_be_stopped_where_a_mode_sees_no_grad():
    with Calls() as calls, torch.no_grad():
        pass
    assert calls.seen == [engine.SET_GRAD_ENABLED] * 2
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(ONE, ONE)
        with functorch.forward_grad(True):
            functorch.set_forward_grad(False)
            stopped = 2 * dual
        assert forward_ad.unpack_dual(stopped).tangent is None
        assert forward_ad.unpack_dual(2 * dual).tangent == 2


def test_a_hook_can_ask_about_the_running_backward_pass():
    x, w = torch.ones(2, 2).unbind()
    y, seen = x.requires_grad_() * w.requires_grad_(), []
    node = torch.autograd.graph.get_gradient_edge(w).node

    def look(_):
        assert engine.running_node() is y.grad_fn
        facts = engine.will_run(node), engine.graph_is_retained()
        seen.append((engine.backward_pass_id(), facts))

    y.register_hook(look)
    torch.autograd.grad(y.sum(), x, retain_graph=True)
    torch.autograd.grad(y.sum(), w, retain_graph=True)
    y.sum().backward()
    assert list(dict(seen).values()) == [(False, True), (True, True), (True, False)]
    assert engine.running_node() is None
    assert (engine.view_base(y[0]) is y, engine.view_base(y)) == (True, None)


def test_a_modules_call_can_be_overridden_and_found_on_the_stack():
    net, running = nn.Sequential(nn.Identity()), []
    net[0].register_forward_hook(lambda *_: running.extend(internals.running_modules()))
    internals.set_call_override(net, lambda x: 2 * internals.plain_call(net)(x))
    assert net(ONE) == 2
    assert running == [net[0], net]
    internals.set_call_override(net, None)
    assert (net(ONE), internals.call_override(net)) == (1, None)


def test_a_graph_is_recorded_on_distinct_stand_ins():
    x, nodes = torch.ones(2, 3).T, []
    a, b = faking.stand_ins([x, x])
    assert faking.is_fake(a)
    assert (a is b, a.stride()) == (False, (2, 1))
    assert faking.strided_stand_ins([faking.TensorLayout.of(x)])[0].stride() == x.stride()

    def fn(a, b):
        assert faking.is_literal(torch.tensor(2.0))
        assert not faking.is_literal(faking.without_value(torch.tensor(2.0)))
        assert faking.is_mutating(torch.ops.aten.add_.Tensor)
        nodes.append(faking.node_of(a.t()))
        return F.silu(a - b)

    graph = faking.record_graph(fn, [a, b], inductor.inductor_decompositions())
    assert torch.allclose(graph(x, 0 * x), F.silu(x))
    assert "silu" not in graph.code
    assert faking.is_view(nodes[0].target)
    assert faking.fake_value(nodes[0]).shape == (2, 3)


def test_batching_and_conditions_are_seen_through_vmap():
    def look(x):
        assert functorch.is_batched(x)
        assert not functorch.is_batched(ONE)
        assert functorch.unbatched(x).requires_grad
        functorch.assert_all(x >= 0, "negative")
        return x * bool(functorch.IS_ALL_TRUE(x > 0))

    assert vmap(look)(torch.tensor([1.0, 0.0], requires_grad=True)).tolist() == [0, 0]
    with pytest.raises(RuntimeError, match="negative"):
        vmap(look)(torch.tensor([1.0, -1.0], requires_grad=True))


def test_a_tensor_of_the_innermost_grad_level_can_be_watched():
    def slope(weight):
        with pytest.raises(RuntimeError, match="captured"):
            functorch.require_grad_on_level(ONE)
        x = functorch.require_grad_on_level(ONE.clone())
        return torch.autograd.grad(3 * weight * x, x, create_graph=True)[0]

    assert grad(slope)(ONE) == 3


def test_an_encoder_in_eval_mode_asks_whether_its_mask_fits_a_nested_tensor():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 2, 2, batch_first=True), 1)
    with Calls() as calls:
        encoder.eval()(torch.ones(1, 2, 2), src_key_padding_mask=torch.tensor([[False, True]]))
    assert internals.MASK_FITS_NESTED_TENSOR in calls.seen


def test_a_compiled_function_can_be_made_to_run_its_original():
    compiled = torch.compile(lambda x: 2 * x, backend=lambda *_: pytest.fail("it was compiled"))
    with overriding:
        assert compiled(ONE) == 2
    with overriding, internals.tracing_through_compiled_functions():
        assert faking.record_graph(compiled, faking.stand_ins([ONE]))(ONE) == 2


@pytest.fixture(params=["private", "public"])
def form(request, monkeypatch):
    """On a torch that CI has not seen, the public forms run."""
    if request.param == "public":
        monkeypatch.setattr(versions, "RUNNING", "2.99")
    private.trusted.cache_clear()
    yield
    private.trusted.cache_clear()


def test_the_public_vjp_gives_a_grad_level():
    def slopes(variables):
        grads = torch.autograd.grad(
            variables[0] ** 3, variables, None, True, True, allow_unused=True
        )
        return dict(zip(("used", "unused"), grads, strict=True))

    def slope(x):
        found = functorch.through_vjp(slopes, [x, x], trees.map_tensors)
        assert found["unused"] is None
        return found["used"]

    x = torch.tensor([1.0, 2.0])
    assert (vmap(slope)(x).tolist(), vmap(grad(slope))(x).tolist()) == ([3, 12], [6, 12])


def test_lazy_values_are_written_out():
    x, z = torch.ones(1, requires_grad=True), torch.tensor([1 + 2j])
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    for lazy, value in [(zeros, 0), (z.conj().imag, -2), (z.conj(), 1 - 2j)]:
        plain = internals.written_out(lazy)
        assert plain is not lazy
        assert lazy.new_empty(0).set_(plain.untyped_storage()).item() == value
    assert internals.written_out(z) is z


def test_the_older_vmap_can_be_unwrapped_and_left():
    def hook(grad):
        level = legacy_vmap.level_of([None, grad])
        (plain,), axes = legacy_vmap.unwrapped([grad], level)
        with legacy_vmap.suspended():
            seen.append((plain.shape, axes, functorch.in_legacy_vmap(), torch.rand(1).shape))
        return legacy_vmap.wrapped(2 * plain, level)

    x, seeds, seen = torch.ones(2, requires_grad=True), torch.randn(3, 2), []
    (y := x.clone()).register_hook(hook)
    assert torch.equal(torch.autograd.grad(y, x, seeds, is_grads_batched=True)[0], 2 * seeds)
    assert seen == [((3, 2), [0], False, (1,))]


def test_a_node_tells_whether_its_saved_tensors_are_freed():
    x = torch.ones(2, requires_grad=True)
    saving, bare = x.exp(), x + 1
    (saving + bare).sum().backward(retain_graph=True)
    assert not engine.is_freed(saving.grad_fn)
    (saving + bare).sum().backward()
    assert engine.is_freed(saving.grad_fn)
    assert not engine.is_freed(bare.grad_fn)


def test_a_buffer_of_none_is_listed():
    norm = torch.nn.BatchNorm1d(2)
    norm.running_var = None
    assert internals.empty_buffers(norm) == ["running_var"]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
def test_torch_says_whether_onednn_takes_bfloat16():
    assert kernels.has_onednn_bfloat16() is torch.ops.mkldnn._is_mkldnn_bf16_supported()


def test_what_torch_compile_notes_on_a_parameter_is_no_users_attribute():
    net = torch.nn.Linear(2, 2)
    net.weight.no_decay = True
    torch.compile(lambda x: net(x), backend="eager")(torch.ones(2))
    assert internals.users_attributes(net.weight) == {"no_decay": True}


@pytest.mark.parametrize("materializes", [True, False])
def test_a_withheld_gradient_shows_whether_a_function_gets_zeros(materializes):
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(materializes)
            return 2 * x, 3 * x

        @staticmethod
        def backward(ctx, first, second):
            return 2 * first + 3 * second

    def withhold(grads):
        return absent_gradients.probe(node, grads, 1, lambda zeros: seen.append(zeros) or grads)

    x, seen = torch.ones((), requires_grad=True), []
    first, second = Pair.apply(x)
    node = first.grad_fn
    assert absent_gradients.can_probe(node)
    node.register_prehook(withhold)
    assert torch.autograd.grad(first + second, x) == (5,)
    absent_gradients.check_probe_ended(node)
    assert seen == [materializes]


def test_the_engine_runs_hooks_fills_grads_and_checks_shapes():
    leaf = torch.ones(2, requires_grad=True)
    leaf.register_hook(lambda grad: 10 * grad)
    engine.backward([leaf, 2 * leaf], [torch.ones(2), torch.ones(2)])
    assert leaf.grad.tolist() == [30, 30]
    with pytest.raises(RuntimeError, match="shape"):
        engine.backward([leaf], [torch.ones(3)])


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_a_vmap_level_does_what_the_public_vmap_does(randomness):
    def one(x, y):
        return [torch.nn.functional.mse_loss(x, y), torch.ones(2), torch.rand(())]

    x, y = torch.randn(3, 2, requires_grad=True), torch.randn(3, 2)
    torch.manual_seed(0)
    expected = torch.func.vmap(one, randomness=randomness)(x, y)
    torch.manual_seed(0)
    with functorch.vmap_level(3, randomness) as level:
        found = [level.unwrap(output) for output in one(level.wrap(x), level.wrap(y))]
    torch.testing.assert_close(found, expected)
    assert found[0].requires_grad
    with pytest.raises(ZeroDivisionError), functorch.vmap_level(3, randomness):
        raise ZeroDivisionError
    assert not functorch.transforms_active()


def test_the_variables_of_a_vjp_that_has_returned_are_known():
    seen = []

    def note(x):
        seen.append(x)
        assert functorch.is_wrapped(x)
        assert not functorch.is_of_finished_vjp(x)
        return x * 2

    torch.func.vjp(note, ONE)
    assert functorch.is_of_finished_vjp(seen[0])
    assert not functorch.is_wrapped(ONE)
    assert not functorch.is_of_finished_vjp(ONE)
