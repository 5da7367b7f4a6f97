"""The device mesh."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import AxisType, Mesh
from threadpoolctl import threadpool_limits

from act3d_jax.errors import Act3dError

BATCH_AXES = ("data", "fsdp")
TENSOR_AXIS = "tensor"


def make_mesh(fsdp: int = 0, tensor: int = 1, devices: Sequence[Any] | None = None) -> Mesh:
    """A mesh over all devices by default. `fsdp=0` takes what `tensor` leaves, `data` the rest."""
    count = len(devices := devices or jax.devices())
    shards = fsdp or max(1, count // tensor)
    if count % (shards * tensor):
        raise Act3dError(
            f"mesh.fsdp={fsdp} x mesh.tensor={tensor} does not divide the {count} device(s) that JAX found."
        )
    if devices[0].platform == "cpu":
        _use_one_blas_thread()
    shape = (count // (shards * tensor), shards, tensor)
    return jax.make_mesh(shape, (*BATCH_AXES, TENSOR_AXIS), axis_types=(AxisType.Auto,) * 3, devices=devices)


def batch_shards(mesh: Mesh) -> int:
    """How many groups of devices work on different episodes."""
    return mesh.size // mesh.shape[TENSOR_AXIS]


def _use_one_blas_thread() -> None:
    """XLA hands the delta rule's small solves to SciPy's OpenBLAS, whose idle threads spin on XLA's cores."""
    import scipy.linalg  # noqa: F401  Only a loaded library can be limited.

    threadpool_limits(1, "blas")
