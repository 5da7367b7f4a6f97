"""The work that `scripts/benchmark.py` times, and the sides that do it."""

SIDES = {"baseline": "scripts.benchmarks.baseline:Baseline", "ours": "scripts.benchmarks.ours:Ours"}
