"""Without a GPU, run the tests that need one on the simulated device, in a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
QUICK = "not compiled or stacked or maml or Checkpoint or Forward or scheduled or PES"


@pytest.mark.slow
def test_the_tests_that_need_a_device_pass_on_the_simulated_one(device):
    if device.type != "cpu":
        pytest.skip("they run in this process")
    chosen = [] if os.environ["DIFFPARAMS_BACKEND"] == "inductor" else ["-k", QUICK]
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "--device", "sim", *chosen]
    command = [
        sys.executable,
        "-m",
        "pytest",
        *options,
        HERE / "accelerated",
        HERE.parent / "draws",
    ]
    env = os.environ | {"DRAWS": "50"}
    done = subprocess.run(command, cwd=HERE.parent.parent, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
