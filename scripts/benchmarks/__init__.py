"""The work that `scripts/benchmark.py` times, and the sides that do it."""
