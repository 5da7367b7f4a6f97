"""The one table from logical axes to mesh axes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from flax import nnx
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from act3d_jax.runtime.mesh import BATCH_AXES, TENSOR_AXIS

type Axes = Sequence[str | None]
type Rules = Mapping[str, tuple[str, ...]]

TRAINING: Rules = {
    "batch": BATCH_AXES,
    "embed": ("fsdp",),
    "stored": (TENSOR_AXIS,),  # The width of activations that wait for the backward pass.
    "heads": (TENSOR_AXIS,),
    "mlp": (TENSOR_AXIS,),
    "vocab": (TENSOR_AXIS,),
}
# Gathering weights for every token would cost far more than holding them whole.
DECODING: Rules = {**TRAINING, "embed": ()}


def partition(shape: Sequence[int], axes: Axes, mesh: Mesh | AbstractMesh, rules: Rules) -> PartitionSpec:
    """`axes` names the last dimensions. Stacked layers, and sizes that do not divide, are replicated."""
    spec: list[tuple[str, ...] | None] = [None] * (len(shape) - len(axes))
    for size, axis in zip(shape[len(spec) :], axes, strict=True):
        names = tuple(name for name in rules.get(axis or "", ()) if name not in mesh.manual_axes)
        spec.append(names if names and size % math.prod(mesh.shape[name] for name in names) == 0 else None)
    return PartitionSpec(*spec)


def shardings(tree: Any, mesh: Mesh, rules: Rules = TRAINING) -> Any:
    """The sharding of every array in a model, or in optimizer state that mirrors one."""

    def place(node: Any) -> Any:
        axes = node.get_metadata("axes", ()) if isinstance(node, nnx.Param) else ()
        return jax.tree.map(
            lambda array: NamedSharding(mesh, partition(array.shape, axes, mesh, rules)), node
        )

    return jax.tree.map(place, tree, is_leaf=lambda node: isinstance(node, nnx.Param))


def placed(tree: Any, mesh: Mesh, rules: Rules = TRAINING) -> Any:
    """The shapes of `tree`, each with its sharding."""
    return jax.tree.map(
        lambda array, place: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=place),
        tree,
        shardings(tree, mesh, rules),
    )


def bytes_per_device(tree: Any) -> int:
    """Of arrays, or of shapes that have been `placed`. One that occurs twice counts once."""
    leaves = {id(leaf): leaf for leaf in jax.tree.leaves(tree)}.values()
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)


def constrain(array: jax.Array, *axes: str | None) -> jax.Array:
    """Pins an activation's layout, when there is a mesh to lay it out on."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size <= 1 or not mesh.auto_axes:
        return array
    return jax.lax.with_sharding_constraint(array, partition(array.shape, axes, mesh, TRAINING))


def in_step(value: jax.Array) -> jax.Array:
    """For a value that steers a rollout's branches: its maximum over the batch shards, if they must agree.

    They must once layers are split over a tensor axis, because some collectives wait for every device.
    """
    mesh = jax.sharding.get_abstract_mesh()
    return jax.lax.pmax(value, mesh.manual_axes) if mesh.manual_axes and mesh.auto_axes else value
