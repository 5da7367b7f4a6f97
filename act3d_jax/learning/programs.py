"""The compiled programs that score and update. Shapes are enough to build them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from act3d_jax.episode.images import ImageGrid
from act3d_jax.learning.objectives import PerTarget, Sums
from act3d_jax.learning.packing import Rows
from act3d_jax.model.distribution import Distribution
from act3d_jax.model.inputs import place_tokens
from act3d_jax.model.qwen import Qwen35
from act3d_jax.model.sharding import placed, shardings
from act3d_jax.model.span import Span
from act3d_jax.model.tuning import trained, with_trained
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


class Programs:
    """Gradients and optimizer state cover the trained arrays only."""

    def __init__(self, like: Qwen35, stage: StageSettings, image: ImageGrid, mesh: Mesh) -> None:
        optimizer: Any = make_optimizer(stage)
        self.gradient = placed(trained(like), mesh)
        self.optimizer_state = placed(jax.eval_shape(optimizer.init, trained(like)), mesh)
        weights, moments = shardings((self.gradient, self.optimizer_state), mesh)
        by_row, whole = (NamedSharding(mesh, spec) for spec in (PartitionSpec(BATCH_AXES), PartitionSpec()))
        logprobs_of = partial(token_logprobs, image=image)

        def accumulate(
            total: Qwen35, model: Qwen35, distribution: Distribution, rows: Rows, objective: Objective
        ) -> tuple[Qwen35, tuple[Sums, PerTarget]]:
            def loss(weights: Qwen35) -> tuple[jax.Array, tuple[Sums, PerTarget]]:
                logprobs = logprobs_of(with_trained(model, weights), distribution, rows)
                sums = objective(logprobs)
                return sums["loss"], (sums, logprobs)

            gradient, seen = jax.grad(loss, has_aux=True)(trained(model))
            return jax.tree.map(jnp.add, total, gradient), seen

        def apply(weights: Any, state: Any, gradient: Any) -> tuple[Any, Any, jax.Array]:
            updates, state = optimizer.update(gradient, state, weights)
            return optax.apply_updates(weights, updates), state, optax.tree.norm(gradient)

        self.start = jax.jit(optimizer.init, out_shardings=moments)
        self.zeros = jax.jit(partial(jax.tree.map, jnp.zeros_like, self.gradient), out_shardings=weights)
        self.score = jax.jit(logprobs_of, out_shardings=by_row)
        self.accumulate = jax.jit(accumulate, donate_argnums=0, out_shardings=(weights, (whole, by_row)))
        self.apply = jax.jit(apply, donate_argnums=(0, 1), out_shardings=(weights, moments, whole))
