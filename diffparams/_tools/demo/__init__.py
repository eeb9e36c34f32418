"""The demo: both main jobs on real data, written on the public API alone."""
