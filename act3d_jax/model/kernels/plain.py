"""Attention in plain JAX, for any device, shape and type."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from act3d_jax.model.layers import wide_matmul
from act3d_jax.model.sharding import in_step
from act3d_jax.model.span import Span

type Queries = Float[Array, "batch kv_head group time size"]
type Keys = Float[Array, "batch kv_head time size"]

CACHE_BLOCK = 256
MIN_QUERY_BLOCK, MAX_QUERY_BLOCKS = 512, 16
MASKED = -1e30  # Finite, so that a row with nothing to see gives no NaN.


def _scores(q: Queries, k: Keys, visible: Array) -> Array:
    # A group's heads are laid end to end, so that each product is a plain matrix product.
    flat = q.reshape(*q.shape[:2], -1, q.shape[-1])
    # The second operand gets transposed in memory, so in decoding that had better be the few queries.
    scores = wide_matmul(k, flat.mT).mT if q.shape[3] == 1 else wide_matmul(flat, k.mT)
    return jnp.where(visible[:, None, None], scores.reshape(*q.shape[:-1], -1) * q.shape[-1] ** -0.5, MASKED)


def _weigh(weights: Array, v: Keys) -> Array:
    flat = weights.astype(v.dtype).reshape(*weights.shape[:2], -1, weights.shape[-1])
    return wide_matmul(flat, v).reshape(*weights.shape[:-1], -1)


def attend_packed(q: Queries, k: Keys, v: Keys, index: Int[Array, "batch time"]) -> Queries:
    """Blocks of queries, each against the keys up to its end: half the work, and no square of scores."""
    time = index.shape[1]
    block = max(MIN_QUERY_BLOCK, -(-time // MAX_QUERY_BLOCKS))

    def attend(q: Queries, k: Keys, v: Keys, index: Array) -> Queries:
        keys = jnp.arange(k.shape[2])
        distance = keys[-q.shape[3] :, None] - keys
        return _weigh(jax.nn.softmax(_scores(q, k, (distance >= 0) & (distance <= index[..., None]))), v)

    if time <= block:
        return attend(q, k, v, index)
    blocks = []
    for start in range(0, time, block):
        end = start + block
        blocks.append(
            jax.checkpoint(attend)(q[..., start:end, :], k[:, :, :end], v[:, :, :end], index[:, start:end])
        )
    return jnp.concatenate(blocks, axis=3)


def attend_cached(q: Queries, keys: Keys, values: Keys, span: Span) -> Queries:
    """A running softmax over as many blocks of the cache as the longest row has filled."""
    block = min(keys.shape[2], CACHE_BLOCK)

    def read(cached: Keys, start: Array) -> Keys:
        if span.slots is None:
            return jax.lax.dynamic_slice_in_dim(cached, start, block, axis=2)
        size = (1, cached.shape[1], block, cached.shape[3])
        return jax.vmap(lambda slot: jax.lax.dynamic_slice(cached, (slot, 0, start, 0), size)[0])(span.slots)

    def add_block(number: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, out = carry
        start = number * block
        scores = _scores(q, read(keys, start), start + jnp.arange(block) <= span.index[..., None])
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, rescale = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        total = rescale * total + weights.sum(axis=-1, keepdims=True)
        return new_peak, total, rescale * out + _weigh(weights, read(values, start))

    blocks = in_step(jnp.max(jnp.where(span.valid, span.index, 0))) // block + 1
    per_query = (*q.shape[:-1], 1)
    start = (jnp.full(per_query, MASKED, jnp.float32), jnp.zeros(per_query), jnp.zeros(q.shape))
    _, total, out = jax.lax.fori_loop(0, blocks, add_block, start)
    return out / total
