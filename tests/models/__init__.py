import os

FULL = os.environ.get("DIFFPARAMS_BACKEND") == "inductor"
"""Whether this is `make test-full`, which also runs the compiled cells that take long."""
