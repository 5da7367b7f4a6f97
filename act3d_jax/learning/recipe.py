"""A whole run: SFT, GRPO, evaluation and export, skipping whatever is already done."""

import json
import logging
import math
import os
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
    facts = {f"{stage}.data": fingerprint(records[stage]) for stage in STAGES if steps[stage]}
    if base.step and not steps["sft"]:  # Another run may have trained on since it became the reference.
        facts["grpo.reference"] = str(base.step)
    run.begin(config, steps, facts)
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
            summary.forget_from(stage)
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

    def forget_from(self, stage: str) -> None:
        """Training `stage` outdates its entry and all later ones, even if it ends at the same step."""
        earlier = STAGES[: STAGES.index(stage)]
        self._entries = {name: entry for name, entry in self._entries.items() if name in earlier}
        write_json(self._path, self._entries)

    def evaluate(self, name: str, checkpoint: Checkpoint) -> None:
        config = self._arena.config
        conditions = {
            "checkpoint": os.path.relpath(checkpoint.step or checkpoint.files, self._run.path),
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
