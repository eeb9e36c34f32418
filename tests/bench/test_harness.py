import gc
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from bench import __main__ as command
from bench import harness, machine, maml, models, per_client, report, training
from bench.workload import Contender, Workload, discover
from bench.workloads import unrolls

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux"),
]

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _no_full_collections(monkeypatch):
    """With all that the other tests import, they would take most of the time."""
    monkeypatch.setattr(gc, "collect", lambda: 0)


def giving(*values):
    results = iter(values)
    return Contender(lambda: lambda: {"w": torch.tensor([next(results, values[-1])])})


def measured(**contenders):
    workload = Workload("toy", {"loop": giving(1.0), **contenders})
    rows = harness.measure(workload, list(workload.contenders), CPU, seconds=0)
    return workload, {row.name: row for row in rows}


@pytest.mark.parametrize("values", [(1.01,), (math.nan,), (1.0, 2.0), (2.0, 1.0)])
def test_a_wrong_first_or_later_result_is_not_timed(values):
    _, rows = measured(peer=giving(*values))
    assert (rows["peer"].status, rows["peer"].samples) == ("wrong", [])
    assert rows["loop"].samples


def test_a_warm_contender_is_checked_and_weighed_on_its_first_call():
    _, rows = measured(peer=Contender(giving(2.0, 1.0).build, warm=True))
    assert rows["peer"].status == "wrong"
    assert rows["peer"].peak_bytes is not None


def test_a_result_that_only_broadcasts_to_the_reference_is_wrong():
    assert harness.relative_error({"w": torch.ones(1)}, {"w": torch.ones(3)}) == math.inf


def test_a_missing_peer_is_skipped_and_a_broken_one_fails_alone():
    workload, rows = measured(
        absent=Contender(lambda: __import__("an_absent_peer")), broken=Contender(lambda: 1 / 0)
    )
    assert [row.status for row in rows.values()] == ["ok", "skipped", "failed"]
    text = report.table("toy", report.summary(workload, list(rows.values())))
    assert "an_absent_peer is not installed" in text
    assert "ZeroDivisionError" in text


def test_speedup_is_the_median_ratio_within_rounds():
    fast, slow = harness.Row("a", samples=[1, 2, 10]), harness.Row("b", samples=[3, 6, 5])
    assert fast.speedup(slow) == 3


def test_peak_memory_counts_temporaries_and_not_earlier_peaks():
    torch.ones(30_000_000)
    _, peak = machine.with_peak_bytes(lambda: torch.ones(5_000_000).sum(), CPU)
    assert peak == pytest.approx(20e6, abs=5e6)


def test_one_thread_pins_threads_that_had_started_before():
    script = """
import os, threading, torch
from bench import machine
done = threading.Event()
threading.Thread(target=done.wait, daemon=True).start()
machine.confine(1, torch.device("cpu"))
print(len(set().union(*(os.sched_getaffinity(int(t)) for t in os.listdir("/proc/self/task")))))
"""
    root = Path(command.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True) == "1\n"


def small_per_client():
    batches = torch.randn(3, 2, 4), torch.randint(2, (3, 2))
    return per_client.contenders(models.mlp(4, 2), batches)


def small_maml():
    support, query = (tuple(pair) for pair in torch.randn(2, 2, 3, 4, 1))
    net = models.mlp(1, 3, 1, activation=nn.Tanh)
    return maml.contenders(maml.Job(models.squared_error, net, support, query, steps=2, lr=0.1))


def small_training():
    return training.contenders(unrolls.job((4, 3), 8, 3, CPU, adam=True))


@pytest.mark.parametrize("make", [small_per_client, small_maml, small_training])
def test_contenders_without_a_peer_library_agree_with_the_loop(make):
    contenders = make()
    names = [name for name in ("ours", "vmap", "one-backward") if name in contenders]
    rows = harness.measure(Workload("small", contenders), names, CPU, seconds=0)
    assert [(row.name, row.status) for row in rows] == [(name, "ok") for name in names]


def test_workloads_are_discovered():
    assert discover().keys() >= {"workers", "crowd", "maml1", "maml5", "conv4", "unroll-adam"}


@pytest.fixture
def toy_command(monkeypatch):
    toy = Workload("toy", {"loop": giving(1.0), "peer": giving(1.0), "ours": giving(math.nan)})
    monkeypatch.setattr(command, "discover", lambda: {"toy": lambda device: toy})
    monkeypatch.setattr(machine, "confine", lambda threads, device, tf32: None)
    return lambda *argv: command.main(["--seconds", "0", *argv])


def test_json_holds_the_chosen_contenders(toy_command, capsys):
    assert toy_command("toy", "--json", "--only", "loop,p*") == 0
    rows = json.loads(capsys.readouterr().out)["workloads"]["toy"]["contenders"]
    assert [row["name"] for row in rows] == ["loop", "peer"]
    assert rows[0]["speedup"] == 1


def test_a_wrong_result_of_ours_fails_the_command(toy_command):
    assert toy_command() == 1


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["tyo"], "no workload 'tyo'"),
        (["--only", "x"], "matches none of loop, ours, peer"),
        (["--device", "abacus"], "--device abacus cannot be used"),
    ],
)
def test_bad_options_are_refused(toy_command, capsys, argv, message):
    with pytest.raises(SystemExit):
        toy_command(*argv)
    assert message in capsys.readouterr().err


def test_more_threads_than_cores_are_refused():
    with pytest.raises(ValueError, match="--threads must be between 1 and"):
        machine.confine(os.cpu_count() + 1, CPU)
