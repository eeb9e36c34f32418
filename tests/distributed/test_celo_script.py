"""examples/celo.py resumes to the same weights, and gives them under torchrun too."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from examples import celo
from tests.distributed.test_programs import LOOPBACK, PATIENCE

pytestmark = pytest.mark.cpu
SHORT = """
from examples import celo
celo.STRETCH = 1
celo.main()
"""


@pytest.fixture
def flags(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    digits = rng.integers(256, size=(40, 28, 28), dtype=np.uint8)
    np.savez(tmp_path / "mnist.npz", x_train=digits, y_train=rng.integers(10, size=40))
    np.savez(tmp_path / "omniglot.npz", images=digits.reshape(2, 20, 28, 28), alphabet=["a", "b"])
    monkeypatch.setattr(celo, "STRETCH", 1)

    def of(run, *more):
        files = [f"--checkpoint={tmp_path / run}", f"--out={tmp_path / 'out.pt'}"]
        small = ["--rounds=2", "--stretches=5", "--particles=4", "--no-compile"]
        return [f"--data={tmp_path}", *files, *small, *more]

    return of


def trained(flags):
    return celo.meta_train(celo.parser().parse_args(flags), torch.device("cpu"))


def test_a_killed_run_resumes_to_the_same_weights_and_another_run_is_refused(flags):
    def save_and_die(*args, save=celo.save):
        save(*args)
        raise KeyboardInterrupt

    with mock.patch.object(celo, "save", save_and_die), pytest.raises(KeyboardInterrupt):
        trained(flags("killed"))
    with mock.patch.object(celo, "save", wraps=celo.save) as save:
        resumed = trained(flags("killed"))
    assert save.call_count == 1
    torch.testing.assert_close(resumed, trained(flags("whole")), rtol=0, atol=0)
    with pytest.raises(SystemExit, match="another run"):
        trained(flags("killed", "--seed=1"))


@pytest.mark.slow
def test_two_ranks_give_the_weights_of_one_process(flags, tmp_path):
    (script := tmp_path / "short.py").write_text(SHORT)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    setting = {"GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    run = subprocess.run(
        [*torchrun, "--rdzv-conf=is_host=1", script, *flags("ranks", "--rounds=1")],
        env=os.environ | setting | {"PYTHONPATH": str(Path(__file__).parents[2])},
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE,
    )
    assert run.returncode == 0, run.stderr
    found = torch.load(tmp_path / "out.pt", weights_only=True)
    # Five steps of Adam move a weight by up to 0.05.
    torch.testing.assert_close(found, trained(flags("alone", "--rounds=1")), rtol=0, atol=2e-3)
