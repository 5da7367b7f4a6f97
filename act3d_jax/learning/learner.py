"""Weights, optimizer state, and the compiled programs that score and update."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from act3d_jax.episode.images import ImageGrid
from act3d_jax.errors import Act3dError
from act3d_jax.learning.objectives import PerTarget, Sums
from act3d_jax.learning.packing import Rows
from act3d_jax.model.distribution import Distribution
from act3d_jax.model.inputs import place_tokens
from act3d_jax.model.qwen import Qwen35
from act3d_jax.model.sharding import shardings
from act3d_jax.model.span import Span
from act3d_jax.runtime.mesh import BATCH_AXES
from act3d_jax.runtime.schema import StageSettings

type Objective = Callable[[PerTarget], Sums]


def token_logprobs(model: Qwen35, distribution: Distribution, rows: Rows, image: ImageGrid) -> PerTarget:
    """Log-probabilities of the trained tokens, and zero for padding. No other token gets logits."""
    positions, feature_index, _ = place_tokens(rows.tokens, rows.index, rows.valid, image)
    features = model.visual(rows.frames, used=(feature_index.max() + 1) // image.tokens)
    x = model.embed(rows.tokens, features.reshape(len(features), -1, features.shape[-1]), feature_index)
    hidden = model(x, Span(positions, rows.index, rows.valid))
    hidden = jnp.take_along_axis(hidden, rows.sources[..., None], axis=1, mode="clip")
    logprobs = distribution.score(model, hidden, rows.targets, used=rows.trained.sum(axis=1).max())
    return jnp.where(rows.trained, logprobs, 0)


def make_optimizer(stage: StageSettings) -> optax.GradientTransformation:
    def rate(update: Any) -> Any:
        warm = jnp.minimum(1, (update + 1) / (stage.warmup_steps + 1))
        left = jnp.maximum(0.05, 1 - update / stage.decay_steps) if stage.decay_steps else 1
        return stage.learning_rate * warm * left

    adamw = optax.adamw(rate, stage.beta1, stage.beta2, weight_decay=stage.weight_decay)
    return optax.chain(optax.clip_by_global_norm(stage.clip_norm), adamw)


class Learner:
    """Owns `model`: an update reuses its buffers."""

    def __init__(
        self, model: Qwen35, stage: StageSettings, distribution: Distribution, image: ImageGrid, mesh: Mesh
    ) -> None:
        self.model, self.distribution, self._mesh = model, distribution, mesh
        optimizer = make_optimizer(stage)
        weights, moments = shardings((model, jax.eval_shape(optimizer.init, model)), mesh)
        self.optimizer_state = jax.jit(optimizer.init, out_shardings=moments)(model)
        logprobs_of = partial(token_logprobs, image=image)

        def accumulate(
            total: Qwen35, model: Qwen35, distribution: Distribution, rows: Rows, objective: Objective
        ) -> tuple[Qwen35, tuple[Sums, PerTarget]]:
            def loss(model: Qwen35) -> tuple[jax.Array, tuple[Sums, PerTarget]]:
                logprobs = logprobs_of(model, distribution, rows)
                sums = objective(logprobs)
                return sums["loss"], (sums, logprobs)

            gradient, seen = jax.grad(loss, has_aux=True)(model)
            return jax.tree.map(jnp.add, total, gradient), seen

        def apply(model: Qwen35, state: Any, gradient: Qwen35) -> tuple[Any, Any, jax.Array]:
            updates, state = optimizer.update(gradient, state, model)  # ty: ignore[invalid-argument-type]
            return optax.apply_updates(model, updates), state, optax.tree.norm(gradient)  # ty: ignore[invalid-argument-type]

        self._zeros = jax.jit(optax.tree.zeros_like, out_shardings=weights)
        self._score = jax.jit(logprobs_of)
        self._accumulate = jax.jit(accumulate, donate_argnums=0, out_shardings=(weights, None))
        self._apply = jax.jit(apply, donate_argnums=(0, 1), out_shardings=(weights, moments, None))

    def score(self, model: Qwen35, rows: Rows) -> PerTarget:
        with jax.set_mesh(self._mesh):
            return np.asarray(self._score(model, self.distribution, self._place(rows)))

    def gradient(
        self, batch: Sequence[tuple[Rows, Objective]]
    ) -> tuple[Qwen35, dict[str, float], list[PerTarget]]:
        """The gradient and the objective's figures, summed; and each micro-batch's log-probabilities."""
        seen = []
        with jax.set_mesh(self._mesh):
            total = self._zeros(self.model)
            for pair in batch:
                total, figures = self._accumulate(total, self.model, self.distribution, *self._place(pair))
                seen.append(figures)
        sums, logprobs = zip(*jax.device_get(seen), strict=True)
        return total, {name: sum(float(part[name]) for part in sums) for name in sums[0]}, list(logprobs)

    def update(self, batch: Sequence[tuple[Rows, Objective]]) -> tuple[dict[str, float], list[PerTarget]]:
        gradient, figures, logprobs = self.gradient(batch)
        self.model, self.optimizer_state, norm = self._apply(self.model, self.optimizer_state, gradient)
        if not np.isfinite(norm := float(norm)):
            raise Act3dError("The gradient is not finite, so the run stopped. Its checkpoints are unharmed.")
        return figures | {"gradient_norm": norm}, logprobs

    def _place(self, tree: Any) -> Any:
        if self._mesh.size == 1:  # Passing NumPy arrays straight to a compiled function is quicker.
            return tree
        by_row, whole = (
            NamedSharding(self._mesh, spec) for spec in (PartitionSpec(BATCH_AXES), PartitionSpec())
        )
        return jax.device_put(tree, jax.tree.map(lambda leaf: by_row if np.ndim(leaf) else whole, tree))
