"""The check on first use: what it sends to the loop, what it refuses, and what it costs."""

import functools
import queue
import random
import threading
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from diffparams._ops import mode
from tests.closed.verbs import (
    assert_right,
    data,
    fresh,
    mlp,
    ours,
    squares,
)
from tests.observe import is_vmapped

SGD = dp.updaters.SGD(0.1)


def small():
    return mlp(3, 4, 2)


def seeded():
    torch.manual_seed(3)
    return torch.randn(())


def forked():
    with torch.random.fork_rng([]):
        return torch.randn(())


OWN = {"numpy": np.random.default_rng(), "python": random.Random(), "torch": torch.Generator()}
DRAWS = {
    "numpy": lambda: np.random.normal(),
    "python": lambda: 1 + (random.random() < 0.7),
    "numpy generator": lambda: OWN["numpy"].normal(),
    "python generator": lambda: OWN["python"].choice([1, 1, 2]),
    "torch generator": lambda: torch.randn((), generator=OWN["torch"], device="cpu"),
    "new generator": lambda: torch.randn((), generator=torch.Generator().manual_seed(1)),
    "manual_seed": seeded,
    "fork_rng": forked,
}


@pytest.mark.cpu
@pytest.mark.parametrize("options", [{}, {"compile": True}], ids=str)
@pytest.mark.parametrize("kind", DRAWS)
def test_random_numbers_are_those_of_a_loop(kind, options):
    draw, net, x = DRAWS[kind], fresh(small), torch.stack(data() + data())

    def loss(net, x):
        return squares(net, x) * draw()

    def from_the_start(run):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        OWN["numpy"].bit_generator.state = np.random.default_rng(1).bit_generator.state
        OWN["python"].seed(1), OWN["torch"].manual_seed(1)
        return run()

    expected = from_the_start(lambda: torch.stack([loss(net, own) for own in x]))
    for _ in range(2):
        with pytest.warns(UserWarning, match="generator"):
            found = from_the_start(lambda: dp.client_grads(loss, net, x, **options).losses)
        assert_close(found, expected)


def test_the_check_is_paid_once_and_uses_up_no_random_numbers():
    def loss(net, x):
        runs.put(1)
        return F.dropout(net(x)).sum()

    # A list would not do: what a trial appends to it is taken out again.
    runs, results, net, x = queue.Queue(), [], fresh(small), torch.stack(data())
    for _ in range(2):
        torch.manual_seed(0)
        results.append((dp.client_grads(loss, net, x).flat(), torch.rand(()), runs.qsize()))
    assert_close(results[0][:2], results[1][:2], rtol=0, atol=0)
    first, second = (count for *_, count in results)
    assert first > 1
    assert second == first + 1


def test_another_thread_s_random_numbers_are_not_rewound():
    drawn, ask, done = [], threading.Semaphore(0), threading.Semaphore(0)

    def other():
        while ask.acquire() and not stop:
            drawn.append((random.random(), np.random.rand()))
            done.release()

    def loss(net, x):
        ask.release(), done.acquire()
        return squares(net, x)

    stop, thread = False, threading.Thread(target=other)
    thread.start()
    try:
        for compile in (False, True):
            dp.client_grads(loss, fresh(small), torch.stack(data()), compile=compile)
    finally:
        stop = True
        ask.release(), thread.join()
    assert len(set(drawn)) == len(drawn) > 3


def through_the_view(h):
    h.reshape(-1)[1::3] = 0
    return h


def through_the_base(h):
    flat = h.flatten()
    h.mul_(2)
    return flat


def through_contiguous(h):
    h.contiguous()[0].zero_()
    return h


@pytest.mark.parametrize("write", [through_the_view, through_the_base, through_contiguous])
def test_a_write_through_a_reshape_lands_where_it_does_in_torch(write):
    def loss(net, x):
        return write(net(x)).sin().sum()

    assert_right(loss, lambda: nn.Conv1d(3, 2, 1), data(2, 3, 4), warns="through a reshape")


def test_a_write_to_a_reshape_whose_base_is_done_with_stays_vectorised():
    assert_right(lambda net, x: net(x).flatten().add_(1).sin().sum(), small)


def test_a_wrong_rewrite_is_noticed_and_the_clients_loop(monkeypatch):
    def wrong(mode, x):
        return 2 * torch.erf(x) - x.detach().erf() if mode.batched else NotImplemented

    monkeypatch.setitem(mode._RULES, torch.erf, wrong)
    assert_right(lambda net, x: torch.erf(net(x)).sum(), small, warns="not that of plain torch")
    options = {"warns": "not that of plain torch", "compile": True}
    assert_right(lambda net, x: torch.erf(net(x)).mean(), small, verbs=["grads"], **options)


def by_op(h, way):
    return (torch.tanh, torch.erf)[way - 1](h)


def by_line(h, way):
    if way == 1:
        return h.cumsum(1)
    return h.cumsum(0)


def by_index(h, way):
    return h[((0, slice(None)), (slice(None), 0))[way - 1]]


