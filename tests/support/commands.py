"""Runs the commands as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path


def users_environment():
    """Users need no PyTorch, and the libraries that would find it spend seconds on importing it."""
    return os.environ | {"PYTHONPATH": str(Path(__file__).with_name("without_torch"))}


def settings(**values):
    return [f"--config.{name.replace('__', '.')}={value}" for name, value in values.items()]


SHORT_RUN = [
    "--config=quickstart",
    *settings(
        procedural__rooms=40, procedural__eval_rooms=10, sft__steps=120, sft__batch=8, sft__warmup_steps=10
    ),
    *settings(grpo__steps=4, grpo__prompts=4, checkpoint__every=40, checkpoint__keep=2),
]


def command(name, *arguments, fails=False, cwd=None):
    """Returns what it printed. A failure must be a message, not a traceback."""
    done = subprocess.run(
        [sys.executable, "-m", f"act3d_jax.{name}", *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=users_environment(),
    )
    assert (done.returncode != 0) == fails, done.stderr[-3000:]
    assert "Traceback" not in done.stderr, done.stderr[-3000:]
    return done.stdout + done.stderr


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
