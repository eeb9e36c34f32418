"""Finished programs on disk."""

import ctypes
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import diffparams as dp
from diffparams._compile import backends
from diffparams._compile.native.cpu_loop import store
from diffparams._torch import inductor
from diffparams._utils.cache import clear_all

pytestmark = [pytest.mark.cpu, pytest.mark.inductor]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    return tmp_path / "diffparams"


@pytest.fixture(scope="module")
def library():
    return inductor.load_kernels('extern "C" int seven() { return 7; }', [])[0]


def test_a_stored_program_runs_without_inductor(folder, monkeypatch):
    x = torch.randn(7)
    for _ in range(2):
        clear_all()
        assert_close(dp.compile(torch.sin)(x), x.sin())
        monkeypatch.setattr(backends, "native_code", lambda *_: pytest.fail("it compiled again"))
    assert len(list(folder.iterdir())) == 1


def renamed(entry):
    shutil.copytree(entry, entry.with_name("b"))
    return "b"


def rewritten(entry):
    manifest = json.loads((entry / "entry.json").read_text())
    (entry / "entry.json").write_text(json.dumps(manifest | {"description": "two"}))


DAMAGE = {
    "cut short": lambda entry: (entry / "0.so").write_bytes((entry / "0.so").read_bytes()[:99]) * 0,
    "missing": lambda entry: (entry / "0.so").unlink(),
    "no json": lambda entry: (entry / "entry.json").write_bytes(b"\xff") * 0,
    "another description": rewritten,
    "another key's": renamed,
    "writable by others": lambda entry: (entry / "0.so").chmod(0o666),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_or_foreign_entry_is_made_again(damage, folder, library):
    store.save("a", store.StoredBuild([library], "one"))
    name = DAMAGE[damage](folder / "a") or "a"
    assert store.load(name) is None
    store.save(name, store.StoredBuild([library], "one"))
    (loaded,), description = store.load(name)
    assert (loaded.seven(), description) == (7, "one")


@pytest.mark.parametrize("opened", [lambda path: path, lambda path: path.parent])
def test_a_folder_that_others_can_write_is_not_loaded_from(opened, folder, library, monkeypatch):
    store.save("a", store.StoredBuild([library], ""))
    opened(folder).chmod(0o777)
    monkeypatch.setattr(ctypes, "CDLL", lambda *_: pytest.fail("it was loaded"))
    assert store.load("a") is None


def test_writers_may_race_and_the_size_is_bounded(folder, library, monkeypatch):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: store.save("a", store.StoredBuild([library], "")), range(8)))
    assert [path.name for path in folder.iterdir()] == ["a"]
    monkeypatch.setattr(store, "MAX_BYTES", 2.5 * (folder / "a" / "0.so").stat().st_size)
    for name in "bcd":
        store.save(name, store.StoredBuild([library], ""))
    assert len(list(folder.iterdir())) == 2


def test_the_key_holds_the_compiler_and_inductors_options(monkeypatch):
    keys = {store.key("graph"), store.key("graph"), store.key("other")}
    with torch._inductor.config.patch({"cpp.enable_unsafe_math_opt_flag": True}):
        keys.add(store.key("graph"))
    monkeypatch.setenv("CXX", "another")
    assert len(keys | {store.key("graph")}) == 4
