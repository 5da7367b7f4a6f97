"""The three uses of attention, each sent to its chosen kernel. A kernel's library loads on first use."""

from functools import partial

import jax.numpy as jnp
from jaxtyping import Array

from act3d_jax.model.kernels import plain
from act3d_jax.model.kernels.arrays import Cached, Keys, Patches, Queries
from act3d_jax.model.kernels.choice import Kernels
from act3d_jax.model.kernels.per_device import per_device
from act3d_jax.model.span import Span

ROWS, TOKENS, SLOTS = ("batch",), ("batch", None, "heads"), ("batch", "heads")
PATCHES = ("batch", None, None, "heads")


def attend_packed(kernels: Kernels, q: Queries, k: Keys, v: Keys, span: Span) -> Queries:
    """Causal within each episode of a row. Padding gets finite values that mean nothing."""
    if kernels.training == "plain":
        return plain.attend_packed(q, k, v, span.index)
    tokens = (q, TOKENS), (k, TOKENS), (v, TOKENS), (span.index, ROWS)
    if kernels.training == "splash":
        from act3d_jax.model.kernels import splash

        return per_device(partial(splash.attend_packed, interpret=kernels.interpret), *tokens)
    from act3d_jax.model.kernels import cudnn

    return per_device(cudnn.attend_packed, *tokens, (span.valid, ROWS))


def attend_cached(kernels: Kernels, q: Queries, keys: Cached, values: Cached, span: Span) -> Queries:
    """Each token against its slot of the cache, up to and including its own place."""
    if kernels.decoding == "plain" or span.slots is not None or q.shape[1] > 1:
        return plain.attend_cached(q, keys, values, span, kernels.cache_block)
    if kernels.decoding == "paged":
        from act3d_jax.model.kernels import paged

        decode = partial(paged.decode, interpret=kernels.interpret)
    else:
        from act3d_jax.model.kernels.cudnn import decode

    def by_head(q: Array, keys: Cached, values: Cached, lengths: Array) -> Array:
        # With each slot's head as a row of its own, the cache is in the kernels' layout without a copy.
        rows = (array.reshape(-1, *array.shape[2:]) for array in (q, keys, values))
        return decode(*rows, lengths.repeat(keys.shape[1])).reshape(q.shape)

    # An idle slot reads one key, as a softmax over none is undefined.
    lengths = jnp.where(span.valid, span.index + 1, 1)[:, 0].clip(max=keys.shape[2]).astype(jnp.int32)
    return per_device(by_head, (q[:, 0], SLOTS), (keys, SLOTS), (values, SLOTS), (lengths, ROWS))[:, None]


def attend_patches(kernels: Kernels, q: Patches, k: Patches, v: Patches) -> Patches:
    """Unmasked within each frame."""
    if kernels.vision == "plain":
        return plain.attend_patches(q, k, v)
    if kernels.vision == "splash":
        from act3d_jax.model.kernels import splash

        attend = partial(splash.attend_all, interpret=kernels.interpret)
    else:
        from act3d_jax.model.kernels.cudnn import attend_all as attend

    def by_frame(*parts: Patches) -> Patches:
        return attend(*(part.reshape(-1, *part.shape[2:]) for part in parts)).reshape(parts[0].shape)

    return per_device(by_frame, (q, PATCHES), (k, PATCHES), (v, PATCHES))
