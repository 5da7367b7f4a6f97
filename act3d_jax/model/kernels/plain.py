"""Attention in plain JAX, for any device, shape and type."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from act3d_jax.model.kernels.arrays import ATTENDED, Cached, Keys, Patches, Queries
from act3d_jax.model.layers import wide_matmul
from act3d_jax.model.sharding import in_step
from act3d_jax.model.span import Span

type QueriesByHead = Float[Array, "batch kv_head group time size"]
type KeysByHead = Float[Array, "batch kv_head time size"]

QUERY_BLOCK, MAX_RUNS = 512, 16
MASKED = -1e30  # Finite, so that a row with nothing to see gives no NaN.


def attend_packed(q: Queries, k: Keys, v: Keys, index: Int[Array, "batch time"]) -> Queries:
    """Runs of queries, each against the keys up to its end: half the work, and no square of scores."""
    time = index.shape[1]
    run = QUERY_BLOCK * -(-time // (QUERY_BLOCK * MAX_RUNS))
    q, k, v = jnp.moveaxis(q, 1, 3), k.swapaxes(1, 2), v.swapaxes(1, 2)

    def attend(k: KeysByHead, v: KeysByHead, block: tuple[QueriesByHead, Array, Array]) -> QueriesByHead:
        q, index, places = block
        distance = places[:, None] - jnp.arange(k.shape[2])
        return _weigh(jax.nn.softmax(_scores(q, k, (distance >= 0) & (distance <= index[..., None]))), v)

    def attend_run(start: int, end: int) -> QueriesByHead:
        attend_block = partial(
            jax.checkpoint(attend) if time > QUERY_BLOCK else attend, k[:, :, :end], v[:, :, :end]
        )
        queries = q[..., start:end, :], index[:, start:end], jnp.arange(start, end)
        if end - start <= QUERY_BLOCK:
            return attend_block(queries)
        # A loop, because a compiler may keep the scores of many unrolled blocks at once.
        out = jnp.moveaxis(jax.lax.map(attend_block, tuple(map(_in_blocks, queries, (3, 1, 0)))), 0, 3)
        return out.reshape(*out.shape[:3], -1, out.shape[-1])[..., : end - start, :]

    runs = [attend_run(start, min(time, start + run)) for start in range(0, time, run)]
    return jnp.moveaxis(checkpoint_name(jnp.concatenate(runs, axis=3), ATTENDED), 3, 1)


def _in_blocks(array: Array, axis: int) -> Array:
    size = array.shape[axis]
    array = jnp.pad(array, [(0, -size % QUERY_BLOCK if at == axis else 0) for at in range(array.ndim)])
    return jnp.moveaxis(
        array.reshape(*array.shape[:axis], -1, QUERY_BLOCK, *array.shape[axis + 1 :]), axis, 0
    )


def attend_cached(q: Queries, keys: Cached, values: Cached, span: Span, block: int) -> Queries:
    """A running softmax over as many blocks of the cache as the longest row has filled."""
    capacity = keys.shape[2]
    q, block = jnp.moveaxis(q, 1, 3), min(capacity, block)

    def read(cached: Cached, start: Array) -> KeysByHead:
        if span.slots is None:
            return jax.lax.dynamic_slice_in_dim(cached, start, block, axis=2)
        size = (1, cached.shape[1], block, cached.shape[3])
        return jax.vmap(lambda slot: jax.lax.dynamic_slice(cached, (slot, 0, start, 0), size)[0])(span.slots)

    def add_block(number: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, out = carry
        start = jnp.minimum(number * block, capacity - block)  # The last block may overlap the one before.
        places = start + jnp.arange(block)
        scores = _scores(q, read(keys, start), (places >= number * block) & (places <= span.index[..., None]))
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, rescale = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        total = rescale * total + weights.sum(axis=-1, keepdims=True)
        return new_peak, total, rescale * out + _weigh(weights, read(values, start))

    blocks = in_step(jnp.max(jnp.where(span.valid, span.index, 0))) // block + 1
    per_query = (*q.shape[:-1], 1)
    start = (jnp.full(per_query, MASKED, jnp.float32), jnp.zeros(per_query), jnp.zeros(q.shape))
    _, total, out = jax.lax.fori_loop(0, blocks, add_block, start)
    return jnp.moveaxis(out / total, 3, 1)


def attend_patches(q: Patches, k: Patches, v: Patches) -> Patches:
    q, k, v = (part.swapaxes(-2, -3) for part in (q, k, v))
    scores = wide_matmul(q, k.mT) * q.shape[-1] ** -0.5
    return (jax.nn.softmax(scores).astype(v.dtype) @ v).swapaxes(-2, -3)


def _scores(q: QueriesByHead, k: KeysByHead, visible: Array) -> Array:
    # A group's heads are laid end to end, so that each product is a plain matrix product.
    flat = q.reshape(*q.shape[:2], -1, q.shape[-1])
    # The second operand gets transposed in memory, so in decoding that had better be the few queries.
    scores = wide_matmul(k, flat.mT).mT if q.shape[3] == 1 else wide_matmul(flat, k.mT)
    return jnp.where(visible[:, None, None], scores.reshape(*q.shape[:-1], -1) * q.shape[-1] ** -0.5, MASKED)


def _weigh(weights: Array, v: KeysByHead) -> Array:
    flat = weights.astype(v.dtype).reshape(*weights.shape[:2], -1, weights.shape[-1])
    return wide_matmul(flat, v).reshape(*weights.shape[:-1], -1)
