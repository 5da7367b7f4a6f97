"""Decoding on a TPU, with JAX's paged attention."""

from contextlib import nullcontext

import jax.numpy as jnp
from jax.experimental.pallas import tpu
from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention
from jaxtyping import Array, Float, Int

from act3d_jax.model.kernels.arrays import CACHE_PAGE


def decode(
    q: Float[Array, "row group size"],
    keys: Float[Array, "row capacity size"],
    values: Float[Array, "row capacity size"],
    lengths: Int[Array, " row"],
    interpret: bool,
) -> Float[Array, "row group size"]:
    rows, capacity, size = keys.shape
    pages = jnp.arange(rows * capacity // CACHE_PAGE, dtype=jnp.int32).reshape(rows, -1)
    keys, values = (cached.reshape(1, -1, CACHE_PAGE, size) for cached in (keys, values))
    # The kernel does not scale, and keeps its running sum in the queries' type.
    q = q.astype(jnp.float32) * size**-0.5
    with tpu.force_tpu_interpret_mode() if interpret else nullcontext():
        # Two pages each of keys and values are 1 MiB of VMEM at head size 256.
        return paged_attention(q, keys, values, lengths, pages, pages_per_compute_block=1)
