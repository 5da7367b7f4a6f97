"""Devices to compile for when the hardware is only named."""

import logging
import math
from importlib.util import find_spec
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from act3d_jax.runtime.cluster import claim_gpu_memory
from act3d_jax.runtime.hardware import Hardware

LOCAL = "local"
# libtpu's name for each chip, how it joins the chip's cores, and the dimensions of a pod.
_TPUS = {
    "TPU v4": ("v4", "megacore", 3),
    "TPU v5 lite": ("v5e", "default", 2),
    "TPU v5p": ("v5", "megacore", 3),
    "TPU v6 lite": ("v6e", "default", 2),
}

logger = logging.getLogger(__name__)


class Devices(NamedTuple):
    all: list[Any]
    described: bool = False  # The compiler knows them, but nothing can run.


def open_topology(topology: str) -> tuple[Hardware, Devices]:
    """Call before any other use of JAX."""
    if topology == LOCAL:
        claim_gpu_memory()
        return Hardware.present(), Devices(jax.devices())
    hardware = Hardware.named(topology)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", hardware.count)
    if hardware.platform == "tpu" and find_spec("libtpu"):
        try:
            return hardware, Devices(topologies.get_topology_desc(**describe_tpu(hardware)).devices, True)
        except Exception as error:
            logger.warning("libtpu cannot describe %s, so CPU devices stand in: %s", topology, error)
    jax.config.update("jax_disable_most_optimizations", True)  # Of machine code only, which never runs.
    return hardware, Devices(jax.devices())


def describe_tpu(hardware: Hardware) -> dict[str, Any]:
    """The usual, nearly cubic, shape of a slice."""
    name, cores, dimensions = _TPUS[hardware.kind]
    shape = [1] * dimensions
    while math.prod(shape) < hardware.count:
        shape[shape.index(min(shape))] *= 2
    shape = shape if hardware.count == 4 else sorted(shape)
    return {
        "topology_name": f"{name}:{'x'.join(map(str, shape))}",
        "platform": "tpu",
        "chip_config_name": cores,
        "chips_per_host_bounds": (min(2, shape[0]), min(2, shape[1]), 1),
        "num_slices": 1,
    }