@pytest.mark.parametrize(
    ("branch", "op", "is_faulty"),
    [
        (by_op, torch.erf, lambda: True),
        (by_line, torch.Tensor.cumsum, lambda dim: dim == 0),
        (by_index, torch.Tensor.__getitem__, lambda index: index == (slice(None), 0)),
    ],
)
def test_a_branch_of_as_many_ops_is_checked_anew(branch, op, is_faulty, monkeypatch):
    def wrong(mode, h, *args):
        return 2 * op(h, *args) if mode.batched and is_faulty(*args) else NotImplemented

    def loss(net, x, way):
        return branch(net(x), way).sin().sum()

    monkeypatch.setitem(mode._RULES, op, wrong)
    net, x = fresh(small), torch.stack(data())
    dp.client_grads(loss, net, x, args=(1,), vmap=True)
    with pytest.warns(UserWarning, match="not that of plain torch"):
        found = dp.client_grads(loss, net, x, args=(2,))
    assert_close(found.losses, torch.stack([loss(net, own, 2) for own in x]))


class Held(nn.Linear):
    def __init__(self, hold, read):
        super().__init__(3, 2, dtype=torch.float64)
        self.helper, self.read = hold(self), read

    def forward(self, x):
        return super().forward(x) + self.read(self)


MISSED = {
    "partial": (lambda m: functools.partial(torch.sin, m.bias[None]), lambda m: m.helper()),
    "namespace": (lambda m: types.SimpleNamespace(twice=2 * m.bias), lambda m: m.helper.twice),
    "buffer": (lambda m: m.register_buffer("row", m.bias[None]), lambda m: m.row),
    "generator": (lambda m: iter(lambda b=m.bias: b, None), lambda m: next(m.helper)),
    "class member": (lambda m: setattr(Held, "shared", m.bias), lambda m: m.shared),
}


@pytest.mark.parametrize("kind", MISSED)
def test_a_way_to_the_module_s_own_parameter_is_found_in_the_graph(kind):
    for verb in ("grads", "maml"):
        with pytest.raises((RuntimeError, ValueError), match="'bias'"):
            ours(verb, squares, Held(*MISSED[kind]), data())
    with pytest.raises(RuntimeError, match="'bias' of your own module"):
        ours("grads", squares, Held(*MISSED[kind]), data(), compile=True)


def test_a_loss_may_read_the_original_module_as_a_constant():
    net = fresh(small)
    anchor = 2 * net[0].bias

    def loss(copy, x):
        return (copy(x) * net(x)).sum() + copy[0].bias @ anchor

    x = data()[0]
    expected = torch.autograd.grad((net(x) * net(x).detach()).sum(), net[0].bias)[0] + anchor
    assert_close(dp.client_grads(loss, net, x[None]).grads["0.bias"][0], expected)


@pytest.mark.parametrize("by", [id, lambda p: p], ids=["id", "object"])
def test_a_loss_that_goes_by_a_parameter_s_identity_is_refused(by):
    net = nn.Linear(3, 2).double()
    nn.init.zeros_(net.bias)
    exempt = {by(net.bias)}

    def loss(net, x):
        return sum(p.square().sum() for p in net.parameters() if by(p) not in exempt)

    def by_id(net, x):
        return sum(p.square().sum() for p in net.parameters() if id(p) not in exempt)

    with pytest.raises(RuntimeError, match="by their identity"):
        dp.adapt(by_id if by is id else loss, net, SGD, data()[0])


def test_a_write_that_no_mode_sees_is_refused_before_it_reaches_the_module():
    net = nn.Linear(3, 2)
    before = net.bias.clone()
    with pytest.raises(RuntimeError, match="would change the parameter 'bias'"):
        dp.gradient(lambda n, x: (n.bias.untyped_storage().fill_(0), n(x).sum())[1], net, X)
    assert net.bias.equal(before)


X = torch.ones(3)


class Late(nn.Linear):
    def __init__(self, update):
        super().__init__(3, 2)
        self.register_buffer("state", None)
        self.update = update

    def forward(self, x):
        self.state = self.update(self, x)
        return super().forward(x) * self.state


LATE = {
    "first batch": lambda m, x: x.std() if m.state is None else m.state,
    "first weights": lambda m, x: m.bias.detach().clone() if m.state is None else m.state,
    "counter": lambda m, x: torch.ones(()) if m.state is None else m.state + 1,
}


@pytest.mark.parametrize("kind", LATE)
def test_a_buffer_that_starts_as_none_is_refused_only_in_training(kind):
    assert_right(squares, lambda: Late(LATE[kind]), verbs=["grads"])
    for verb in ("round", "maml"):
        with pytest.raises(ValueError, match="'state' gets its value"):
            ours(verb, squares, fresh(lambda: Late(LATE[kind])), data())


def test_such_a_buffer_may_be_a_cache():
    assert_right(squares, lambda: Late(lambda m, x: torch.arange(1.0, 3.0)))


def test_ctrl_c_is_no_reason_to_fall_back():
    def loss(net, x):
        if is_vmapped(x):
            try:
                raise KeyboardInterrupt
            finally:
                raise RuntimeError("the clean-up fails")
        return squares(net, x)

    with pytest.raises(KeyboardInterrupt):
        ours("grads", loss, fresh(small), data())


def test_a_call_from_the_handler_of_ctrl_c_still_falls_back():
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        assert_right(lambda n, x: n(x).sum() * x.max().item(), small, None, ["grads"], warns="loop")
