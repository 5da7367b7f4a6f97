"""Checks and times the accelerator that JAX finds, and prints one table. A CPU gets small sizes."""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from act3d_jax.model.architecture import Architecture
from act3d_jax.model.loading import model_folder
from act3d_jax.runtime.cli import run_command
from act3d_jax.runtime.cluster import claim_gpu_memory
from act3d_jax.runtime.hardware import Hardware
from act3d_jax.runtime.schema import Config, DataSettings
from scripts.benchmarks.processes import run_apart
from scripts.benchmarks.sizes import SIZES
from scripts.benchmarks.workload import make_workload
from scripts.checks.episodes import real_episodes
from scripts.checks.grpo_step import grpo_step
from scripts.checks.kernels import kernel_parity, kernel_speed
from scripts.checks.logits import logit_parity
from scripts.checks.projection import project_hours
from scripts.checks.prompts import chat_prompt, scripted_prompt
from scripts.checks.table import Row, as_table, attempt

PATIENCE = 600  # Seconds until a check counts as hung.


def main() -> None:
    parser = argparse.ArgumentParser("scripts/accelerator_check.sh", description=__doc__)
    parser.add_argument(
        "--model", help="a Hugging Face folder or hub id, to check in place of a random model"
    )
    name, start = parser.parse_args().model, time.monotonic()
    folder = None if name is None else model_folder(name, DataSettings().cache)
    if folder:
        Architecture.read(folder)  # Refuses another kind of model now.
    claim_gpu_memory()
    # This process never opens a device, since a TPU serves one process at a time.
    hardware = run_apart(Hardware.present)
    with tempfile.TemporaryDirectory() as scratch:
        rows = _apart("Kernels", kernel_parity, hardware)
        rows += (
            _given_model(hardware, Path(scratch), folder)
            if folder
            else _random_model(hardware, Path(scratch))
        )

    print("".join(f"{row.text}\n\n" for row in rows if row.text), end="")
    print(f"{hardware}, {name or 'random weights'}, {time.monotonic() - start:.0f} s")
    if hardware.platform == "cpu":
        print("JAX found no accelerator, so the sizes are small and the timings say little.")
    print(as_table(rows))
    sys.exit(any(row.verdict == "FAIL" for row in rows))


def _random_model(hardware: Hardware, scratch: Path) -> list[Row]:
    size, groups = ("tiny", 1) if hardware.platform == "cpu" else ("short", 2)
    workload = run_apart(make_workload, scratch, SIZES[size], groups)
    return [
        *_apart("Logits", logit_parity, workload.model_folder, *scripted_prompt(workload)),
        *attempt("GRPO step", grpo_step, workload, PATIENCE),
        *_apart("Kernel speed", kernel_speed, hardware),
    ]


def _given_model(hardware: Hardware, scratch: Path, folder: Path) -> list[Row]:
    size, tokens = (SIZES["tiny"], 384) if hardware.platform == "cpu" else (SIZES["paper"], 3072)
    frame = {"width": size.frame_width, "height": size.frame_height}
    config = Config.model_validate({"model": {"dtype": "bfloat16"}, "env": frame, "grpo": {"tokens": tokens}})
    return [
        *_apart("Logits", logit_parity, folder, *chat_prompt(config, folder)),
        *_apart("Episodes", real_episodes, config, folder, scratch),
        *_apart("Projection", project_hours, folder, size, scratch),
    ]


def _apart(name: str, check: Callable[..., list[Row]], *arguments: Any) -> list[Row]:
    start = time.monotonic()
    rows = attempt(name, lambda: run_apart(check, *arguments, patience=PATIENCE))
    print(f"{name}: done in {time.monotonic() - start:.0f} s", file=sys.stderr)
    return rows


if __name__ == "__main__":
    run_command(main)
