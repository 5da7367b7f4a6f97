"""A run's evaluations, in `summary.json`."""

import json
import logging
import posixpath
from typing import Any

from act3d_jax.data.builder import fingerprint
from act3d_jax.episode.records import Question
from act3d_jax.learning.checkpoints import Checkpoint
from act3d_jax.model.qwen import Qwen35
from act3d_jax.rollout.arena import Arena
from act3d_jax.rollout.evaluation import evaluate
from act3d_jax.runtime import hosts
from act3d_jax.runtime.files import read_if_present, write_json
from act3d_jax.runtime.workdir import STAGES, Workdir

logger = logging.getLogger(__name__)


class Summary:
    """An entry is measured again only if its weights, questions or sampling have changed."""

    def __init__(self, arena: Arena, like: Qwen35, questions: list[Question], run: Workdir) -> None:
        self._arena, self._like, self._questions, self._run = arena, like, questions, run
        self._path = run.path / "summary.json"
        self._entries: dict[str, Any] = hosts.on_first(
            lambda: json.loads(read_if_present(self._path) or "{}")
        )

    def forget_from(self, stage: str) -> None:
        """Training `stage` outdates its entry and all later ones, even if it ends at the same step."""
        earlier = STAGES[: STAGES.index(stage)]
        self._entries = {name: entry for name, entry in self._entries.items() if name in earlier}
        self._write()

    def evaluate(self, name: str, checkpoint: Checkpoint) -> None:
        config = self._arena.config
        conditions = {
            "checkpoint": posixpath.relpath(str(checkpoint.step), str(self._run.path))
            if checkpoint.step
            else config.model.path,
            "questions": fingerprint(self._questions),
            "temperature": config.eval.temperature,
            "judge": f"{config.judge.kind} {config.judge.model}".strip(),
        }
        if self._entries.get(name, {}).get("conditions") != conditions:
            model, output = checkpoint.load(self._like, self._arena.mesh), self._run.path / "eval" / name
            scores = evaluate(self._arena, model, self._questions, output, may_move=name != "first_view")
            self._entries[name] = scores | {"conditions": conditions}
            self._write()
        figures = map(self._entries[name].get, ("accuracy", "moves", "questions"))
        logger.info("%s: accuracy %.3f, %.1f moves, %d questions", name, *figures)

    def _write(self) -> None:
        hosts.on_first(lambda: write_json(self._path, self._entries))
