"""A stage's figures, in `metrics.jsonl`, TensorBoard and a progress bar."""

import json
import time
from collections.abc import Generator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto import event_pb2
from tensorboardX.summary import scalar
from tqdm import tqdm

from act3d_jax.runtime.files import AnyPath, is_remote, locate, read_if_present, write_atomically

UPLOAD_SECONDS = 30.0
_LINES = "metrics.jsonl"
_ON_BAR = ("loss", "reward", "accuracy", "moves")


class MetricsLog:
    """Appends to local files. A bucket cannot append, so it gets whole copies of them."""

    def __init__(self, run: str, stage: str, done: int, steps: int, stack: ExitStack) -> None:
        self._run, self._stage, self._uploaded = run, stage, time.monotonic()
        self._folder = Path(stack.enter_context(TemporaryDirectory()) if is_remote(run) else run)
        write_atomically(
            self._folder / _LINES, _up_to(read_if_present(f"{run}/{_LINES}") or b"", stage, done)
        )
        self._lines = stack.enter_context((self._folder / _LINES).open("a", buffering=1))
        (board := self._folder / "tensorboard" / stage).mkdir(parents=True, exist_ok=True)
        # SummaryWriter's flush would leave events behind in its queue.
        self._board = stack.enter_context(closing(EventsWriter(str(board / "events"))))
        # Makes TensorBoard drop what an interrupted run logged from this step on.
        self._write_event(step=done + 1, session_log={"status": "START"})
        self._bar = stack.enter_context(
            tqdm(desc=stage, initial=done, total=steps, unit="step", mininterval=1)
        )

    def __call__(self, step: int, figures: dict[str, float]) -> None:
        self._lines.write(json.dumps({"stage": self._stage, "step": step, **figures}) + "\n")
        for name, value in figures.items():
            self._write_event(step=step, summary=scalar(name, value))
        self._board.flush()
        self._bar.set_postfix({name: figures[name] for name in _ON_BAR if name in figures}, refresh=False)
        self._bar.update(step - self._bar.n)
        if time.monotonic() - self._uploaded >= UPLOAD_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Once this returns, a kill loses nothing that has been logged."""
        if is_remote(self._run):
            for file in (self._folder / _LINES, *self._folder.glob("tensorboard/*/*")):
                write_atomically(f"{self._run}/{file.relative_to(self._folder)}", file.read_bytes())
        self._uploaded = time.monotonic()

    def _write_event(self, **fields: Any) -> None:
        event = event_pb2.Event(wall_time=time.time(), **fields)  # ty: ignore[missing-attribute]
        self._board.write_event(event)


@contextmanager
def metrics_log(run: AnyPath, stage: str, done: int, steps: int) -> Generator[MetricsLog]:
    with ExitStack() as stack:
        log = MetricsLog(locate(run), stage, done, steps, stack)
        stack.callback(log.flush)
        yield log


def _up_to(text: bytes, stage: str, step: int) -> bytes:
    """Steps since the last checkpoint are about to run again, and a kill may have left half a line."""
    lines = [line for line in text.splitlines(keepends=True) if line.endswith(b"}\n")]
    return b"".join(
        line for line in lines if (row := json.loads(line))["stage"] != stage or row["step"] <= step
    )
