"""A run's folder: what lies where, and whether a config may continue it."""

import fcntl
import json
from collections.abc import Generator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from etils import epath

from act3d_jax import bucket
from act3d_jax.errors import Act3dError
from act3d_jax.runtime.config import flatten
from act3d_jax.runtime.files import AnyPath, as_path, exists, is_remote, read_if_present, write_json
from act3d_jax.runtime.lease import leased
from act3d_jax.runtime.schema import Config

STAGES = ("sft", "grpo")
TEMPLATE = "template"
_LOCK = ".act3d-run"
# These change where, how fast or how long a run goes, but not what it has learnt so far.
_FREE = (
    *("workdir", "data.", "checkpoint.", "render.", "rollout.", "packing.", "mesh.", "eval."),
    *("model.remat", "model.kernels", "judge.url", "judge.concurrency", "judge.timeout"),
    *(f"{stage}.{name}" for stage in STAGES for name in ("steps", "epochs", "validate_every")),
)
_GRPO_ONLY = ("grpo.", "reward.", "judge.")


def is_committed(checkpoint: AnyPath) -> bool:
    """Orbax renames a local folder once it is whole. On a bucket it writes in place, and this file last."""
    path = as_path(checkpoint)
    return bucket.describe(str(path / "commit_success.txt")) is not None if is_remote(path) else path.is_dir()


def validated_stages(settings: Mapping[str, Any]) -> list[str]:
    """The stages that run and validate, from a config as `config.json` holds it."""
    return [
        stage for stage in STAGES if settings[stage]["steps"] != 0 and settings[stage].get("validate_every")
    ]


class Workdir:
    def __init__(self, path: AnyPath) -> None:
        path = as_path(path)
        self.path = path if is_remote(path) else as_path(Path(path).resolve())
        self.checkpoints = self.path / "checkpoints"
        self.template = self.checkpoints / TEMPLATE

    def last_step(self, stage: str) -> int:
        folder = self.checkpoints / stage
        if is_remote(folder):
            names = bucket.folders_in(str(folder))
        else:
            names = [step.name for step in Path(folder).glob("*")]
        steps = sorted((int(name) for name in names if name.isdigit()), reverse=True)
        return next((step for step in steps if is_committed(folder / str(step))), 0)

    def last_checkpoint(self, *stages: str) -> epath.Path | None:
        """The newest step of the latest of `stages` that has one."""
        found = (
            self.checkpoints / stage / str(step)
            for stage in reversed(stages)
            if (step := self.last_step(stage))
        )
        return next(found, None)

    @contextmanager
    def locked(self) -> Generator[None]:
        lock = self.path / _LOCK
        if not exists(lock) and not exists(self.template):
            ours = ("config.json", "metrics.jsonl", "summary.json", "checkpoints", "export", "eval")
            if taken := [name for name in ours if exists(self.path / name)]:
                raise Act3dError(
                    f"{self.path} is not a run's folder, and a run would overwrite its {taken[0]}."
                )
        with ExitStack() as stack:
            try:
                if is_remote(lock):
                    stack.enter_context(leased(str(lock)))
                else:
                    self.path.mkdir(parents=True, exist_ok=True)
                    fcntl.flock(stack.enter_context(lock.open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Act3dError(f"Another run is using {self.path}.") from None
            yield

    def check_config(self, config: Config) -> None:
        if saved := read_if_present(self.path / "config.json"):
            settings = {
                key: value for key, value in flatten(config.model_dump()).items() if not key.startswith(_FREE)
            }
            self._require_same(flatten(json.loads(saved)), settings)

    def begin(self, config: Config, steps: Mapping[str, int], facts: Mapping[str, str]) -> None:
        """Records the run and `facts` about its inputs, unless they contradict the checkpoints here."""
        if saved := read_if_present(self.path / "inputs.json"):
            self._require_same(json.loads(saved), facts, self._validation_advice(config))
        for stage in STAGES:
            if (done := self.last_step(stage)) > steps[stage]:
                raise Act3dError(f"{self.path} is at {stage} step {done}, past {stage}.steps={steps[stage]}.")
        if self.last_step("grpo") and self.last_step("sft") != steps["sft"]:
            raise Act3dError(
                f"GRPO in {self.path} began at SFT step {self.last_step('sft')}, so sft.steps cannot change."
            )
        write_json(self.path / "config.json", config.model_dump())
        write_json(self.path / "inputs.json", facts)

    def _validation_advice(self, config: Config) -> str:
        """`validate_every` is free to change, except where that changes the training data."""
        saved = read_if_present(self.path / "config.json")
        now = validated_stages(config.model_dump())
        if not saved or (before := validated_stages(json.loads(saved))) == now:
            return ""
        return (
            f" Validation holds scenes out of training, and was on for {' and '.join(before) or 'no stage'}"
            f" but is now on for {' and '.join(now) or 'none'}. Set validate_every to match, or"
        )

    def _require_same(self, before: Mapping[str, Any], now: Mapping[str, Any], advice: str = "") -> None:
        if not self.last_checkpoint(*STAGES):
            return
        in_grpo = self.last_step("grpo")
        changes = [
            f"{key} was {before[key]!r}, now {value!r}"
            for key, value in now.items()
            if before.get(key, value) != value and (in_grpo or not key.startswith(_GRPO_ONLY))
        ]
        if changes:
            fix = f"{advice} choose" if advice else " Choose"
            raise Act3dError(
                f"{self.path} holds a different run: {'; '.join(changes)}.{fix} a new --workdir."
            )
