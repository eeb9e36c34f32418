import datetime
import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn

import diffparams as dp
from tests.distributed.cases import Net, data, loss, same, small_round
from tests.distributed.pool import Pool

SGD = dp.updaters.SGD(0.1)
VERBS = {
    "client_grads": lambda loss, net, batches, group: dp.client_grads(
        loss, net, batches, group=group
    ).sum(),
    "client_stats": lambda loss, net, batches, group: dp.client_stats(
        loss, net, batches, group=group
    ),
    "federated_round": lambda loss, net, batches, group: dp.federated_round(
        loss, net, SGD, batches, group=group
    ),
    "maml": lambda loss, net, batches, group: dp.maml(
        loss, net, SGD, batches, batches, group=group
    ),
}


def broken_loss(net, batch):
    raise ZeroDivisionError("the loss broke")


def broken_source():
    yield data(4)
    raise OSError("the disk broke")


def assert_usable(group):
    torch.manual_seed(0)
    net, batches = Net(), data(2, 4)
    same(
        small_round(group, net, batches=batches).model,
        small_round(None, net, batches=batches).model,
    )


@pytest.mark.parametrize("verb", VERBS)
def test_every_rank_hears_which_rank_failed_and_why(group, verb):
    x, y = data(2, 4)
    good = {"loss": loss, "net": Net(), "batches": (x, y)}
    faults = [
        ({"loss": broken_loss}, ZeroDivisionError, "the loss broke"),
        ({"net": "a name"}, TypeError, "model must be an nn.Module"),
        ({"net": Net().to("meta")}, Exception, "meta"),
        ({"batches": (x, y[:1])}, ValueError, r"\[1\] has 1 "),
        ({"batches": None}, ValueError, "holds no tensor"),
    ]
    if verb != "maml":
        faults.append(({"batches": dp.clients(broken_source())}, OSError, "the disk broke"))
        faults.append(({"batches": (x * torch.nan, y)}, ValueError, "NaN or infinite for client 0"))
    for fault, kind, cause in faults:
        if group.rank() == 1:
            with pytest.raises(kind, match=f"(?s){cause}.*happened on rank 1"):
                VERBS[verb](**good | fault, group=group)
        else:
            with pytest.raises(RuntimeError, match=f"rank 1 failed in .*{cause}"):
                VERBS[verb](**good, group=group)
    assert_usable(group)


def test_a_constructor_that_fails_on_one_rank_fails_on_all(group):
    bad = -1 if group.rank() == 1 else 1
    with pytest.raises((ValueError, RuntimeError), match="lr must be at least 0"):
        dp.KFAC(Net(), 0.1 * bad, group=group)
    with pytest.raises((ValueError, RuntimeError), match="sigma must be positive"):
        dp.PES(min, (), args=(torch.ones(()),), particles=4, sigma=0.1 * bad, group=group)
    with pytest.raises(ValueError, match="particles is 4 on rank 0, but 2 on rank 1"):
        dp.PES(min, (), args=(torch.ones(()),), particles=3 + bad, sigma=0.1, group=group)


def test_replicas_that_differ_are_named(group):
    def made(change=lambda net: None):
        torch.manual_seed(0)
        net = Net()
        with torch.no_grad():
            change(net)
        return net

    def nudge(net):
        net.last.bias[0] = net.last.bias[0].nextafter(torch.tensor(9.0))

    one, two = torch.tensor(1.0), torch.tensor(2.0)
    scaled = {"loss": lambda net, batch, given: loss(net, batch) * given["a"]}
    differences = [
        ({"net": made(nudge)}, r"model.last.bias is .* checksum \w+ on rank 0, but .* on rank 1"),
        ({"net": made(lambda net: net.unused.copy_(net.unused.flip(0)))}, "model.unused is"),
        ({"net": made(lambda net: net.norm.running_mean.add_(1))}, "model.norm.running_mean is"),
        ({"net": made(lambda net: setattr(net, "unused", nn.Parameter(one)))}, r"shape \(\)"),
        ({"net": made(lambda net: net.last.bias.requires_grad_(False))}, "bias.requires_grad is"),
        ({"net": made(Net.eval)}, "model.training is True on rank 0, but False on rank 1"),
        ({"net": dp.stack([made(), made()])}, "a stack of"),
        ({"steps": 2}, "steps is None or absent on rank 0, but 2 on rank 1"),
        ({"updater": dp.updaters.SGD(0.2)}, "updater.lr is"),
        ({"updater": dp.updaters.SGD(0.1, momentum=0.5)}, "updater.momentum is 0 on rank 0"),
        ({"create_graph": True}, "keeping a graph is False on rank 0"),
        ({"method": dp.methods.Truncate(2)}, "'Reverse' on rank 0, but 'Truncate' on rank 1"),
        ({"weights": [1, 2]}, "rank 1 has weights, but rank . has none"),
        ({"args": ({"a": two, "b": two},)}, r"args\[0\]\['a'\] is"),
        ({"args": ({"b": two, "a": one},)}, "different orders"),
    ]
    for change, message in differences:
        options = {"net": made(), "args": ({"a": one, "b": two},), **scaled}
        with pytest.raises(ValueError, match=f"disagree in federated_round.*{message}"):
            small_round(group, **options | (change if group.rank() == 1 else {}))
    with pytest.raises(ValueError, match="clip is 1 on rank 0, but 2 on rank 1"):
        dp.client_stats(loss, made(), data(), clip=1 + group.rank(), group=group)
    assert_usable(group)


