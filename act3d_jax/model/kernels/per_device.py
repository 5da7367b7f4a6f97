"""Runs a function on each device's share of its arguments, since no compiler can split a kernel."""

from collections.abc import Callable

import jax
from jaxtyping import Array

from act3d_jax.model.sharding import TRAINING, Axes, partition


def per_device(function: Callable[..., Array], *arguments: tuple[Array, Axes]) -> Array:
    """Each argument comes with its leading logical axes, and the result is laid out like the first.

    Rows or heads that the devices do not divide are computed on all of them.
    """
    mesh = jax.sharding.get_abstract_mesh()
    arrays = [array for array, _ in arguments]
    if mesh.size <= 1 or not mesh.auto_axes:
        return function(*arrays)
    specs = tuple(partition(array.shape[: len(axes)], axes, mesh, TRAINING) for array, axes in arguments)
    return jax.shard_map(
        function, in_specs=specs, out_specs=specs[0], axis_names=set(mesh.auto_axes), check_vma=False
    )(*arrays)
