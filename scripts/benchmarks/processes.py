"""Fresh processes, so that each job has the device and its memory to itself."""

import faulthandler
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any


def new_process(patience: float | None = None) -> ProcessPoolExecutor:
    """After `patience` seconds, the process prints where it is stuck and ends."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare, (patience,))


def run_apart[Result](
    function: Callable[..., Result], *arguments: Any, patience: float | None = None
) -> Result:
    with new_process(patience) as process:
        return process.submit(function, *arguments).result()


def _prepare(patience: float | None) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Only the report goes to standard output.
    if patience:
        faulthandler.dump_traceback_later(patience, exit=True)
