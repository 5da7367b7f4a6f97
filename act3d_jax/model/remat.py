"""A decoder layer that keeps little for the backward pass, and computes the rest again."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from act3d_jax.model.deltanet import GatedDeltaNet
from act3d_jax.model.kernels.arrays import ATTENDED
from act3d_jax.model.sharding import constrain
from act3d_jax.model.span import Span

SEGMENT_TOKENS = 6144


def apply_with_remat(layer: Any, x: Float[Array, "batch time width"], span: Span) -> Array:
    """A recurrent layer takes a long row in segments, so that one segment's activations exist at a time."""
    time, x = x.shape[1], _stored(x)
    count = -(-time // SEGMENT_TOKENS)
    if count == 1 or not isinstance(layer.mixer, GatedDeltaNet):
        return _step(layer, None, (x, span))[1]

    def in_segments(array: Array) -> Array:
        array = jnp.pad(array, [(0, 0), (0, -time % count)] + [(0, 0)] * (array.ndim - 2))
        return array.reshape(len(array), count, -1, *array.shape[2:]).swapaxes(0, 1)

    start, segments = layer.mixer.empty_cache(len(x)), jax.tree.map(in_segments, (x, span))
    _, out = jax.lax.scan(lambda cache, segment: _step(layer, cache, segment), start, segments)
    return out.swapaxes(0, 1).reshape(len(x), -1, x.shape[2])[:, :time]


def _stored(x: Array) -> Array:
    return constrain(x, "batch", None, "stored")


def _step(layer: Any, cache: Any, inputs: tuple[Array, Span]) -> tuple[Any, Array]:
    def apply(layer: Any, cache: Any, x: Array, span: Span) -> tuple[Any, Array]:
        x, cache = layer(x, span, cache)
        return cache, _stored(x)

    # Attention recomputes its own blocks; keeping their result spares it a third pass.
    keep = jax.checkpoint_policies.save_only_these_names(ATTENDED)
    return jax.checkpoint(apply, policy=keep)(layer, cache, *inputs)
