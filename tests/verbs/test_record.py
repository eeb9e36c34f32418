"""`record=True` gives the norms of a plain autograd loop, and changes nothing else."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import diffparams as dp
from diffparams.methods import Checkpoint, Forward, Implicit, Reverse, Truncate

FIELDS = ("grad_norm", "update_norm", "weight_norm", "sensitivity")
LR, MOMENTUM = 0.1, 0.5


def loss(net, batch):
    return F.mse_loss(net(batch[0]), batch[1])


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()


def batch(*shape):
    return torch.randn(*shape, 3).double(), torch.randn(*shape, 2).double()


def rows(batches):
    return list(zip(*batches, strict=True))


def sgd(lr=LR):
    return dp.updaters.SGD(lr, momentum=MOMENTUM)


def plain_record(net, batches, query, *, share=1.0, first_order=False, cut=None):
    """The four norms by plain autograd, for `share` times the query loss after the steps."""

    def plain_loss(weights, batch):
        return loss(lambda x: torch.func.functional_call(net, weights, (x,)), batch)

    weights = {name: p.detach().requires_grad_() for name, p in net.named_parameters()}
    velocity = {name: torch.zeros_like(p) for name, p in weights.items()}
    seen = {field: [] for field in FIELDS}
    for time, step_batch in enumerate(batches):
        if time == cut:
            weights = {name: w.detach().requires_grad_() for name, w in weights.items()}
            velocity = {name: v.detach() for name, v in velocity.items()}
        value = plain_loss(weights, step_batch)
        grads = torch.autograd.grad(value, list(weights.values()), create_graph=not first_order)
        grads = dict(zip(weights, grads, strict=True))
        velocity = {name: MOMENTUM * velocity[name] + grads[name] for name in weights}
        seen["grad_norm"].append(grads)
        seen["update_norm"].append({name: LR * v for name, v in velocity.items()})
        seen["weight_norm"].append(weights)
        weights = {name: w - LR * velocity[name] for name, w in weights.items()}

    outer = share * plain_loss(weights, query)
    for earlier in seen["weight_norm"]:
        options = {"retain_graph": True, "materialize_grads": True}
        seen["sensitivity"].append(torch.autograd.grad(outer, earlier, **options))
    return {
        field: {
            name: torch.stack([step[name].detach().norm() for step in steps]) for name in weights
        }
        for field, steps in seen.items()
    }


def plain_tasks(net, supports, queries, steps):
    pairs = zip(supports, queries, strict=True)
    return dp.stack([plain_record(net, [s] * steps, q, share=1 / len(queries)) for s, q in pairs])


def assert_record(record, expected, fields=FIELDS):
    for field in fields:
        torch.testing.assert_close(getattr(record, field), expected[field])
        assert not any(norms.requires_grad for norms in getattr(record, field).values())


SOURCES = {
    "per_step": lambda batches: dp.per_step(dp.stack(batches)),
    "list": dp.steps,
    "function": lambda batches: dp.steps(batches.__getitem__, length=len(batches)),
}


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("method", [Reverse(), Checkpoint(), Checkpoint(1), Truncate(2)], ids=str)
def test_adapt_records_the_norms_of_a_plain_loop(method, source, compile):
    net, batches, query = network(), rows(batch(5, 6)), batch(6)
    options = {"method": method, "compile": compile, "record": True}
    adapted = dp.adapt(loss, net, sgd(), SOURCES[source](batches), **options)
    assert adapted.record.sensitivity is None

    loss(adapted.model, query).backward()
    cut = 3 if isinstance(method, Truncate) else None
    assert_record(adapted.record, plain_record(net, batches, query, cut=cut))


@settings(max_examples=10, deadline=None, derandomize=True)
@given(
    steps=st.integers(1, 3),
    count=st.integers(1, 4),
    chunk_size=st.sampled_from([None, 1, 3]),
    vmap=st.booleans(),
    backward=st.booleans(),
    method=st.sampled_from([Reverse(), Checkpoint()]),
)
def test_maml_records_each_task_and_keeps_its_gradient(steps, count, **options):
    net, support, query = network(), batch(count, 5), batch(count, 5)
    twin = copy.deepcopy(net)
    tasks = dp.maml(loss, net, sgd(), support, query, steps=steps, record=True, **options)
    if not options["backward"]:
        tasks.losses.mean().backward()
    assert_record(tasks.adapted.record, plain_tasks(net, rows(support), rows(query), steps))

    dp.maml(loss, twin, sgd(), support, query, steps=steps).losses.mean().backward()
    for param, expected in zip(net.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(param.grad, expected.grad)


@pytest.mark.parametrize("options", [{}, {"backward": True}, {"compile": True}], ids=str)
def test_unequal_tasks_from_a_generator_keep_their_order(options):
    net, sets = network(), [batch(size) for size in (3, 5, 3, 4, 5)]
    support, query = dp.clients(iter(sets)), dp.clients(iter(sets[::-1]))
    tasks = dp.maml(loss, net, sgd(), support, query, steps=2, vmap=True, record=True, **options)
    if "backward" not in options:
        tasks.losses.mean().backward()
    assert_record(tasks.adapted.record, plain_tasks(net, sets, sets[::-1], 2))


def test_a_fallback_to_the_loop_keeps_the_tasks_apart():
    def branching(net, batch):
        value = loss(net, batch)
        return value if value > -1 else -value

    net, support, query = network(), batch(3, 5), batch(3, 5)
    with pytest.warns(UserWarning, match="in a loop"):
        tasks = dp.maml(loss, net, sgd(), support, query, query_loss=branching, record=True)
    tasks.losses.mean().backward()
    assert_record(tasks.adapted.record, plain_tasks(net, rows(support), rows(query), 1))


@pytest.mark.parametrize("first_order", [False, True])
def test_a_gradient_by_the_rate_alone_fills_the_sensitivity(first_order):
    net, data = network(), batch(6)
    lr = torch.tensor(LR, dtype=torch.float64, requires_grad=True)
    options = {"steps": 3, "first_order": first_order, "record": True}
    adapted = dp.adapt(loss, dp.detach(net), sgd(lr), data, **options)
    torch.autograd.grad(loss(adapted.model, data), lr)
    assert_record(adapted.record, plain_record(net, [data] * 3, data, first_order=first_order))


def test_a_second_backward_pass_replaces_the_sensitivity_and_a_batched_one_does_not():
    net, data = network(), batch(3, 6)
    tasks = dp.maml(loss, net, sgd(), data, data, steps=2, chunk_size=2, record=True)
    record = tasks.adapted.record
    tasks.losses.sum().backward(retain_graph=True)
    first = record.sensitivity["0.weight"]
    (2 * tasks.losses[2]).backward(retain_graph=True)
    torch.autograd.grad(tasks.losses, net[0].weight, torch.eye(3).double(), is_grads_batched=True)
    assert first.all()
    torch.testing.assert_close(
        record.sensitivity["0.weight"], first * torch.tensor([[0], [0], [2]])
    )


@pytest.mark.parametrize("method", [Forward(), Implicit(fixed_point_tol=0.1)], ids=str)
def test_methods_that_do_not_go_back_through_the_steps_record_no_sensitivity(method):
    net, data = nn.Linear(3, 2).double(), batch(40)
    lr = torch.tensor(LR, dtype=torch.float64, requires_grad=True)
    adapted = dp.adapt(loss, dp.detach(net), sgd(lr), data, steps=30, method=method, record=True)
    loss(adapted.model, data).backward()
    assert lr.grad is not None
    assert adapted.record.sensitivity is None
    assert_record(adapted.record, plain_record(net, [data] * 30, data), FIELDS[:3])


def test_a_run_without_a_graph_is_recorded_and_gets_none():
    net, data = network(), batch(2, 6)
    expected = plain_tasks(net, rows(data), rows(data), 2)
    with torch.no_grad():
        evaluated = dp.maml(loss, net, sgd(), data, data, steps=2, record=True)
    detached = dp.maml(loss, dp.detach(net), sgd(), data, data, steps=2, record=True)
    for tasks in (evaluated, detached):
        assert not tasks.losses.requires_grad
        assert_record(tasks.adapted.record, expected, FIELDS[:3])


def test_under_a_transform_the_norms_are_results():
    net, data = network(), batch(2, 6)

    def recorded(one_batch):
        return dp.adapt(loss, net, sgd(), one_batch, steps=2, record=True).record

    assert_record(
        torch.vmap(recorded)(data), plain_tasks(net, rows(data), rows(data), 2), FIELDS[:3]
    )


@pytest.mark.parametrize("vmap", [False, True])
def test_an_unused_parameter_gets_no_gradient_and_is_copied(vmap):
    net, data = network(), batch(2, 6)
    net.spare = nn.Parameter(torch.tensor(3.0).double())
    tasks = dp.maml(loss, net, sgd(), data, data, steps=2, vmap=vmap, record=True)
    tasks.losses.sum().backward()
    with torch.no_grad():
        net.spare.zero_()
    record = tasks.adapted.record
    assert net.spare.grad is None
    assert tasks.adapted.model.params["spare"].tolist() == [3, 3]
    assert record.weight_norm["spare"].tolist() == [[3, 3], [3, 3]]
    assert not record.update_norm["spare"].any()
    assert not record.sensitivity["spare"].any()


def test_only_the_trained_parameters_are_recorded():
    net, data = network().bfloat16(), [t.bfloat16() for t in batch(6)]
    record = dp.adapt(loss, net, sgd(), data, only="2.*", record=True).record
    assert list(record.grad_norm) == ["2.weight", "2.bias"]
    assert record.grad_norm["2.bias"].dtype == torch.float32


def test_no_steps_give_an_empty_record_and_the_default_gives_none():
    net, data = network(), batch(2, 6)
    record = dp.maml(loss, net, sgd(), data, data, steps=0, record=True).adapted.record
    assert record.update_norm["0.bias"].shape == (2, 0)
    assert dp.adapt(loss, net, sgd(), data, steps=0, record=True).record.grad_norm[
        "0.bias"
    ].shape == (0,)
    assert dp.adapt(loss, net, sgd(), data).record is None
    with pytest.raises(TypeError, match="record"):
        dp.adapt(loss, net, sgd(), data, record="yes")


@pytest.mark.parametrize("options", [{}, {"vmap": False}, {"method": Checkpoint()}], ids=str)
def test_each_member_of_a_stack_is_recorded(options):
    nets, data = [network() for _ in range(3)], batch(6)
    adapted = dp.adapt(
        loss, dp.stack(nets), sgd(), dp.shared(data), steps=2, record=True, **options
    )
    sum(loss(model, data) for model in dp.unstack(adapted.model)).backward()
    assert_record(adapted.record, dp.stack([plain_record(net, [data] * 2, data) for net in nets]))


def test_a_tensor_is_recorded_as_a_model_is():
    start = torch.tensor([3.0, 4.0], requires_grad=True)
    half = dp.updaters.SGD(0.25)
    adapted = dp.adapt(lambda w, _: w.square().sum(), start, half, None, steps=2, record=True)
    adapted.model[0].backward()
    assert [norms.tolist() for norms in adapted.record.weight_norm.values()] == [[5, 2.5]]
    assert [norms.tolist() for norms in adapted.record.sensitivity.values()] == [[0.25, 0.5]]
