"""The Gated DeltaNet mixer: a short causal convolution, then the delta rule."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from act3d_jax.model.architecture import TextShape
from act3d_jax.model.delta_rule import delta_chunks, delta_step
from act3d_jax.model.layers import linear, rms_normalise
from act3d_jax.model.sharding import constrain
from act3d_jax.model.span import Span


class DeltaCache(NamedTuple):
    state: Float[Array, "slot head key value"]
    recent: tuple[Float[Array, "slot lag channel"], ...]  # The last inputs of the q, k and v convolutions.


class CausalConv(nnx.Module):
    def __init__(self, channels: int, taps: int, rngs: nnx.Rngs) -> None:
        self.weight = nnx.Param(rngs.params.normal((channels, 1, taps)) / taps, axes=("heads", None, None))

    def __call__(
        self, x: Float[Array, "batch time channel"], recent: Float[Array, "batch lag channel"], span: Span
    ) -> tuple[Array, Array]:
        time, lags = x.shape[1], recent.shape[1]
        window = jnp.concatenate([recent, x], axis=1)
        weight = self.weight[...][:, 0].T
        out = x * weight[lags]
        for tap in range(lags):
            same_episode = (span.index >= lags - tap)[..., None]
            out += jnp.where(same_episode, window[:, tap : tap + time], 0) * weight[tap]
        last_real = span.valid.sum(axis=1, keepdims=True) + jnp.arange(lags)
        return jax.nn.silu(out), jnp.take_along_axis(window, last_real[..., None], axis=1, mode="clip")


class GatedNorm(nnx.Module):
    """Unlike the model's other norms, this one stores its scale plainly."""

    def __init__(self, width: int, eps: float) -> None:
        self.weight = nnx.Param(jnp.ones(width))
        self.eps = eps

    def __call__(self, x: Array, gate: Array) -> Array:
        return rms_normalise(x, self.eps) * self.weight[...] * jax.nn.silu(gate.astype(jnp.float32))


class GatedDeltaNet(nnx.Module):
    def __init__(self, shape: TextShape, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.shape, self.dtype = shape, dtype
        keys, values = shape.key_heads * shape.key_size, shape.value_heads * shape.value_size
        # The release fuses q, k and v. Held apart, each shards along its own heads.
        self.widths = (keys, keys, values)
        self.in_proj_qkv = nnx.List(
            [linear(shape.width, n, ("embed", "heads"), dtype, rngs) for n in self.widths]
        )
        self.conv1d = nnx.List([CausalConv(n, shape.conv_taps, rngs) for n in self.widths])
        self.in_proj_z = linear(shape.width, values, ("embed", "heads"), dtype, rngs)
        self.in_proj_a = linear(shape.width, shape.value_heads, ("embed", "heads"), dtype, rngs)
        self.in_proj_b = linear(shape.width, shape.value_heads, ("embed", "heads"), dtype, rngs)
        self.A_log = nnx.Param(jnp.log(jnp.geomspace(0.01, 0.5, shape.value_heads)))
        self.dt_bias = nnx.Param(jnp.zeros(shape.value_heads))
        self.norm = GatedNorm(shape.value_size, shape.eps)
        self.out_proj = linear(values, shape.width, ("heads", "embed"), dtype, rngs)

    def empty_cache(self, slots: int, capacity: int = 0) -> DeltaCache:
        shape = self.shape
        state = jnp.zeros((slots, shape.value_heads, shape.key_size, shape.value_size))
        recent = (jnp.zeros((slots, shape.conv_taps - 1, width), self.dtype) for width in self.widths)
        return DeltaCache(
            constrain(state, "batch", "heads", None, None),
            tuple(constrain(array, "batch", None, "heads") for array in recent),
        )

    def __call__(
        self, x: Float[Array, "batch time width"], span: Span, cache: DeltaCache | None
    ) -> tuple[Array, DeltaCache | None]:
        if cache is None:
            return self._mix(x, span, self.empty_cache(len(x)))[0], None
        if span.slots is None:
            return self._mix(x, span, cache)
        out, rows = self._mix(x, span, jax.tree.map(lambda old: old.at[span.slots].get(mode="clip"), cache))
        return out, jax.tree.map(lambda old, new: old.at[span.slots].set(new, mode="drop"), cache, rows)

    def _mix(self, x: Array, span: Span, cache: DeltaCache) -> tuple[Array, DeltaCache]:
        shape = self.shape
        batch, time, _ = x.shape
        parts = zip(self.in_proj_qkv, self.conv1d, cache.recent, strict=True)
        (q, k, v), recent = zip(*(conv(project(x), past, span) for project, conv, past in parts), strict=True)
        q, k = self._unit_heads(q) * shape.key_size**-0.5, self._unit_heads(k)
        v = v.reshape(batch, time, shape.value_heads, shape.value_size)

        # Padding must neither decay the state nor write to it.
        real = span.valid[..., None]
        rate = jax.nn.softplus(self.in_proj_a(x).astype(jnp.float32) + self.dt_bias[...])
        g = jnp.where(real, -jnp.exp(self.A_log[...]) * rate, 0)
        beta = jnp.where(real, jax.nn.sigmoid(self.in_proj_b(x).astype(jnp.float32)), 0)
        starts = span.valid & (span.index == 0)

        if time == 1:
            out, state = delta_step(q[:, 0], k[:, 0], v[:, 0], g[:, 0], beta[:, 0], starts[:, 0], cache.state)
            out = out[:, None]
        else:
            # Work inside a chunk grows with its square, and pays only while it is near the head size.
            chunk = min(64, max(16, shape.key_size))
            out, state = delta_chunks(q, k, v, g, beta, starts, cache.state, chunk)
        out = self.norm(out, self.in_proj_z(x).reshape(out.shape))
        return self.out_proj(out.reshape(batch, time, -1)), DeltaCache(state, recent)

    def _unit_heads(self, x: Array) -> Array:
        """Splits q or k into heads of length one, each repeated for the value heads that use it."""
        x = x.reshape(*x.shape[:2], self.shape.key_heads, self.shape.key_size)
        x *= jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-6)
        return jnp.repeat(x, self.shape.value_heads // self.shape.key_heads, axis=2)
