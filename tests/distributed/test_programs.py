"""The demo and the federated example, on several ranks."""

import contextlib
import io
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import diffparams as dp
from diffparams._tools.demo import learned
from examples import federated
from tests.demo.command import run_demo
from tests.distributed.pool import LOOPBACK, PATIENCE

ROOT = Path(__file__).parents[2]
ROUNDS = 4

DOOMED = """
import os, signal
from examples import federated
from tests.demo.command import run_demo

calls, balanced = [], federated.balanced

def dying(*args):
    calls.append(args)
    if (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"], len(calls)) == ("1", "0", 3):
        os.kill(os.getpid(), signal.SIGKILL)
    return balanced(*args)

federated.balanced = dying
federated.main()
"""


@contextlib.contextmanager
def single_precision():
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float64)


def uncompiled(verb):
    """Tracing would take most of the test's time."""
    return lambda *args, **options: verb(*args, **options | {"compile": False})


def run_the_demo(group):
    sizes = {"STEPS": 2, "TUNING_TASKS": 2, "HELD_OUT_TASKS": 6}
    with (
        single_precision(),
        mock.patch.multiple(learned, **sizes),
        mock.patch("torch.cuda.device_count", return_value=0),
        mock.patch.object(dp, "maml", wraps=uncompiled(dp.maml)) as maml,
        mock.patch.object(dp, "client_grads", uncompiled(dp.client_grads)),
        contextlib.redirect_stdout(io.StringIO()) as out,
    ):
        run_demo("--meta-steps", 2)
    assert all(call.kwargs["group"] is group for call in maml.call_args_list)
    assert maml.call_args.args[1].batch_shape == (3,)
    if group.rank():
        assert not out.getvalue()
    else:
        assert len(re.findall(r" \d\.\d{4}\b", out.getvalue())) == 25
        assert "over 6 tasks" in out.getvalue()


@pytest.mark.slow
def test_the_demo_s_ranks_share_the_tasks_and_one_prints(pools):
    pools[2].run(run_the_demo)


def train_undisturbed(group, path):
    with single_precision():
        federated.train(path, ROUNDS, torch.device("cpu"))


@pytest.mark.slow
def test_the_example_resumes_to_the_same_result_after_a_rank_is_killed(pools, tmp_path):
    script, paths = tmp_path / "doomed.py", [tmp_path / "killed.pt", tmp_path / "undisturbed.pt"]
    script.write_text(DOOMED)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun += ["--max-restarts=1", "--monitor-interval=1", "--rdzv-conf=is_host=1"]
    setting = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(
        [*torchrun, script, f"--checkpoint={paths[0]}", f"--rounds={ROUNDS}"],
        env=os.environ | setting | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE,
    )
    assert run.returncode == 0, run.stderr
    assert re.search("Resuming after round [12]", run.stdout)
    pools[2].run(train_undisturbed, path=paths[1])
    killed, undisturbed = (torch.load(path, weights_only=True) for path in paths)
    assert killed["rounds"] == ROUNDS
    torch.testing.assert_close(killed["net"], undisturbed["net"], rtol=0, atol=0)
    torch.testing.assert_close(
        killed["server"]["state"], undisturbed["server"]["state"], rtol=0, atol=0
    )


def test_a_save_that_breaks_off_leaves_the_old_state(tmp_path):
    path = tmp_path / "state.pt"
    federated.save({"rounds": 1}, path)
    with pytest.raises(TypeError, match="pickle"):
        federated.save({"rounds": 2, "broken": (x for x in ())}, path)
    assert torch.load(path, weights_only=True) == {"rounds": 1}


def test_balanced_shares_differ_by_less_than_a_small_client():
    sizes = {client: federated.example_count(client) for client in range(100)}
    shares = federated.balanced(sizes, 3)
    assert sorted(client for share in shares for client in share) == list(sizes)
    loads = [sum(sizes[client] for client in share) for share in shares]
    assert max(loads) - min(loads) <= federated.BATCH


def run_the_manual(group):
    page = (ROOT / "docs" / "distributed.md").read_text()
    setting = {"RANK": str(group.rank()), "WORLD_SIZE": str(group.size())}
    names = {}
    with mock.patch.dict(os.environ, setting), mock.patch("torch.distributed.init_process_group"):
        exec("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)), names)
    names["optimizer"].close()
    assert names["group"] is group
    assert names["loads"] == [560, 540]


def test_the_manual_s_examples_run_on_two_ranks(pools):
    pools[2].run(run_the_manual)
