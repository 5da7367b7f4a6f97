"""A whole run: SFT, GRPO, evaluation and export, skipping whatever is already done."""

import logging
import math
from functools import partial
from pathlib import Path
from typing import Any

import jax

from act3d_jax.data.builder import build_dataset, fingerprint
from act3d_jax.data.corpus import Corpus
from act3d_jax.learning.checkpoints import BASE, Checkpoint
from act3d_jax.learning.grpo import grpo_steps
from act3d_jax.learning.learner import Learner
from act3d_jax.learning.loop import train_stage
from act3d_jax.learning.packing import Packer
from act3d_jax.learning.sft import sft_steps
from act3d_jax.learning.store import OPTIMIZER, WEIGHTS, Saver, restore
from act3d_jax.learning.summary import Summary
from act3d_jax.model.blueprint import for_inference, new_adapters
from act3d_jax.model.exporting import write_template
from act3d_jax.model.qwen import Qwen35
from act3d_jax.model.tuning import by_name, filled, frozen, in_compute_type
from act3d_jax.rollout.arena import Arena
from act3d_jax.runtime import hosts
from act3d_jax.runtime.files import exists, is_remote
from act3d_jax.runtime.schema import StageSettings
from act3d_jax.runtime.workdir import STAGES, Workdir
from act3d_jax.staging import cache_folder

logger = logging.getLogger(__name__)


class Recipe:
    def __init__(self, arena: Arena, corpus: Corpus, like: Qwen35, base: Checkpoint, run: Workdir) -> None:
        self._arena, self._corpus, self._like, self._base, self._run = arena, corpus, like, base, run
        self._config = config = arena.config
        self._records = {"sft": corpus.sft, "grpo": corpus.grpo}
        self._steps = {
            "sft": _step_count(config.sft, len(corpus.sft), config.sft.batch),
            "grpo": _step_count(config.grpo, len(corpus.grpo), config.grpo.prompts),
        }
        self._done = hosts.on_first(lambda: {stage: run.last_step(stage) for stage in STAGES})

    def run(self) -> None:
        run, steps = self._run, self._steps
        facts = {f"{stage}.data": fingerprint(self._records[stage]) for stage in STAGES if steps[stage]}
        hosts.on_first(lambda: run.begin(self._config, steps, facts))
        if not any(self._done.values()):
            hosts.on_first(lambda: write_template(self._base.files, run.template))

        summary = Summary(self._arena, for_inference(self._like), self._corpus.eval, run)
        for stage in STAGES:
            if self._done[stage] < steps[stage]:
                summary.forget_from(stage)
                self._train(stage)
            if steps[stage]:
                summary.evaluate(stage, self._latest(stage))

        final = self._latest(*STAGES)
        hosts.on_first(lambda: final.export(run.path / "export", self._arena.environment.chat.stop_ids))
        summary.evaluate("first_view", final)
        logger.info("The trained model is in %s", run.path / "export")

    def _train(self, stage: str) -> None:
        arena, config, environment = self._arena, self._config, self._arena.environment
        temperature, context = (
            (1.0, config.env.context) if stage == "sft" else (config.grpo.temperature, config.grpo_context)
        )
        image = environment.chat.image
        packer = Packer.choose(config, arena.shards.held, context, image, environment.observation_tokens())
        folder = (
            cache_folder(config.data.cache, "datasets")
            if is_remote(self._run.path)
            else Path(self._run.path / "datasets")
        )
        dataset = hosts.first_then_others(partial(build_dataset, self._records[stage], folder))

        model = (
            self._latest(*STAGES).load(self._like, arena.mesh) if any(self._done.values()) else self._begin()
        )
        resume = partial(_restore_optimizer, self._latest(stage)) if self._done[stage] else None
        learner = Learner(
            model, getattr(config, stage), arena.distribution(temperature), image, arena.mesh, resume
        )
        steps, reference = range(self._done[stage] + 1, self._steps[stage] + 1), None
        if stage == "sft":
            results = sft_steps(learner, arena, packer, dataset, steps)
        else:
            start = self._latest("sft") if self._done["sft"] else self._stored(BASE, 0)
            reference = start.load(jax.eval_shape(in_compute_type, self._like), arena.mesh, frozen(model))
            results = grpo_steps(learner, arena, packer, dataset, steps, reference)
        train_stage(stage, steps, results, learner, reference, arena, self._corpus.validation, self._run)
        self._done[stage] = self._steps[stage]

    def _begin(self) -> Qwen35:
        """The first weights. The run stores what it will need of them, and so outlives their source."""
        mesh, folder = self._arena.mesh, self._run.checkpoints / BASE
        adapters = new_adapters(self._like, self._config.lora, jax.random.key(self._config.seed), mesh)
        model = self._base.load(self._like, mesh, adapters)
        hosts.on_first(lambda: folder.rmtree() if exists(folder) else None)
        # Without SFT, these weights are GRPO's reference.
        if needed := frozen(model) if self._steps["sft"] else in_compute_type(model):
            with Saver(folder, keep=1) as saver:
                saver.save(0, {WEIGHTS: needed})
        return model

    def _latest(self, *stages: str) -> Checkpoint:
        saved = (self._stored(stage, self._done[stage]) for stage in reversed(stages) if self._done[stage])
        return next(saved, self._base)

    def _stored(self, stage: str, step: int) -> Checkpoint:
        return Checkpoint(self._base.files, self._run.checkpoints / stage / str(step))


def _restore_optimizer(checkpoint: Checkpoint, like: Any) -> Any:
    assert checkpoint.step is not None
    return filled(like, restore(checkpoint.step / OPTIMIZER, by_name(like)))


def _step_count(stage: StageSettings, records: int, batch: int) -> int:
    return math.ceil(stage.epochs * records / batch) if stage.steps is None else stage.steps
