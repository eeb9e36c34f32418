"""The trial of a new loss undoes that loss's writes, and keeps those of another thread."""

import collections
import copy
import heapq

import pytest
import torch
from torch import nn

import diffparams as dp


def test_a_loss_that_only_reads_keeps_what_another_thread_writes(other_thread):
    settings = {"scale": 2.0}
    events = []
    writes = collections.deque()

    def write():
        settings[len(settings)] = None
        events.append(None)

    def loss(net, x):
        writes.append(other_thread.submit(write).result())
        total = net(x).sum() * settings.get("scale")
        total += len(events) * 0
        return total

    dp.gradient(loss, nn.Linear(2, 1), torch.ones(3, 2))
    # The loss's own record of the trial is undone, so the other thread's are longer.
    assert len(writes) == 1
    assert len(events) > 1
    assert len(settings) == len(events) + 1


def append(log):
    log.append(1)


def extend_in_place(log):
    log += [1]


def assign_item(log):
    log["calls"] += 1


def push(log):
    heapq.heappush(log, 1)


def read_missing_key(log):
    return log[len(log)]


@pytest.mark.parametrize(
    ("write", "empty"),
    [
        (append, []),
        (extend_in_place, []),
        (assign_item, {"calls": 0}),
        (push, []),
        (read_missing_key, collections.defaultdict(int)),
    ],
)
def test_the_writes_of_a_trial_are_undone_beside_another_thread(write, empty, other_thread):
    log = copy.copy(empty)
    written_once = copy.copy(empty)
    write(written_once)

    def loss(net, x):
        write(log)
        return net(x).sum()

    dp.gradient(loss, nn.Linear(2, 1), torch.ones(3, 2))
    assert log == written_once


def test_the_draws_of_a_trial_are_undone_whatever_the_sampler_is_called(other_thread):
    jitter = torch.randn_like

    def loss(net, x):
        return net(jitter(x)).sum()

    net, x = nn.Linear(2, 1), torch.ones(3, 2)
    torch.manual_seed(1)
    expected = loss(net, x)
    torch.manual_seed(1)
    torch.testing.assert_close(dp.gradient(loss, net, x).loss, expected)
