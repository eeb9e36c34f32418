import subprocess
import sys
import time
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest
import torch

from bench import gpu_bundle, gpu_report
from bench.gpu_report import COMPILED, UNCOMPILED, Job, Timing
from bench.stages import Outcome, Runner
from bench.workload import discover

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux"),
]


def rehearse(folder, seconds):
    status = gpu_report.main(["--device", "cpu", "--output", str(folder), "--seconds", seconds])
    assert sorted(path.name for path in folder.iterdir()) == ["report.log", "report.md"]
    return status, (folder / "report.md").read_text()


def test_it_refuses_without_a_gpu_and_starts_nothing(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("it started"))
    with pytest.raises(SystemExit, match="2"):
        gpu_report.main([])
    assert "sees no GPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--device", "abacus"], "must be cuda"),
        (["--device", "cpu", "--seconds", "nan"], "must be positive"),
    ],
)
def test_bad_options_are_refused(argv, message, capsys):
    with pytest.raises(SystemExit):
        gpu_report.main(argv)
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_rehearsal_goes_on_past_a_failed_row(tmp_path, monkeypatch):
    jobs = [Job("absent", (UNCOMPILED,)), Job("workers", (UNCOMPILED,), (10**6, "loop"))]
    monkeypatch.setattr(gpu_report, "JOBS", jobs)
    monkeypatch.setattr(gpu_report, "COMMANDS", {"Plans": "bench.planner mlp-64x4 --seconds 0"})
    monkeypatch.setattr(gpu_report, "OWN_TESTS", ["tests/torch_api/test_versions.py"])
    monkeypatch.setattr(gpu_report, "OTHER_TESTS", ["--no-such-option"])
    status, report = rehearse(tmp_path, "3000")
    assert status == 1
    assert "| absent | ours,ours-vmap,vmap |  |  |  |  | exit status 2: " in report
    assert "| workers | ours | " in report
    assert "x, missed); as quick as JAX (not measured)." in report
    assert " passed.\n- The other tests: none ran, exit status 4" in report
    assert "| mlp-64x4 | maml | " in report
    assert "no workload 'absent'" in (tmp_path / "report.log").read_text()


def test_what_is_out_of_time_is_reported_and_not_started(tmp_path, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("it started"))
    status, report = rehearse(tmp_path, "1e-9")
    assert status == 1
    assert report.count("| out of time |") == sum(len(job.contenders) for job in gpu_report.JOBS)
    assert "none ran, then the time ran out" in report


def test_a_stage_is_killed_at_its_deadline_with_its_children(tmp_path):
    script = "import os, time; print(os.fork() or '', end=' ', flush=True); time.sleep(600)"
    outcome = Runner(tmp_path / "log", {}).run(["-S", "-c", script], time.monotonic() + 2)
    assert outcome.status is None
    (child,) = outcome.output.split()

    def is_running():
        try:
            return Path(f"/proc/{child}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False

    assert not all(is_running() and not time.sleep(0.1) for _ in range(100))


@pytest.mark.slow
def test_a_missing_module_is_installed_from_the_bundle_and_an_absent_wheel_fails_alone(tmp_path):
    # Importing pip here would change how Inductor later imports setuptools.
    (tmp_path / "pip-0.whl").symlink_to(distribution("pip").locate_file(""))
    with zipfile.ZipFile(tmp_path / "higher-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("higher.py", "")
        metadata = "Metadata-Version: 2.1\nName: higher\nVersion: 1\nRequires-Dist: torch\n"
        wheel.writestr("higher-1.dist-info/METADATA", metadata)
        wheel.writestr("higher-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("higher-1.dist-info/RECORD", "")
    runner = Runner(tmp_path / "log", {"PIP_CONFIG_FILE": "/dev/null"})
    commands = gpu_bundle.install_commands(["optree", "higher"], tmp_path, tmp_path / "site")
    assert [runner.run(command, time.monotonic() + 100).status for command in commands] == [1, 0]
    assert (tmp_path / "site" / "higher.py").exists()


@pytest.mark.parametrize(
    "lines",
    [
        "t.py::a PASSED [ 10%]\nt.py::b[x y] FAILED   [ 20%]\nt.py::c PASSED [ 30%]\nt.py::d ",
        "t.py::a \n[gw0] [ 10%] PASSED t.py::a\n[gw1] [ 20%] FAILED t.py::b\n[gw0] [100%] PASSED c",
    ],
)
def test_the_tests_that_ended_before_the_deadline_are_counted(lines):
    counted = gpu_report.count_tests(Outcome(status=None, output=lines))
    assert counted == ("2 passed, 1 failed, then the time ran out", False)


@pytest.mark.parametrize(
    ("baseline", "speedup", "over_jax", "words"),
    [
        ("higher", 120, 1.1, "(120x, met); as quick as JAX (1.1x, met)"),
        ("higher", 90, 0.9, "(90x, missed); as quick as JAX (0.9x, missed)"),
        ("loop", 120, None, "(not measured); as quick as JAX (not measured)"),
    ],
)
def test_a_target_is_met_only_by_ours_over_its_own_baseline(baseline, speedup, over_jax, words):
    timings = [
        Timing("maml5", "ours", remark="wrong"),
        Timing("maml5", "ours-compiled", baseline=baseline, speedup=speedup, over_jax=over_jax),
        Timing("maml5", "cuda-graphs", baseline="higher", speedup=999, over_jax=9),
    ]
    assert words in gpu_report.verdict(Job("maml5", (COMPILED,), (100, "higher")), timings)


def test_its_workloads_exist():
    assert {job.workload for job in gpu_report.JOBS} <= discover().keys()


@pytest.mark.slow
def test_the_benchmark_starts_without_any_peer():
    peers = ["higher", "torchopt", "opacus", "jax", "transformers", "peft", "sklearn", "matplotlib"]
    script = f"""
import sys
sys.modules.update(dict.fromkeys({peers}))
from bench import planner, survey, workload
assert workload.discover()
"""
    subprocess.run([sys.executable, "-c", script], cwd=gpu_report.ROOT, check=True)
