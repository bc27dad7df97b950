"""Timings of pmoe beside its peers: `python -m benchmarks SUITE`."""
