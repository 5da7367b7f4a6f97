"""A whole run: SFT, GRPO, evaluation and export, skipping whatever is already done."""

import json
import logging
import math
from collections.abc import Iterator
from typing import Any

import jax

from act3d_jax.data.builder import build_dataset, fingerprint
from act3d_jax.data.corpus import Corpus
from act3d_jax.data.pipeline import batches
from act3d_jax.learning.checkpoints import Checkpoint
from act3d_jax.learning.grpo import grpo_steps
from act3d_jax.learning.learner import Learner
from act3d_jax.learning.loop import train_stage
from act3d_jax.learning.packing import Packer
from act3d_jax.learning.sft import sft_steps
from act3d_jax.model.exporting import export, write_template
from act3d_jax.model.qwen import in_compute_type
from act3d_jax.rollout.arena import Arena
from act3d_jax.rollout.evaluation import evaluate
from act3d_jax.runtime.files import write_json
from act3d_jax.runtime.schema import StageSettings
from act3d_jax.runtime.workdir import STAGES, Workdir

logger = logging.getLogger(__name__)


def run_recipe(arena: Arena, corpus: Corpus, base: Checkpoint, run: Workdir) -> None:
    config, mesh = arena.config, arena.mesh
    arena.check_prompts(corpus.all_questions())
    steps = {
        "sft": _step_count(config.sft, len(corpus.sft), config.sft.batch),
        "grpo": _step_count(config.grpo, len(corpus.grpo), config.grpo.prompts),
    }
    records = {"sft": corpus.sft, "grpo": corpus.grpo}
    run.begin(config, steps, {stage: fingerprint(records[stage]) for stage in STAGES if steps[stage]})
    if not run.last_checkpoint(*STAGES):
        write_template(base.files, run.template)

    def latest(*stages: str) -> Checkpoint:
        step = run.last_checkpoint(*stages)
        return Checkpoint(run.template, step) if step else base

    def sft(learner: Learner, packer: Packer, numbers: range) -> Iterator[dict[str, float]]:
        data = batches(build_dataset(corpus.sft, run.path / "datasets"), config.sft.batch, config.seed)
        return sft_steps(learner, arena, packer, data, numbers)

    def grpo(learner: Learner, packer: Packer, numbers: range) -> Iterator[dict[str, float]]:
        data = batches(build_dataset(corpus.grpo, run.path / "datasets"), config.grpo.prompts, config.seed)
        reference = jax.jit(in_compute_type)(latest("sft").load(config.model, mesh))
        return grpo_steps(learner, arena, packer, data, numbers, reference)

    summary = _Summary(arena, corpus, run)
    for stage, run_steps, initial in (("sft", sft, ()), ("grpo", grpo, ("sft",))):
        if run.last_step(stage) < steps[stage]:
            train_stage(stage, run_steps, steps[stage], latest(*initial), arena, run)
        if steps[stage]:
            summary.evaluate(stage, latest(stage))

    final = latest(*STAGES)
    export(final.load(config.model, mesh), run.template, run.path / "export", arena.environment.chat.stop_ids)
    summary.evaluate("first_view", final)
    logger.info("The trained model is in %s", run.path / "export")


def _step_count(stage: StageSettings, records: int, batch: int) -> int:
    return math.ceil(stage.epochs * records / batch) if stage.steps is None else stage.steps


class _Summary:
    """`summary.json`. An entry is measured again only if its weights, questions or sampling have changed."""

    def __init__(self, arena: Arena, corpus: Corpus, run: Workdir) -> None:
        self._arena, self._questions, self._run = arena, corpus.eval, run
        self._path = run.path / "summary.json"
        self._entries: dict[str, Any] = json.loads(self._path.read_bytes()) if self._path.exists() else {}

    def evaluate(self, name: str, checkpoint: Checkpoint) -> None:
        config = self._arena.config
        conditions = {
            "checkpoint": str(
                checkpoint.step.relative_to(self._run.path) if checkpoint.step else checkpoint.files
            ),
            "questions": fingerprint(self._questions),
            "temperature": config.eval.temperature,
            "judge": f"{config.judge.kind} {config.judge.model}".strip(),
        }
        if self._entries.get(name, {}).get("conditions") != conditions:
            model, output = checkpoint.load(config.model, self._arena.mesh), self._run.path / "eval" / name
            scores = evaluate(self._arena, model, self._questions, output, may_move=name != "first_view")
            self._entries[name] = scores | {"conditions": conditions}
            write_json(self._path, self._entries)
        entry = self._entries[name]
        logger.info(
            "%s: accuracy %.3f, %.1f moves, %d questions",
            name,
            *map(entry.get, ("accuracy", "moves", "questions")),
        )
