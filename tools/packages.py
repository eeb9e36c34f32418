"""Install the wheel, the sdist and the repository's git URL, and run the demo from each.

python -m tools.packages [DEMO ARGUMENTS...]

Each goes into a new environment that has nothing but the declared dependencies. Those are linked
from the running environment, so torch is not installed again. The git URL gives the last commit.
"""

from __future__ import annotations

import importlib.metadata
import os
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def run(*command: Any, cwd: Path, check: bool = True, **options: Any) -> Any:
    """Run a command that cannot import the checkout by accident."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(command, cwd=cwd, env=env, check=check, text=True, **options)


def link(requirements: Iterable[str], site: Path) -> None:
    """Make these installed distributions, and all that they require, appear in `site`."""
    pending, seen = [(text, {""}) for text in requirements], set()
    while pending:
        text, extras = pending.pop()
        needed = Requirement(text)
        applies = not needed.marker or any(needed.marker.evaluate({"extra": e}) for e in extras)
        if applies and text not in seen:
            seen.add(text)
            found = importlib.metadata.distribution(needed.name)
            pending += [(other, {"", *needed.extras}) for other in found.requires or ()]
            for name in {file.parts[0] for file in found.files or ()} - {"..", "__pycache__"}:
                if not (site / name).is_symlink():
                    (site / name).symlink_to(found.locate_file(name))


def try_out(source: str, folder: Path, demo_arguments: list[str]) -> None:
    """Install `source` in a new environment in `folder`, and run the demo there."""
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    link(PROJECT["dependencies"], site)
    run(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", source, cwd=folder)

    tracked = run("git", "ls-files", "diffparams", cwd=ROOT, capture_output=True).stdout.split()
    if missing := [name for name in tracked if not (site / name).exists()]:
        sys.exit(f"{source} lacks {', '.join(missing)}.")
    bare = run(python, "-m", "diffparams", cwd=folder, check=False, capture_output=True)
    if bare.returncode != 2 or "scikit-learn, which is not installed" not in bare.stderr:
        sys.exit(f"Without scikit-learn, the demo should ask for it. It said:\n{bare.stderr}")
    link(PROJECT["optional-dependencies"]["demo"], site)
    run(python, "-m", "diffparams", *demo_arguments, cwd=folder)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run(sys.executable, "-m", "build", "--quiet", "--outdir", folder, ROOT, cwd=folder)
        (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
        sources = {"wheel": str(wheel), "sdist": str(sdist), "git": f"git+{ROOT.as_uri()}"}
        for kind, source in sources.items():
            print(f"== {kind}", flush=True)
            try_out(source, folder / kind, sys.argv[1:])


if __name__ == "__main__":
    main()
