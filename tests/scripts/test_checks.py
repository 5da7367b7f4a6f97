import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from act3d_jax.episode.prompts import Prompts
from act3d_jax.learning.scratch_model import write_scratch_model
from act3d_jax.model.kernels import plain
from act3d_jax.runtime.hardware import Hardware
from act3d_jax.runtime.schema import Config
from scripts.benchmarks.processes import run_apart
from scripts.benchmarks.torch_presence import torch_obstacle
from scripts.checks import __main__ as command
from scripts.checks.kernels import kernel_parity
from scripts.checks.projection import project
from scripts.checks.table import attempt
from tests.support.commands import users_environment

SCRIPT = Path(__file__).parents[2] / "scripts/accelerator_check.sh"
CPU = Hardware.named("cpu-1")


def check(folder, *arguments, **environment):
    quick = {"PYTHON": sys.executable, "JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    return subprocess.run(
        [SCRIPT, *arguments], capture_output=True, text=True, cwd=folder, env=os.environ | quick | environment
    )


def verdicts(output):
    _, table = re.split(r"^Check +Result +Figure\n", output, flags=re.MULTILINE)
    return dict(re.split(r"  +", line)[:2] for line in table.splitlines())


@pytest.mark.slow
def test_without_pytorch_the_rows_that_need_it_are_skipped_and_the_rest_pass(tmp_path):
    done = check(tmp_path, PYTHONPATH=users_environment()["PYTHONPATH"])
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    rows = verdicts(done.stdout)
    assert rows.pop("Logits, float32 against transformers") == "skipped"
    assert rows.pop("GRPO step, PyTorch baseline") == "skipped"
    assert done.stdout.count("torch is not installed") == 2
    assert list(rows.values()) == ["pass"] * 5 + ["measured"] * 4


@pytest.mark.slow
def test_a_given_model_is_compared_played_and_projected(tmp_path):
    write_scratch_model(tmp_path / "model", 0, Prompts())
    done = check(tmp_path, "--model=model")
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    rows = verdicts(done.stdout)
    assert rows["Logits, float32 against transformers"] == rows["Sampler against trainer, bfloat16"] == "pass"
    assert rows["The recipe at those rates"] == "projected"
    assert "<|vision_start|>[image]<|vision_end|>" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        (["--model=./absent"], {}, "no model folder ./absent"),
        ([], {"PYTHON": "/absent"}, "There is no /absent"),
    ],
)
def test_a_mistake_gets_a_message(tmp_path, arguments, environment, message):
    done = check(tmp_path, *arguments, **environment)
    assert done.returncode == 1
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_a_wrong_a_nan_and_a_refused_kernel_each_fail_their_row_and_the_command(monkeypatch, capsys):
    def refuse(*_):
        raise NotImplementedError("Unsupported head size.\nMore.")

    right = plain.attend_packed
    monkeypatch.setattr(plain, "attend_packed", lambda q, k, v, index: right(q, k, v, index + 1))
    monkeypatch.setattr(plain, "attend_cached", refuse)
    monkeypatch.setattr(plain, "attend_patches", lambda q, k, v: q * float("nan"))
    monkeypatch.setattr(command, "run_apart", lambda job, *_, **__: job(CPU) if job is kernel_parity else CPU)
    monkeypatch.setattr(command, "_random_model", lambda *_: [])
    monkeypatch.setattr(command, "claim_gpu_memory", lambda: None)
    monkeypatch.setattr(sys, "argv", ["check"])
    with pytest.raises(SystemExit) as ending:
        command.main()
    output = capsys.readouterr().out
    assert ending.value.code == 1
    assert list(verdicts(output).values()) == ["FAIL"] * 3
    assert output.count("relative error") == 2
    assert "NotImplementedError: Unsupported head size.\n" in output


def test_a_check_that_hangs_fails():
    (row,) = attempt("Sleep", lambda: run_apart(time.sleep, 500, patience=0.1))
    assert row.verdict == "FAIL"


def test_the_baseline_is_not_run_beside_a_tpu():
    assert torch_obstacle("tpu") == "PyTorch cannot use a TPU"


def test_hours_follow_the_recipes_episodes():
    hours = project({"rollout": 20, "update": 16, "scoring_in_update": 4}, 10, Config())
    assert hours == pytest.approx({"sft": 600 * 16 * 1.2 / 3600, "grpo": 100 * 512 * 3.6 / 3600})
