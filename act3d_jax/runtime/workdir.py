"""A run's folder: what lies where, and whether a config may continue it."""

import fcntl
import json
from collections.abc import Generator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from act3d_jax.errors import Act3dError
from act3d_jax.runtime.config import flatten
from act3d_jax.runtime.files import write_json
from act3d_jax.runtime.schema import Config

STAGES = ("sft", "grpo")
TEMPLATE = "template"
_LOCK = ".act3d-run"
# These change where, how fast or how long a run goes, but not what it has learnt so far.
_FREE = (
    *("workdir", "data.", "model.remat", "checkpoint.", "render.", "rollout.", "packing.", "mesh.", "eval."),
    *(
        "judge.url",
        "judge.concurrency",
        "judge.timeout",
        "sft.steps",
        "sft.epochs",
        "grpo.steps",
        "grpo.epochs",
    ),
)
_GRPO_ONLY = ("grpo.", "reward.", "judge.")


class Workdir:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().resolve()
        self.checkpoints = self.path / "checkpoints"
        self.template = self.checkpoints / TEMPLATE

    def last_step(self, stage: str) -> int:
        # Orbax gives a step its plain number only once it is whole.
        return max(
            (int(step.name) for step in self.checkpoints.glob(f"{stage}/*") if step.name.isdigit()), default=0
        )

    def last_checkpoint(self, *stages: str) -> Path | None:
        """The newest step of the latest of `stages` that has one."""
        found = (
            self.checkpoints / stage / str(step)
            for stage in reversed(stages)
            if (step := self.last_step(stage))
        )
        return next(found, None)

    @contextmanager
    def locked(self) -> Generator[None]:
        if not (self.path / _LOCK).exists() and not self.template.exists():
            ours = ("config.json", "metrics.jsonl", "summary.json", "checkpoints", "export", "eval")
            if taken := [name for name in ours if (self.path / name).exists()]:
                raise Act3dError(
                    f"{self.path} is not a run's folder, and a run would overwrite its {taken[0]}."
                )
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / _LOCK).open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Act3dError(f"Another run is using {self.path}.") from None
            yield

    def check_config(self, config: Config) -> None:
        if (saved := self.path / "config.json").exists():
            settings = {
                key: value for key, value in flatten(config.model_dump()).items() if not key.startswith(_FREE)
            }
            self._require_same(flatten(json.loads(saved.read_bytes())), settings)

    def begin(self, config: Config, steps: Mapping[str, int], facts: Mapping[str, str]) -> None:
        """Records the run and `facts` about its inputs, unless they contradict the checkpoints here."""
        if (saved := self.path / "inputs.json").exists():
            self._require_same(json.loads(saved.read_bytes()), facts)
        for stage in STAGES:
            if (done := self.last_step(stage)) > steps[stage]:
                raise Act3dError(f"{self.path} is at {stage} step {done}, past {stage}.steps={steps[stage]}.")
        if self.last_step("grpo") and self.last_step("sft") != steps["sft"]:
            raise Act3dError(
                f"GRPO in {self.path} began at SFT step {self.last_step('sft')}, so sft.steps cannot change."
            )
        write_json(self.path / "config.json", config.model_dump())
        write_json(saved, facts)

    def _require_same(self, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        if not self.last_checkpoint(*STAGES):
            return
        changes = [
            f"{key} was {before[key]!r}, now {value!r}"
            for key, value in now.items()
            if before.get(key, value) != value and (self.last_step("grpo") or not key.startswith(_GRPO_ONLY))
        ]
        if changes:
            raise Act3dError(
                f"{self.path} holds a different run: {'; '.join(changes)}. Choose a new --workdir."
            )
