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
from act3d_jax.model.kernels import PLAIN, Kernels
from act3d_jax.model.kernels.plain import CACHE_BLOCK, Keys, attend_cached, attend_packed
from act3d_jax.model.layers import OffsetRMSNorm, linear, rotate
from act3d_jax.model.sharding import constrain
from act3d_jax.model.span import Span

ATTENDED = "attended"


class KeyValueCache(NamedTuple):
    keys: Keys
    values: Keys


class GatedAttention(nnx.Module):
    def __init__(self, shape: TextShape, dtype: DTypeLike, rngs: nnx.Rngs, kernels: Kernels = PLAIN) -> None:
        self.shape, self.dtype, self.kernels = shape, dtype, kernels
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
            out = checkpoint_name(attend_packed(q, k.swapaxes(1, 2), v.swapaxes(1, 2), span.index), ATTENDED)
        else:
            cache = KeyValueCache(_write(cache.keys, k, span), _write(cache.values, v, span))
            out = attend_cached(q, *cache, span)
        out = out.transpose(0, 3, 1, 2, 4).reshape(gate.shape) * jax.nn.sigmoid(gate.astype(jnp.float32))
        return self.o_proj(out.reshape(batch, time, -1)), cache


def _mrope_angles(positions: Int[Array, "batch time 3"], shape: TextShape) -> Float[Array, "batch time pair"]:
    pair = np.arange(shape.rotary_size // 2)
    # Frequencies take turns among time, row and column, until an axis has had its share.
    axis = np.where(pair < 3 * np.array(shape.mrope_section)[pair % 3], pair % 3, 0)
    frequencies = (shape.rope_theta ** (-2 * pair / shape.rotary_size)).astype(np.float32)
    return positions[..., axis].astype(jnp.float32) * frequencies


def _write(cached: Keys, new: Float[Array, "batch time kv_head size"], span: Span) -> Keys:
    slots = jnp.arange(len(new)) if span.slots is None else span.slots
    places = jnp.where(span.valid, span.index, cached.shape[2])
    return cached.at[slots[:, None], :, places].set(new, mode="drop")
