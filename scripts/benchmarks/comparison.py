"""Times the sides in turn, each in a process of its own, and sums up."""

import pkgutil
import resource
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol

from act3d_jax.errors import Act3dError
from scripts.benchmarks import SIDES
from scripts.benchmarks.processes import new_process, run_apart
from scripts.benchmarks.sizes import Size
from scripts.benchmarks.torch_presence import torch_obstacle
from scripts.benchmarks.workload import Workload, make_workload

PHASES = ("rollout", "update")


class Side(Protocol):
    """A trainer under test, built as `Side(workload, dtype)` with the compute type's name."""

    def warm_up(self) -> None:
        """Compile whatever `step` needs."""

    def step(self) -> dict[str, float]:
        """Run the whole script. Returns the seconds of each of `PHASES`, and any other figures to report."""


def compare(sides: list[str], dtypes: list[str], size: Size, groups: int, repeats: int) -> dict[str, Any]:
    """Time each of `SIDES` that is named, in each compute type."""
    with tempfile.TemporaryDirectory() as folder:
        # A child starts from its parent's peak memory, so PyTorch and the devices stay out of this process.
        workload = run_apart(make_workload, Path(folder), size, groups)
        if "baseline" in sides and (obstacle := run_apart(torch_obstacle, workload.platform)):
            raise Act3dError(f"The baseline cannot run, as {obstacle}. --sides=ours leaves it out.")
        by_dtype = {dtype: time_in_turn(sides, workload, dtype, repeats) for dtype in dtypes}
    figures = {name: {dtype: by_dtype[dtype][name] for dtype in dtypes} for name in sides}
    report: dict[str, Any] = {"platform": workload.platform, "work": count_work(workload), "sides": figures}
    fastest = {name: min(run["seconds"] for run in runs.values()) for name, runs in figures.items()}
    if {"baseline", "ours"} <= fastest.keys():
        report["ratio"] = fastest["baseline"] / fastest["ours"]
    return report


def time_in_turn(
    sides: list[str], workload: Workload, dtype: str, repeats: int, patience: float | None = None
) -> dict[str, dict[str, float]]:
    with ExitStack() as stack:
        processes = {name: stack.enter_context(new_process(patience)) for name in sides}
        warm_up_seconds = {}
        for name, process in processes.items():
            print(f"{name}, {dtype}: warming up", file=sys.stderr)
            warm_up_seconds[name] = process.submit(_start_side, SIDES[name], workload, dtype).result()
        steps: dict[str, list[dict[str, float]]] = {name: [] for name in sides}
        for repeat in range(repeats):
            for name, process in processes.items():
                print(f"{name}, {dtype}: step {repeat + 1} of {repeats}", file=sys.stderr)
                steps[name].append(process.submit(_step_side).result())
        return {
            name: _medians(steps[name])
            | {"warm_up_seconds": warm_up_seconds[name], "peak_gib": process.submit(_peak_gib).result()}
            for name, process in processes.items()
        }


def _medians(steps: list[dict[str, float]]) -> dict[str, float]:
    seconds = [sum(step[phase] for phase in PHASES) for step in steps]
    whole = {"seconds": statistics.median(seconds), "spread_seconds": max(seconds) - min(seconds)}
    return whole | {figure: statistics.median(float(step[figure]) for step in steps) for figure in steps[0]}


def count_work(workload: Workload) -> dict[str, int]:
    turns = [turn for episode in workload.episodes for turn in episode.turns]
    return {
        "episodes": len(workload.episodes),
        "frames": len(turns),
        "read_tokens": sum(len(turn.cue) for turn in turns),
        "sampled_tokens": sum(turn.length for turn in turns),
    }


# The rest runs in a side's own process.
_side: Side


def _start_side(class_name: str, workload: Workload, dtype: str) -> float:
    global _side
    _side = pkgutil.resolve_name(class_name)(workload, dtype)
    start = time.perf_counter()
    _side.warm_up()
    return time.perf_counter() - start


def _step_side() -> dict[str, float]:
    return _side.step()


def _peak_gib() -> float:
    """The peak resident memory of this process, without its render workers. Linux counts it in KiB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
