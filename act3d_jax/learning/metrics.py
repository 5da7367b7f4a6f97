"""A stage's figures, in `metrics.jsonl`, TensorBoard and a progress bar."""

import json
from collections.abc import Callable, Generator
from contextlib import contextmanager
from pathlib import Path

from tensorboardX import SummaryWriter
from tqdm import tqdm

from act3d_jax.runtime.files import write_atomically

_ON_BAR = ("loss", "reward", "accuracy", "moves")


@contextmanager
def metrics_log(
    run: Path, stage: str, done: int, steps: int
) -> Generator[Callable[[int, dict[str, float]], None]]:
    path = run / "metrics.jsonl"
    _forget_after(path, stage, done)
    with (
        path.open("a", buffering=1) as lines,
        SummaryWriter(str(run / "tensorboard" / stage), purge_step=done + 1, flush_secs=10) as board,
        tqdm(desc=stage, initial=done, total=steps, unit="step", mininterval=1) as bar,
    ):

        def log(step: int, figures: dict[str, float]) -> None:
            lines.write(json.dumps({"stage": stage, "step": step, **figures}) + "\n")
            for name, value in figures.items():
                board.add_scalar(name, value, step)
            bar.set_postfix({name: figures[name] for name in _ON_BAR if name in figures}, refresh=False)
            bar.update()

        yield log


def _forget_after(path: Path, stage: str, step: int) -> None:
    """Steps since the last checkpoint are about to run again, and a kill may have left half a line."""
    if path.exists():
        lines = [line for line in path.read_text().splitlines(keepends=True) if line.endswith("}\n")]
        kept = (line for line in lines if (row := json.loads(line))["stage"] != stage or row["step"] <= step)
        write_atomically(path, "".join(kept))
