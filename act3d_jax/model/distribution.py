"""The next-token distribution, defined once for the sampler and the trainer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from act3d_jax.model.layers import map_used_chunks
from act3d_jax.model.qwen import Qwen35

MIN_CHUNK, MAX_CHUNK = 64, 512  # Tokens of a row that have logits at one time.


class Distribution(NamedTuple):
    temperature: Float[Any, ""]  # Zero picks the likeliest token, and scores as one does.
    allowed: Bool[Any, " vocab"]

    def logits(self, model: Qwen35, hidden: Float[Array, "... width"]) -> Float[Array, "... vocab"]:
        scale = 1 / jnp.where(self.temperature > 0, self.temperature, 1)
        return jnp.where(self.allowed, model.logits(hidden) * scale, -jnp.inf)

    def sample(
        self, model: Qwen35, hidden: Float[Array, "slot width"], keys: Array
    ) -> tuple[Int[Array, " slot"], Float[Array, " slot"]]:
        """A token for each slot, and its log-probability."""
        logits = self.logits(model, hidden)
        tokens = jax.lax.cond(
            self.temperature > 0, lambda: jax.vmap(_draw)(keys, logits), lambda: logits.argmax(axis=-1)
        )
        return tokens, _logprob(logits, tokens)

    def score(
        self,
        model: Qwen35,
        hidden: Float[Array, "batch target width"],
        targets: Int[Array, "batch target"],
        used: Array,
    ) -> Float[Array, "batch target"]:
        """Log-probabilities of the first `used` targets of each row, a chunk of logits at a time."""
        batch, count = targets.shape
        # With as many tokens as the model is wide, the logits are as large as the output head.
        chunk = min(MAX_CHUNK, max(MIN_CHUNK, hidden.shape[-1]))

        def score_chunk(pair: tuple[Array, Array]) -> Array:
            return _logprob(self.logits(model, pair[0]), pair[1])

        def in_chunks(x: Array) -> Array:
            x = jnp.pad(x, [(0, 0), (0, -count % chunk)] + [(0, 0)] * (x.ndim - 2))
            return x.reshape(batch, -1, chunk, *x.shape[2:]).swapaxes(0, 1)

        if count <= chunk:
            return score_chunk((hidden, targets))
        scores = map_used_chunks(score_chunk, (in_chunks(hidden), in_chunks(targets)), -(-used // chunk))
        return scores.swapaxes(0, 1).reshape(batch, -1)[:, :count]


def _logprob(logits: Array, tokens: Array) -> Array:
    return jnp.take_along_axis(logits, tokens[..., None], axis=-1)[..., 0] - jax.nn.logsumexp(logits, axis=-1)


def _draw(key: Array, logits: Float[Array, " vocab"]) -> Array:
    """Draws a block of tokens and then one in it: the same distribution, from far fewer random numbers."""
    side = int(len(logits) ** 0.5) + 1
    blocks = jnp.pad(logits, (0, side * side - len(logits)), constant_values=-jnp.inf).reshape(side, side)
    noise = jax.random.gumbel(key, (2, side))
    block = jnp.argmax(jax.nn.logsumexp(blocks, axis=1) + noise[0])
    return block * side + jnp.argmax(blocks[block] + noise[1])
