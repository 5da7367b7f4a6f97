"""Training and vision attention on a TPU, with JAX's splash attention."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jaxtyping import Array, Float, Int

from act3d_jax.model.kernels.arrays import ATTENDED, Keys, Queries

type Heads = Float[Array, "batch time head size"]

LANES = 128
# A kernel gets 16 MiB of VMEM on v4 and v5p, and 32 on v6e. At head size 256, the backward pass needs about
# 8 MiB for blocks of 512 (double-buffered operands, float32 sums, four tiles of scores) and 24 for 1024.
TEXT_BLOCK = 512
VISION_BLOCK = 640  # Heads are half the size, and two such blocks hold a 640x480 frame with little to spare.


def attend_packed(q: Queries, k: Keys, v: Keys, index: Int[Array, "batch time"], interpret: bool) -> Queries:
    heads = q.reshape(*q.shape[:2], -1, q.shape[-1])
    return _attend(heads, k, v, index, splash.CausalMask, TEXT_BLOCK, interpret).reshape(q.shape)


def attend_all(q: Heads, k: Heads, v: Heads, interpret: bool) -> Heads:
    index = jnp.broadcast_to(jnp.arange(q.shape[1]), q.shape[:2])
    return _attend(q, k, v, index, splash.FullMask, VISION_BLOCK, interpret)


def _attend(q: Heads, k: Heads, v: Heads, index: Array, mask: Any, block: int, interpret: bool) -> Heads:
    _, time, heads, size = q.shape
    block = min(block, time + -time % LANES)
    padding = -time % block
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask((time + padding,) * 2)] * heads),
        # The fused backward pass would keep one copy of the queries' gradient for each block of keys.
        block_sizes=splash.BlockSizes(
            block, block, block_q_dkv=block, block_kv_dkv=block, block_q_dq=block, block_kv_dq=block
        ),
        residual_checkpoint_name=ATTENDED,
        interpret=interpret,
    )

    def attend_row(q: Array, k: Array, v: Array, index: Array) -> Array:
        starts = jnp.arange(len(index), dtype=jnp.int32) - index  # Each token of padding is alone.
        chosen = _within_episodes(kernel, starts[::block] // block) if mask is splash.CausalMask else kernel
        return chosen(q, k, v, splash.SegmentIds(starts, starts))

    q = (q.astype(jnp.float32) * size**-0.5).astype(q.dtype)
    q, k, v = (
        jnp.pad(x, [(0, 0), (0, padding), (0, 0), (0, -size % LANES)]).swapaxes(1, 2) for x in (q, k, v)
    )
    out = jax.vmap(attend_row)(q, k, v, jnp.pad(index, [(0, 0), (0, padding)]))
    return out.swapaxes(1, 2)[:, :time, :, :size]


def _within_episodes(kernel: Any, first: Int[Array, " block"]) -> Any:
    """Segment ids only mask scores. This skips the keys before block `first[i]` for block i of queries."""
    own = jnp.arange(len(first))
    last = jnp.sum(first <= own[:, None], axis=1) - 1  # The last block of queries to see each block of keys.

    def narrow(plan: Any, low: Array, high: Array) -> Any:
        # `data_next` is the block that a step of the grid loads, and a step that repeats it loads nothing.
        nearest = jnp.clip(plan.data_next, low, high).astype(plan.data_next.dtype)
        return plan._replace(data_next=nearest, block_mask=plan.block_mask * (nearest == plan.data_next))

    return type(kernel)(
        narrow(kernel.fwd_mask_info, first[:, None], own[:, None]),
        narrow(kernel.dq_mask_info, first[:, None], own[:, None]),
        narrow(kernel.dkv_mask_info, own, last),
        **kernel.kwargs,
    )
