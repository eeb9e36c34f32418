"""The public surface. A line of `api.txt` may gain a keyword-only option, and must never break.

After adding to the API, renew the file with `python -m tests.test_api > tests/api.txt`.
"""

import dataclasses
import importlib.metadata
import inspect
import subprocess
import sys
from pathlib import Path

import diffparams as dp


def signature(function):
    found = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("diffparams")]
    names = {name for base in ours for name in vars(base)}
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    # Users get a Model or a record from a verb, so those constructors are not promised.
    built = cls is dp.LowRank or not (cls is dp.Model or dataclasses.is_dataclass(cls))
    special = {"__call__", "__init__"} if built else {"__call__"}
    return sorted(name for name in names if not name.startswith("_") or name in special)


def surface(owner, path):
    if inspect.ismodule(owner) or inspect.isclass(owner):
        yield path
        for name in owner.__all__ if inspect.ismodule(owner) else members(owner):
            yield from surface(getattr(owner, name, None), f"{path}.{name}")
    else:
        yield path + signature(owner) if inspect.isfunction(owner) else path


def test_public_signatures_match_the_snapshot():
    assert list(surface(dp, "dp")) == Path(__file__).with_name("api.txt").read_text().splitlines()


def test_importing_loads_no_compiler_and_no_extra():
    code = (
        "import sys, torch, optree, numpy, tqdm; before = set(sys.modules); "
        "import diffparams; print(*before); print(*sys.modules)"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    before, loaded = (set(line.split()) for line in run.stdout.splitlines())
    assert not loaded & {"torch._inductor", "torch._dynamo"}
    assert "diffparams.plot" in loaded
    installed = importlib.metadata.packages_distributions().keys() - sys.stdlib_module_names
    assert (loaded - before) & installed <= {"diffparams"}


if __name__ == "__main__":
    print(*surface(dp, "dp"), sep="\n")
