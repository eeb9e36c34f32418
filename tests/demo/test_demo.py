import re
import sys

import numpy as np
import pytest
import torch

import diffparams as dp
from diffparams._tools.demo import data, learned
from tests.demo.command import run_demo

pytestmark = pytest.mark.cpu


def write_mnist(folder, **changes):
    x, y = np.full((800, 28, 28), 255, np.uint8), np.arange(800) % 10
    arrays = {"x_train": x, "y_train": y, "x_test": x // 5, "y_test": y} | changes
    np.savez(folder / "mnist.npz", **{k: v for k, v in arrays.items() if v is not None})


def refusal(capsys, *argv):
    with pytest.raises(SystemExit) as stopped:
        run_demo(*argv)
    assert stopped.value.code == 2
    return capsys.readouterr().err


def test_the_demo_prints_25_norms_and_three_held_out_losses(monkeypatch, capsys):
    for name in ("STEPS", "TUNING_TASKS", "HELD_OUT_TASKS"):
        monkeypatch.setattr(learned, name, 2)
    run_demo("--meta-steps", 2)
    out = capsys.readouterr().out
    assert len(re.findall(r" \d\.\d{4}\b", out)) == 25
    assert float(re.search(r"from a plain loop: (\S+)", out)[1]) < 1e-5
    losses = dict(re.findall(r"  (SGD|Adam|Learned).* (\S+) \+- ", out))
    assert list(losses) == ["SGD", "Adam", "Learned"]
    assert all(0 < float(value) < 2.5 for value in losses.values())


def test_tuning_finds_a_minimum_between_coarse_grid_points_and_ignores_nan(monkeypatch):
    def score(sgd, tasks):
        distance = abs(sgd.lr - 3**-1.5) + abs(sgd.momentum - 0.5)
        return torch.tensor([torch.nan if sgd.lr < 0.01 else distance])

    monkeypatch.setattr(learned, "score", score)
    _, best = learned.tune("SGD", dp.updaters.SGD, None)
    assert (best.lr, best.momentum) == (pytest.approx(3**-1.5), 0.5)


def test_a_task_never_trains_on_its_query_images():
    task = learned.new_task(data.Images(torch.zeros(300, 2), torch.arange(300)))
    assert not torch.isin(task.batches.y, task.query.y).any()


def test_mnist_keeps_its_split_and_is_scaled(tmp_path):
    write_mnist(tmp_path)
    train, held_out = data.mnist(tmp_path)
    torch.testing.assert_close(train.x, torch.ones(800, 784))
    torch.testing.assert_close(held_out.x, torch.full((800, 784), 0.2))
    torch.testing.assert_close(train.y, torch.arange(800) % 10)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_test": None}, "must be a NumPy archive of the arrays"),
        ({"y_test": np.array([None])}, "must be a NumPy archive of the arrays"),
        ({"x_train": np.zeros((800, 28, 28))}, "but is float64"),
        ({"x_test": np.zeros((5, 28, 28), np.uint8)}, "with shape (5, 28, 28)"),
        ({"x_test": np.uint8(1)}, "with shape ()"),
        ({"y_train": np.full(800, 10)}, "from 0 to 9"),
        ({"y_train": np.zeros(799, int)}, "for each image"),
    ],
)
def test_a_bad_archive_is_refused(tmp_path, capsys, changes, message):
    write_mnist(tmp_path, **changes)
    assert message in refusal(capsys, "--data", tmp_path)


def test_a_bad_folder_or_file_is_refused(tmp_path, capsys):
    assert "is no folder" in refusal(capsys, "--data", tmp_path / "absent")
    assert "there is no mnist.npz" in refusal(capsys, "--data", tmp_path)
    (tmp_path / "mnist.npz").write_text("not an archive")
    assert "must be a NumPy archive" in refusal(capsys, "--data", tmp_path)


def test_missing_scikit_learn_names_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    assert "diffparams[demo]" in refusal(capsys)


def test_no_meta_steps_are_refused(capsys):
    assert "at least 1" in refusal(capsys, "--meta-steps", 0)
