"""Benchmarks of diffparams against its peers: `python -m bench --help`."""
