import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from bench import gpu_report
from bench.gpu_report import END, START, Job
from bench.workload import discover

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux"),
]


def test_it_refuses_without_a_gpu_and_starts_nothing(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("it started"))
    with pytest.raises(SystemExit, match="2"):
        gpu_report.main([])
    assert "sees no GPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--device", "cpu"], "not for the docs"),
        (["--device", "abacus"], "must be cuda"),
        (["--device", "cpu", "--output", "absent/page.md"], "no folder"),
        (["--device", "cpu", "--output", "page.md", "--seconds", "nan"], "must be positive"),
    ],
)
def test_bad_options_are_refused(argv, message, capsys):
    with pytest.raises(SystemExit):
        gpu_report.main(argv)
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_rehearsal_tests_times_and_rewrites_only_its_part_of_the_page(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_report, "JOBS", [Job("workers", (10**6, "loop"))])
    monkeypatch.setattr(gpu_report, "CONTENDERS", "loop,ours*")
    monkeypatch.setattr(gpu_report, "SUITES", {"own": ["tests/test_problems.py"], "others": []})
    monkeypatch.setattr(gpu_report, "SUITE_NEEDS", ["an_absent_module"])
    monkeypatch.setattr(gpu_report, "PLANNED", ["mlp-64x4", "--verbs", "grads"])
    page = tmp_path / "page.md"
    page.write_text(f"above\n{START}\nstale\n{END}\nbelow\n")
    options = ["--device", "cpu", "--output", page, "--logs", tmp_path, "--seconds", 3000]
    assert gpu_report.main(list(map(str, options))) == 0
    above, _, title, _, _, _, row, _, own, others, *plans, below = page.read_text().splitlines()
    assert all(f"vmap={choice}: " in plans[3] for choice in (None, True, False))
    assert (above, below) == ("above", "below")
    assert "no GPU" in title
    assert row.startswith("| workers | loop | ")
    assert row.endswith("x |  | 1000000x loop, 1x JAX | missed, not measured |")
    assert own.endswith(" passed.")
    assert others == "- Others: not run, for want of an_absent_module."


def test_what_is_out_of_time_is_reported_and_not_started(tmp_path, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("it started"))
    page = tmp_path / "page.md"
    options = ["--device", "cpu", "--output", page, "--logs", tmp_path, "--seconds", 1e-9]
    assert gpu_report.main(list(map(str, options))) == 1
    assert page.read_text().count("out of time") == len(gpu_report.JOBS)
    assert "none ran, then the time ran out" in page.read_text()


def test_a_stage_is_killed_at_its_deadline_with_its_children(tmp_path):
    script = (
        "import os, time; print(os.fork() or '', end=' ', flush=True); time.sleep(600)"  # A child.
    )
    log = tmp_path / "log"
    assert gpu_report.run(["-S", "-c", script], log, time.monotonic() + 2, {}) is None
    (child,) = log.read_text().split()

    def is_running():
        try:
            return Path(f"/proc/{child}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False

    assert not all(is_running() and not time.sleep(0.1) for _ in range(100))


@pytest.mark.parametrize(
    "lines",
    [
        "t.py::a PASSED [ 10%]\nt.py::b[x y] FAILED   [ 20%]\nt.py::c PASSED [ 30%]\nt.py::d ",
        "t.py::a \n[gw0] [ 10%] PASSED t.py::a\n[gw1] [ 20%] FAILED t.py::b\n[gw0] [100%] PASSED c",
    ],
)
def test_the_tests_that_ended_before_the_deadline_are_counted(lines, tmp_path, monkeypatch):
    (tmp_path / "log").write_text(lines)
    monkeypatch.setattr(gpu_report, "run", lambda *_: None)
    found = gpu_report.tested([], "cpu", tmp_path / "log", 0)
    assert found == ("2 passed, 1 failed, then the time ran out", False)


def contender(name, speedup, over_jax):
    figures = {"speedup": speedup, "speedup_over_jax": over_jax, "seconds": speedup and 1 / speedup}
    return {"name": name, "status": "ok" if speedup else "wrong", **figures}


@pytest.mark.parametrize(
    ("baseline", "compiled", "verdict"),
    [
        ("higher", (120, 1.1), "met, met"),
        ("higher", (120, 0.9), "met, missed"),
        ("higher", (None, None), "missed, missed"),
        ("loop", (120, None), "not measured, not measured"),
    ],
)
def test_a_target_is_met_only_by_a_right_result_over_its_own_baseline(baseline, compiled, verdict):
    contenders = [contender("ours", 9, 0.1), contender("ours-compiled", *compiled)]
    found = {"baseline": baseline, "contenders": contenders}
    assert gpu_report.row(Job("maml5", (100, "higher")), found)[-1] == verdict


def test_its_workloads_and_its_place_in_the_docs_exist():
    assert {job.workload for job in gpu_report.JOBS} <= discover().keys()
    assert [gpu_report.PAGE.read_text().count(marker) for marker in (START, END)] == [1, 1]
