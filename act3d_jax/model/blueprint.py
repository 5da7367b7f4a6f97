"""A model's shapes, types and kernels for given settings and hardware, and a mesh to suit them."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from act3d_jax.model.architecture import Architecture
from act3d_jax.model.kernels import PLAIN, Kernels, choose_kernels
from act3d_jax.model.qwen import Qwen35
from act3d_jax.model.sharding import shardings
from act3d_jax.model.tuning import (
    ADAPTER,
    by_name,
    in_compute_type,
    merged,
    trained,
    with_adapters,
    with_trained,
)
from act3d_jax.runtime.hardware import Hardware
from act3d_jax.runtime.mesh import make_mesh, tpu_slices
from act3d_jax.runtime.schema import LoraSettings, MeshSettings, ModelSettings

DECODING_SHARE = 0.25  # Of a device's memory, the most that its decoding weights should take.


def new_model(
    architecture: Architecture,
    settings: ModelSettings,
    lora: LoraSettings,
    hardware: Hardware,
    key: jax.Array,
    kernels: Kernels | None = None,
) -> Qwen35:
    """Random weights: float32 where they are trained, and in the compute type where they are frozen."""
    automatic = "float32" if hardware.platform == "cpu" else "bfloat16"
    dtype = jnp.dtype(automatic if settings.dtype == "auto" else settings.dtype)
    if not kernels and settings.kernels == "auto":
        kernels = choose_kernels(hardware.platform, architecture, dtype, hardware.kind)
    model = Qwen35(
        architecture, dtype, settings.remat, kernels or PLAIN, settings.freeze_vision, rngs=nnx.Rngs(key)
    )
    if lora.rank:
        model = with_adapters(model, lora.rank, lora.alpha, key)
    return with_trained(in_compute_type(model), trained(model))


def abstract_model(
    architecture: Architecture,
    settings: ModelSettings,
    lora: LoraSettings | None = None,
    hardware: Hardware | None = None,
    kernels: Kernels | None = None,
) -> Qwen35:
    """The model's structure with shapes in place of arrays."""
    lora, hardware = lora or LoraSettings(), hardware or Hardware.present()
    return jax.eval_shape(
        lambda: new_model(architecture, settings, lora, hardware, jax.random.key(0), kernels)
    )


def for_inference(like: Qwen35) -> Qwen35:
    """The shapes of the same model when nothing is trained."""
    return jax.eval_shape(lambda model: in_compute_type(merged(model)), like)


def new_adapters(like: Qwen35, lora: LoraSettings, key: jax.Array, mesh: Mesh) -> dict[str, jax.Array]:
    """By name, for a run that starts."""

    def adapters(model: Qwen35) -> dict[str, Any]:
        return {name: leaf for name, leaf in by_name(model).items() if ADAPTER in name}

    def make(key: jax.Array) -> dict[str, jax.Array]:
        return adapters(with_adapters(like, lora.rank, lora.alpha, key))

    return jax.jit(make, out_shardings=adapters(shardings(like, mesh)))(key) if lora.rank else {}


def choose_mesh(
    settings: MeshSettings, model: Qwen35, hardware: Hardware, devices: Sequence[Any] | None = None
) -> Mesh:
    """By default, as small a tensor axis as decoding needs, and weights spread as widely as they divide."""
    devices, shape = devices or jax.devices(), model.architecture.text
    available = len(devices) // tpu_slices(devices)
    tensor = settings.tensor or 1
    if not settings.tensor and hardware.memory:
        weights = sum(leaf.size for leaf in jax.tree.leaves(model)) * model.dtype.itemsize
        # Past the number of key heads, more peers would each hold a copy of the cache.
        most = math.gcd(shape.kv_heads, available // (settings.fsdp or 1))
        while weights / tensor > DECODING_SHARE * hardware.memory and most % (2 * tensor) == 0:
            tensor *= 2
    return make_mesh(settings.fsdp or math.gcd(max(1, available // tensor), shape.width), tensor, devices)
