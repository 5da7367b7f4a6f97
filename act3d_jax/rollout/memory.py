"""What a rollout keeps on each device, and how many slots that leaves room for."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding

from act3d_jax.model.qwen import CachedQwen35, Qwen35
from act3d_jax.model.sharding import DECODING, bytes_per_device, partition, placed
from act3d_jax.rollout.loop import Slots
from act3d_jax.runtime.mesh import batch_shards
from act3d_jax.runtime.schema import RolloutSettings

CPU_SLOTS = 16  # A CPU states no limit, and gains little from more.
WORKING_SHARE = 0.12  # Of a device's memory, kept for the loop's temporaries.
# By number of dimensions: keys, values and DeltaNet states; convolution windows.
_CACHE_AXES = {4: ("batch", "heads"), 3: ("batch", None, "heads")}


def decoding_shapes(like: Qwen35, mesh: Mesh) -> CachedQwen35:
    return placed(jax.eval_shape(CachedQwen35, like), mesh, DECODING)


def slot_shapes(weights: CachedQwen35, slots: int, capacity: int, mesh: Mesh) -> Slots:
    """The state of all batch shards, each with `slots` slots."""
    rows, ends = slots * batch_shards(mesh), weights.ends

    def empty() -> Slots:
        hidden = jnp.zeros((rows, ends.architecture.text.width), ends.dtype)
        return Slots(weights.empty_cache(rows, capacity), hidden, *[jnp.zeros(rows, jnp.int32)] * 4)

    def place(leaf: Any) -> jax.ShapeDtypeStruct:
        axes = _CACHE_AXES.get(leaf.ndim, ("batch",))
        spec = partition(leaf.shape[: len(axes)], axes, mesh, DECODING)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, spec))

    return jax.tree.map(place, jax.eval_shape(empty))


def choose_slots(
    settings: RolloutSettings,
    like: Qwen35,
    capacity: int,
    episodes: int,
    resident: int,
    mesh: Mesh,
    memory: int | None,
) -> int:
    """For each batch shard, beside `resident` bytes. From shapes alone, so that all hosts and runs agree."""
    # An idle slot costs as much as a busy one. Powers of two let similar jobs share one program.
    useful = 2 ** math.ceil(math.log2(math.ceil(episodes / batch_shards(mesh))))
    if settings.slots or memory is None:
        return min(useful, settings.slots or CPU_SLOTS)
    weights = decoding_shapes(like, mesh)
    free = (1 - WORKING_SHARE) * memory - resident - bytes_per_device(weights)
    slots = max(0, int(free // bytes_per_device(slot_shapes(weights, 1, capacity, mesh))))
    return min(useful, slots - slots % 8 or slots)
