"""Weights and optimizer state, and their updates from this host's micro-batches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from act3d_jax.episode.images import ImageGrid
from act3d_jax.errors import SharedError
from act3d_jax.learning.objectives import PerTarget
from act3d_jax.learning.packing import Rows
from act3d_jax.learning.programs import Objective, Programs
from act3d_jax.model.distribution import Distribution
from act3d_jax.model.qwen import Qwen35
from act3d_jax.model.tuning import frozen, trained, with_trained
from act3d_jax.runtime.schema import StageSettings
from act3d_jax.runtime.shards import Shards


class Learner:
    """Owns the trained arrays of `model`: an update reuses their buffers."""

    def __init__(
        self,
        model: Qwen35,
        stage: StageSettings,
        distribution: Distribution,
        image: ImageGrid,
        mesh: Mesh,
        restore: Callable[[Any], Any] | None = None,
    ) -> None:
        """`restore` takes the shapes of the optimizer's state, and gives a saved one."""
        self.model, self.distribution, self._shards = model, distribution, Shards(mesh)
        self._trains_all = not frozen(model)
        self._programs = programs = Programs(model, stage, image, mesh)
        self.optimizer_state = (
            restore(programs.optimizer_state) if restore else programs.start(trained(model))
        )

    def score(self, model: Qwen35, rows: Rows) -> PerTarget:
        with jax.set_mesh(self._shards.mesh):
            return self._shards.take(self._programs.score(model, self.distribution, self._shards.place(rows)))

    def gradient(
        self, batch: Sequence[tuple[Rows, Objective]]
    ) -> tuple[Qwen35, dict[str, float], list[PerTarget]]:
        """The gradient and the objective's figures, summed over all hosts; and the log-probabilities."""
        seen, shards = [], self._shards
        with jax.set_mesh(shards.mesh):
            total = self._programs.zeros()
            for pair in batch:
                total, figures = self._programs.accumulate(
                    total, self.model, self.distribution, *shards.place(pair)
                )
                seen.append(figures)
        sums, logprobs = zip(*seen, strict=True)
        figures = {name: sum(float(part[name]) for part in sums) for name in sums[0]}
        return total, figures, shards.take(list(logprobs))

    def update(self, batch: Sequence[tuple[Rows, Objective]]) -> tuple[dict[str, float], list[PerTarget]]:
        gradient, figures, logprobs = self.gradient(batch)
        # Taking a model apart costs milliseconds, which a small one's step would feel.
        weights = self.model if self._trains_all else trained(self.model)
        weights, self.optimizer_state, norm = self._programs.apply(weights, self.optimizer_state, gradient)
        self.model = weights if self._trains_all else with_trained(self.model, weights)
        if not np.isfinite(norm := float(norm)):
            raise SharedError("The gradient is not finite, so the run stopped. Its checkpoints are unharmed.")
        return figures | {"gradient_norm": norm}, logprobs
