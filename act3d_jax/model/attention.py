"""Gated softmax attention with M-RoPE, over packed rows or over a cache."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from act3d_jax.model.architecture import TextShape
from act3d_jax.model.layers import OffsetRMSNorm, linear, rotate, wide_matmul
from act3d_jax.model.sharding import constrain, in_step
from act3d_jax.model.span import Span

type Queries = Float[Array, "batch kv_head group time size"]
type Keys = Float[Array, "batch kv_head time size"]

ATTENDED = "attended"
CACHE_BLOCK = 256
MIN_QUERY_BLOCK, MAX_QUERY_BLOCKS = 512, 16
MASKED = -1e30  # Finite, so that a row with nothing to see gives no NaN.


class KeyValueCache(NamedTuple):
    keys: Keys
    values: Keys


class GatedAttention(nnx.Module):
    def __init__(self, shape: TextShape, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.shape, self.dtype = shape, dtype
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        self.q_proj = linear(shape.width, 2 * queries, ("embed", "heads"), dtype, rngs)
        self.k_proj = linear(shape.width, keys, ("embed", "heads"), dtype, rngs)
        self.v_proj = linear(shape.width, keys, ("embed", "heads"), dtype, rngs)
        self.o_proj = linear(queries, shape.width, ("heads", "embed"), dtype, rngs)
        self.q_norm = OffsetRMSNorm(shape.head_size, shape.eps)
        self.k_norm = OffsetRMSNorm(shape.head_size, shape.eps)

    def empty_cache(self, slots: int, capacity: int) -> KeyValueCache:
        capacity += -capacity % min(capacity, CACHE_BLOCK)
        empty = jnp.zeros((slots, self.shape.kv_heads, capacity, self.shape.head_size), self.dtype)
        empty = constrain(empty, "batch", "heads", None, None)
        return KeyValueCache(empty, empty)

    def __call__(
        self, x: Float[Array, "batch time width"], span: Span, cache: KeyValueCache | None
    ) -> tuple[Array, KeyValueCache | None]:
        batch, time, _ = x.shape
        size, kv_heads = self.shape.head_size, self.shape.kv_heads
        angles = _mrope_angles(span.positions, self.shape)
        q, gate = jnp.split(self.q_proj(x).reshape(batch, time, -1, 2 * size), 2, axis=-1)
        q = rotate(self.q_norm(q), angles).reshape(batch, time, kv_heads, -1, size).transpose(0, 2, 3, 1, 4)
        k = rotate(self.k_norm(self.k_proj(x).reshape(batch, time, kv_heads, size)), angles)
        v = self.v_proj(x).reshape(k.shape)
        if cache is None:
            out = checkpoint_name(_attend_packed(q, k.swapaxes(1, 2), v.swapaxes(1, 2), span.index), ATTENDED)
        else:
            cache = KeyValueCache(_write(cache.keys, k, span), _write(cache.values, v, span))
            out = _attend_cached(q, cache, span)
        out = out.transpose(0, 3, 1, 2, 4).reshape(gate.shape) * jax.nn.sigmoid(gate.astype(jnp.float32))
        return self.o_proj(out.reshape(batch, time, -1)), cache


def _mrope_angles(positions: Int[Array, "batch time 3"], shape: TextShape) -> Float[Array, "batch time pair"]:
    pair = np.arange(shape.rotary_size // 2)
    # Frequencies take turns among time, row and column, until an axis has had its share.
    axis = np.where(pair < 3 * np.array(shape.mrope_section)[pair % 3], pair % 3, 0)
    frequencies = (shape.rope_theta ** (-2 * pair / shape.rotary_size)).astype(np.float32)
    return positions[..., axis].astype(jnp.float32) * frequencies


def _scores(q: Queries, k: Keys, visible: Array) -> Array:
    # A group's heads are laid end to end, so that each product is a plain matrix product.
    flat = q.reshape(*q.shape[:2], -1, q.shape[-1])
    # The second operand gets transposed in memory, so in decoding that had better be the few queries.
    scores = wide_matmul(k, flat.mT).mT if q.shape[3] == 1 else wide_matmul(flat, k.mT)
    return jnp.where(visible[:, None, None], scores.reshape(*q.shape[:-1], -1) * q.shape[-1] ** -0.5, MASKED)


def _weigh(weights: Array, v: Keys) -> Array:
    flat = weights.astype(v.dtype).reshape(*weights.shape[:2], -1, weights.shape[-1])
    return wide_matmul(flat, v).reshape(*weights.shape[:-1], -1)


def _attend_packed(q: Queries, k: Keys, v: Keys, index: Int[Array, "batch time"]) -> Queries:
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


def _write(cached: Keys, new: Float[Array, "batch time kv_head size"], span: Span) -> Keys:
    slots = jnp.arange(len(new)) if span.slots is None else span.slots
    places = jnp.where(span.valid, span.index, cached.shape[2])
    return cached.at[slots[:, None], :, places].set(new, mode="drop")


def _attend_cached(q: Queries, cache: KeyValueCache, span: Span) -> Queries:
    """A running softmax over as many blocks of the cache as the longest row has filled."""
    block = min(cache.keys.shape[2], CACHE_BLOCK)

    def read(cached: Keys, start: Array) -> Keys:
        if span.slots is None:
            return jax.lax.dynamic_slice_in_dim(cached, start, block, axis=2)
        size = (1, cached.shape[1], block, cached.shape[3])
        return jax.vmap(lambda slot: jax.lax.dynamic_slice(cached, (slot, 0, start, 0), size)[0])(span.slots)

    def add_block(number: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, out = carry
        start = number * block
        scores = _scores(q, read(cache.keys, start), start + jnp.arange(block) <= span.index[..., None])
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, rescale = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        total = rescale * total + weights.sum(axis=-1, keepdims=True)
        return new_peak, total, rescale * out + _weigh(weights, read(cache.values, start))

    blocks = in_step(jnp.max(jnp.where(span.valid, span.index, 0))) // block + 1
    per_query = (*q.shape[:-1], 1)
    start = (jnp.full(per_query, MASKED, jnp.float32), jnp.zeros(per_query), jnp.zeros(q.shape))
    _, total, out = jax.lax.fori_loop(0, blocks, add_block, start)
    return out / total
