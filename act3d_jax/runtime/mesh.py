"""The device mesh."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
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
    return Mesh(_arrange(devices, shape), (*BATCH_AXES, TENSOR_AXIS), (AxisType.Auto,) * 3)


def batch_shards(mesh: Mesh) -> int:
    """How many groups of devices work on different episodes."""
    return mesh.size // mesh.shape[TENSOR_AXIS]


def describe(mesh: Mesh) -> str:
    return " x ".join(f"{axis} {size}" for axis, size in mesh.shape.items())


def tpu_slices(devices: Sequence[Any]) -> int:
    return len({getattr(device, "slice_index", 0) for device in devices if device.platform == "tpu"}) or 1


def _arrange(devices: Sequence[Any], shape: tuple[int, int, int]) -> np.ndarray:
    """Puts the tensor axis on the fastest links, and only the data axis between TPU slices."""
    if devices[0].platform != "tpu":
        return np.reshape(sorted(devices, key=lambda device: (device.process_index, device.id)), shape)
    if (slices := tpu_slices(devices)) == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    if shape[0] % slices:
        raise Act3dError(f"mesh.fsdp x mesh.tensor must fit in one of the {slices} TPU slices.")
    return mesh_utils.create_hybrid_device_mesh(
        (shape[0] // slices, *shape[1:]), (slices, 1, 1), devices, allow_split_physical_axes=True
    )


def _use_one_blas_thread() -> None:
    """XLA hands the delta rule's small solves to SciPy's OpenBLAS, whose idle threads spin on XLA's cores."""
    import scipy.linalg  # noqa: F401  Only a loaded library can be limited.

    threadpool_limits(1, "blas")
