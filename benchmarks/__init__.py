"""Timings of SwarmStrategy beside its alternatives. Run them with `make benchmark`."""
