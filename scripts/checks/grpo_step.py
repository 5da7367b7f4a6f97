"""The GRPO benchmark as rows. Each side is timed alone, so that one can fail without the other."""

from importlib.util import find_spec

from scripts.benchmarks.comparison import time_in_turn
from scripts.benchmarks.processes import run_apart
from scripts.benchmarks.torch_presence import torch_obstacle
from scripts.benchmarks.workload import Workload
from scripts.checks.episodes import gap_row
from scripts.checks.table import Row, attempt

BASELINE = "GRPO step, PyTorch baseline"


def grpo_step(workload: Workload, patience: float) -> list[Row]:
    def timed(side: str) -> dict[str, float]:
        return time_in_turn([side], workload, "bfloat16", 1, patience)[side]

    def baseline() -> Row:
        if obstacle := run_apart(torch_obstacle, workload.platform):
            return Row(BASELINE, "skipped", obstacle)
        theirs = timed("baseline")
        figure = f"{_seconds(theirs)}: {theirs['seconds'] / ours['seconds']:.1f}x ours"
        if workload.platform == "gpu" and not find_spec("fla"):
            figure += ", without flash-linear-attention"
        return Row(BASELINE, "measured", figure)

    ours = timed("ours")
    step = Row(f"GRPO step, {len(workload.episodes)} episodes", "measured", _seconds(ours))
    return [gap_row(ours["logprob_gap"]), step, *attempt(BASELINE, baseline)]


def _seconds(figures: dict[str, float]) -> str:
    return f"{figures['seconds']:.3g} s (rollout {figures['rollout']:.3g}, update {figures['update']:.3g})"