def test_sync_batch_norm_is_refused(group):
    with pytest.raises(TypeError, match="model.norm is a SyncBatchNorm"):
        small_round(group, nn.SyncBatchNorm.convert_sync_batchnorm(Net()))


def test_no_clients_and_no_weight_at_all_are_refused(group):
    with pytest.raises(ValueError, match="No rank has any clients"):
        dp.client_stats(loss, Net(), dp.clients(iter([])), group=group)
    with pytest.raises(ValueError, match=f"add up to zero over the {2 * group.size()} clients"):
        small_round(group, weights=[0, 0])
    spent = dp.clients(iter([data(4)]))
    small_round(group, batches=spent)
    with pytest.raises(RuntimeError, match="generator, which is spent"):
        small_round(group, batches=spent)


def test_ranks_that_are_out_of_step_are_told_so(group):
    net, batches = Net(), data()
    with pytest.raises(RuntimeError, match=r"rank 0 is in maml\(\), but rank 1 is in client_stats"):
        VERBS["client_stats" if group.rank() else "maml"](loss, net, batches, group)
    first, second = (VERBS["maml"](loss, net, batches, group).losses.mean() for _ in range(2))
    with pytest.raises(RuntimeError, match="out of step: rank 0 is in the backward pass"):
        (second if group.rank() else first).backward()
    assert net.last.weight.grad is None
    assert_usable(group)


def test_outer_losses_that_differ_between_ranks_are_refused(group):
    net, held_out = Net(), [data(4) for _ in range(group.size())]
    model = small_round(group, net, create_graph=True).model
    with pytest.raises(RuntimeError, match="rank 0 and rank 1 differentiate different functions"):
        loss(model, held_out[group.rank()]).backward()
    tasks = VERBS["maml"](loss, net, data(), group)
    with pytest.raises(RuntimeError, match="differentiate different functions"):
        tasks.losses[group.rank()].backward()
    assert net.last.weight.grad is None


def test_a_gradient_that_would_miss_the_sum_is_refused(group):
    net, (x, y), scale = Net(), data(), torch.tensor(2.0, requires_grad=True)
    for captured in (scale, scale.exp(), net.unused):
        with pytest.raises(RuntimeError, match="not among the arguments"):
            VERBS["maml"](
                lambda net, batch, c=captured: loss(net, batch, c.sum()), net, (x, y), group
            )
    with pytest.raises(RuntimeError, match="data or weights depend on the model"):
        VERBS["maml"](loss, net, (x, y + net.last.bias), group)


def test_transforms_are_refused_and_compile_falls_back(group):
    model, (x, y) = dp.functional(nn.Linear(3, 2)), data()

    def mean_loss(x):
        return dp.maml(loss, model, SGD, (x, y), (x, y), group=group).losses.mean()

    for call in (
        torch.func.grad(mean_loss),
        lambda x: torch.func.vmap(mean_loss)(x[None]),
        lambda x: torch.func.jvp(mean_loss, (x,), (x,)),
    ):
        with pytest.raises(RuntimeError, match="cannot take group= inside"):
            call(x)
    with pytest.warns(UserWarning, match="runs uncompiled.* cannot take group= inside"):
        same(dp.compile(mean_loss)(x), mean_loss(x))


def test_a_backward_pass_that_fails_on_one_rank_fails_on_all(group):
    net, (x, y) = Net(), data()
    tasks = VERBS["maml"](loss, net, (x, y), group)
    if group.rank() == 1:
        for tensor in (x, y):
            tensor.add_(1)
    with pytest.raises(RuntimeError, match="inplace operation|out of step"):
        tasks.losses.mean().backward()
    if group.rank() == 1:
        with pytest.raises(RuntimeError, match="out of step"):
            small_round(group)
    assert net.last.weight.grad is None


def lose_a_rank(group, how):
    net = nn.Linear(3, 2)
    hasty = dist.new_group()
    kfac = dp.KFAC(net, 0.1, group=hasty)
    kfac.step(lambda: loss(net, data(4)).backward())
    before = dp.detach((dp.functional(net), kfac.state_dict()["state"]))
    hasty.set_timeout(datetime.timedelta(seconds=2))
    dist.barrier()
    if group.rank() == 1:
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        return
    with pytest.raises(RuntimeError, match=r"KFAC.step\(\) lost contact with rank (. or )?1"):
        kfac.step(lambda: loss(net, data(4)).backward())
    same((dp.functional(net), kfac.state_dict()["state"]), before)


@pytest.mark.parametrize(("size", "how"), [(2, "killed"), (3, "killed"), (2, "absent")])
def test_a_lost_rank_is_an_error_on_the_others_and_changes_nothing(size, how):
    pool = Pool(size)
    pool.run(lose_a_rank, how=how, dying=[1])
    pool.close()
