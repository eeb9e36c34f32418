"""Building runs no foreign code, and does not depend on how the process treats warnings."""

import importlib
import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import diffparams as dp
from diffparams._compile import background
from diffparams._compile.build_request import TorchSettings

pytestmark = [pytest.mark.cpu, pytest.mark.skipif(os.name != "posix", reason="needs file modes")]


@pytest.mark.slow
@pytest.mark.inductor
@pytest.mark.parametrize("opened", ["the folder", "its parent"])
def test_a_cache_that_others_can_write_to_is_not_used(opened, tmp_path, monkeypatch, caplog):
    folder = tmp_path / "project" / "cache"
    folder.mkdir(parents=True)
    (folder if opened == "the folder" else folder.parent).chmod(0o757)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder))

    x = torch.randn(4)
    assert_close(dp.compile(torch.tanh)(x), x.tanh())
    assert not list(folder.iterdir())
    assert f"other users can write to {folder}" in caplog.text
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(folder)


@pytest.mark.inductor
def test_with_no_folder_for_compiled_code_it_runs_uncompiled(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    # torch itself makes the folder when its compiler is first imported.
    importlib.import_module("torch._inductor.compile_fx")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.warns(UserWarning, match="uncompiled.*TORCHINDUCTOR_CACHE_DIR"):
        assert dp.compile(torch.tanh)(torch.zeros(())) == 0


@pytest.mark.slow
@pytest.mark.inductor
def test_the_background_process_imports_nothing_from_the_working_directory(tmp_path, monkeypatch):
    for name in ("json", "numpy", "sitecustomize"):
        (tmp_path / f"{name}.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    feeder = background._Feeder()
    monkeypatch.setattr(background, "_feeder", feeder)
    monkeypatch.setattr(background, "_IDLE_SECONDS", 0)
    cache = tmp_path / "cache"
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(cache))
    monkeypatch.setattr(sys, "path", [*sys.path, ""])
    monkeypatch.chdir(tmp_path)

    dp.compile(torch.atan, background=True)(torch.ones(2))
    feeder._thread.join(timeout=600)
    assert list(cache.rglob("*.so"))
    assert not (tmp_path / "imported").exists()


def test_the_precision_of_products_is_among_the_settings_that_a_build_takes_along():
    before = TorchSettings.capture()
    try:
        torch.set_float32_matmul_precision("high")
        with_tf32 = TorchSettings.capture()
        before.apply()
        assert not torch.backends.cuda.matmul.allow_tf32
        with_tf32.apply()
        assert torch.backends.cuda.matmul.allow_tf32
    finally:
        before.apply()
    assert TorchSettings.capture() == before != with_tf32


@pytest.mark.slow
@pytest.mark.inductor
def test_a_first_build_passes_where_warnings_are_errors(tmp_path):
    code = (
        "import warnings, torch, diffparams as dp\n"
        "print(dp.compile(torch.expm1)(torch.zeros(())).item())\n"
        "warnings.warn('mine', DeprecationWarning)"
    )
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", code],
        env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.stdout == "0.0\n", done.stderr
    assert done.stderr.endswith("DeprecationWarning: mine\n")
