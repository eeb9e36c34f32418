import runpy
from unittest import mock


def run_demo(*argv):
    """Run `python -m diffparams` with these arguments, in this process."""
    with mock.patch("sys.argv", ["diffparams", *map(str, argv)]):
        runpy.run_module("diffparams", run_name="__main__")
