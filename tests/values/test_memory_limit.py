"""A result that cannot fit is refused by the limit of the process's own control group."""

import pytest
import torch
from torch import nn

import diffparams as dp
from diffparams._utils import memory

pytestmark = pytest.mark.cpu


def test_the_limit_of_an_enclosing_control_group_counts(tmp_path, monkeypatch):
    step = tmp_path / "slurm" / "job" / "step"
    step.mkdir(parents=True)
    (step / "memory.max").write_text("max\n")
    (step.parent / "memory.max").write_text(f"{2**20}\n")
    (tmp_path / "cgroup").write_text("0::/slurm/job/step\n")
    monkeypatch.setattr(memory, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_LIMIT_FILES", [(tmp_path, "memory.max")])
    memory.total.cache_clear()
    try:
        with pytest.raises(MemoryError, match="client_stats"):
            dp.client_grads(lambda net, x: net(x).sum(), nn.Linear(64, 64), torch.ones(100, 64))
    finally:
        memory.total.cache_clear()
