"""Gated softmax attention with M-RoPE, over packed rows or over a cache."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from act3d_jax.model.architecture import TextShape
from act3d_jax.model.kernels import PLAIN, Kernels
from act3d_jax.model.kernels.arrays import CACHE_PAGE, Cached, Keys
from act3d_jax.model.kernels.attend import attend_cached, attend_packed
from act3d_jax.model.kernels.per_device import per_device
from act3d_jax.model.layers import OffsetRMSNorm, linear, rotate
from act3d_jax.model.sharding import constrain
from act3d_jax.model.span import Span


class KeyValueCache(NamedTuple):
    keys: Cached
    values: Cached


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
        if self.kernels.decoding != "plain":
            capacity += -capacity % CACHE_PAGE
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
        q = rotate(self.q_norm(q), angles).reshape(batch, time, kv_heads, -1, size)
        k = rotate(self.k_norm(self.k_proj(x).reshape(batch, time, kv_heads, size)), angles)
        v = self.v_proj(x).reshape(k.shape)
        if cache is None:
            out = attend_packed(self.kernels, q, k, v, span)
        else:
            cache = KeyValueCache(_write(cache.keys, k, span), _write(cache.values, v, span))
            out = attend_cached(self.kernels, q, cache.keys, cache.values, span)
        out = out.reshape(gate.shape) * jax.nn.sigmoid(gate.astype(jnp.float32))
        return self.o_proj(out.reshape(batch, time, -1)), cache


def _mrope_angles(positions: Int[Array, "batch time 3"], shape: TextShape) -> Float[Array, "batch time pair"]:
    pair = np.arange(shape.rotary_size // 2)
    # Frequencies take turns among time, row and column, until an axis has had its share.
    axis = np.where(pair < 3 * np.array(shape.mrope_section)[pair % 3], pair % 3, 0)
    frequencies = (shape.rope_theta ** (-2 * pair / shape.rotary_size)).astype(np.float32)
    return positions[..., axis].astype(jnp.float32) * frequencies


def _write(cached: Cached, new: Keys, span: Span) -> Cached:
    def scatter(cached: Cached, new: Keys, places: Array, slots: Array | None = None) -> Cached:
        slots = jnp.arange(len(new)) if slots is None else slots
        # The heads are indexed too: XLA on a GPU transposes an array until its indexed axes come first.
        heads = jnp.arange(cached.shape[1])
        return cached.at[slots[:, None, None], heads, places[..., None]].set(new, mode="drop")

    places = jnp.where(span.valid, span.index, cached.shape[2])
    rows, chosen = ("batch", []) if span.slots is None else (None, [(span.slots, ())])
    return per_device(
        scatter, (cached, (rows, "heads")), (new, (rows, None, "heads")), (places, (rows,)), *chosen
    )
