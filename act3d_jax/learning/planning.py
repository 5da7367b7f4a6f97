"""The phases of a run: what each keeps on a device, and its programs, all from shapes alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from act3d_jax.episode.images import ImageGrid
from act3d_jax.learning.objectives import GrpoObjective, SftObjective
from act3d_jax.learning.packing import Packer, Rows
from act3d_jax.learning.programs import Programs
from act3d_jax.model.blueprint import for_inference
from act3d_jax.model.distribution import Distribution
from act3d_jax.model.qwen import Qwen35
from act3d_jax.model.sharding import bytes_per_device, placed
from act3d_jax.model.tuning import in_compute_type, trained
from act3d_jax.rollout.layout import LoopLayout
from act3d_jax.rollout.loop import Policy
from act3d_jax.rollout.memory import choose_slots
from act3d_jax.rollout.sampler import Sampler
from act3d_jax.runtime.schema import Config
from act3d_jax.runtime.shards import Shards
from act3d_jax.runtime.workdir import STAGES

QUESTIONS = 500  # The size of an evaluation, unless the config limits it.


@dataclass
class Phase:
    name: str
    tokens: int  # Of the longest episode.
    resident: dict[str, int]
    trace: Callable[[Qwen35], list[Any]]  # Traces its programs, for the model or one that stands in.
    episodes: int | None = None  # That a rollout plays at one time, on all devices.
    temporaries: int | None = None
    refused: bool = False  # By a compiler that found too little memory.

    @property
    def total(self) -> int:
        return sum(self.resident.values()) + (self.temporaries or 0)

    def fits(self, memory: int | None) -> bool:
        return self.episodes != 0 and not self.refused and (memory is None or self.total <= memory)


class Planner:
    def __init__(
        self, config: Config, like: Qwen35, image: ImageGrid, observation: int, mesh: Mesh, memory: int | None
    ) -> None:
        self._config, self._image, self._observation, self._memory = config, image, observation, memory
        self._like, self._mesh, self._shards = like, mesh, Shards(mesh)
        self._distribution = Distribution(np.float32(1), np.ones(like.architecture.text.vocab, bool))

    def phases(self) -> list[Phase]:
        config, like, phases, validation = self._config, self._like, [], []
        questions = config.eval.limit or QUESTIONS
        for stage in STAGES:
            if (settings := getattr(config, stage)).steps == 0:
                continue
            programs = Programs(like, settings, self._image, self._mesh)
            held = {"weights": self._bytes(like), "optimizer": bytes_per_device(programs.optimizer_state)}
            if stage == "grpo":
                held["reference"] = self._bytes(trained(jax.eval_shape(in_compute_type, like)))
                episodes = settings.prompts * settings.group
                phases.append(self._rollout("grpo rollout", held, config.grpo_context, episodes))
            rows, _ = self._batch(stage)
            batch = {"gradient": bytes_per_device(programs.gradient), "batch": bytes_per_device(rows)}
            phases.append(
                Phase(
                    f"{stage} update", rows.tokens.shape[1], held | batch, partial(self._trace_update, stage)
                )
            )
            if settings.validate_every:  # If both stages validate, GRPO has less room for it.
                validation = [self._rollout("validation", held, config.env.context, questions)]
        held = {"weights": self._bytes(for_inference(like))}
        return [*phases, *validation, self._rollout("evaluation", held, config.env.context, questions)]

    def _bytes(self, tree: Any) -> int:
        return bytes_per_device(placed(tree, self._mesh))

    def _batch(self, stage: str) -> tuple[Rows, Any]:
        """The largest micro-batch, and its objective."""
        config, grpo = self._config, self._config.grpo
        context = config.env.context if stage == "sft" else config.grpo_context
        packer = Packer.choose(config, 1, context, self._image, self._observation)
        blank = packer.fill([], [], packer.row_length(context), packer.max_frames)
        rows, values = self._on_every_shard((blank.rows, blank.sampler_logprobs))
        if stage == "sft":
            return rows, SftObjective(values)
        return rows, GrpoObjective(
            values, values, values, values, True, grpo.clip, grpo.dual_clip, grpo.kl_weight
        )

    def _trace_update(self, stage: str, like: Qwen35) -> list[Any]:
        programs = Programs(like, getattr(self._config, stage), self._image, self._mesh)
        arguments = programs.gradient, placed(like, self._mesh), self._distribution, *self._batch(stage)
        with jax.set_mesh(self._mesh):
            return [programs.accumulate.trace(*arguments)]

    def _rollout(self, name: str, held: dict[str, int], capacity: int, episodes: int) -> Phase:
        settings, mesh = self._config.rollout, self._mesh
        slots = choose_slots(settings, self._like, capacity, episodes, sum(held.values()), mesh, self._memory)
        layout = LoopLayout.choose(settings, max(1, slots), capacity, self._observation, self._image, (0, 1))
        sampler = Sampler(self._like, layout, mesh)
        own = {
            "decoding weights": bytes_per_device(sampler.weights),
            "cache": bytes_per_device(sampler.slots),
        }
        return Phase(
            name, capacity, held | own, partial(self._trace_rollout, layout), slots * self._shards.count
        )

    def _trace_rollout(self, layout: LoopLayout, like: Qwen35) -> list[Any]:
        sampler = Sampler(like, layout, self._mesh)
        state = Policy(sampler.weights, self._distribution, jax.eval_shape(jax.random.key, 0)), sampler.slots
        with jax.set_mesh(self._mesh):
            if self._config.rollout.driver == "callback":
                return [sampler.rollout.trace(*state, sampler.shard_numbers())]
            reading = self._on_every_shard(layout.empty_reading())
            return [sampler.read.trace(*state, reading), sampler.decode.trace(*state)]

    def _on_every_shard(self, tree: Any) -> Any:
        def repeat(rows: np.ndarray) -> jax.ShapeDtypeStruct:
            shape = (self._shards.count * len(rows), *rows.shape[1:])
            return jax.ShapeDtypeStruct(shape, rows.dtype, sharding=self._shards.by_row)

        return jax.tree.map(repeat, tree)
