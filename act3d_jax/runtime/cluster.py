"""Starting JAX: finding the other hosts, and hearing of a preemption."""

import itertools
import logging
import os
import signal
from pathlib import Path
from typing import Any

import jax
from jax._src import cloud_tpu_init
from jax.experimental import multihost_utils

from act3d_jax.errors import Act3dError, Preempted

# The rest of a GPU is for CUDA's context, loaded kernels and NCCL. JAX's own default leaves a quarter.
GPU_MEMORY_SHARE = 0.92
DEVICE_FILES = Path("/dev")
_BY_HAND = ("JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")

logger = logging.getLogger(__name__)


def claim_gpu_memory() -> None:
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses to see both names.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_MEMORY_SHARE))


def join_cluster() -> None:
    """Call before any other use of JAX. On a lone host there is nothing to join."""
    claim_gpu_memory()
    if (cluster := find_cluster()) is not None:
        jax.distributed.initialize(**cluster)
    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        # Only host 0 writes the cache, and its cached programs deadlock with the others' fresh ones.
        jax.config.update("jax_enable_compilation_cache", False)
    if jax.process_index():
        logging.getLogger("act3d_jax").setLevel(logging.WARNING)
        logging.getLogger("absl").setLevel(logging.ERROR)


def find_cluster() -> dict[str, Any] | None:
    """The arguments of `jax.distributed.initialize`, which works out the rest."""
    environment = os.environ
    if "JAX_NUM_PROCESSES" in environment or "JAX_PROCESS_ID" in environment:
        try:
            address, count, number = (environment[name] for name in _BY_HAND)
            return {"coordinator_address": address, "num_processes": int(count), "process_id": int(number)}
        except (KeyError, ValueError):
            raise Act3dError(f"Set all of {', '.join(_BY_HAND)}: host:port and two numbers.") from None
    if "SLURM_STEP_NODELIST" in environment and int(tasks := environment.get("SLURM_NTASKS", 1)) > 1:
        gpus = _visible_gpus()
        # JAX assumes that the tasks of a node see all its GPUs and take one each.
        if gpus == 1 or (gpus and tasks == environment.get("SLURM_STEP_NUM_NODES")):
            return {"local_device_ids": list(range(gpus))}
        return {}
    on_tpu = cloud_tpu_init.running_in_cloud_tpu_vm and environment.get("JAX_PLATFORMS") != "cpu"
    return {} if on_tpu else None


def _visible_gpus() -> int:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:  # Sites that do not count GPUs set none.
        return len(list(DEVICE_FILES.glob("nvidia[0-9]*")))
    return len(listed.replace(",", " ").split())


class PreemptionWatch:
    """After a SIGTERM to any host, `noticed` turns true at the same call on all of them."""

    _calls = itertools.count()  # JAX needs a count that never starts again.
    _signalled = False

    def __enter__(self) -> "PreemptionWatch":
        if not jax.distributed.is_initialized():  # Otherwise JAX listens.
            self._previous = signal.signal(signal.SIGTERM, self._on_signal)
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        if not jax.distributed.is_initialized():
            signal.signal(signal.SIGTERM, self._previous)
        if self._signalled and not failure:  # It came after the last call of `noticed`.
            raise Preempted("Preempted. The stage is saved; the same command goes on from there.")

    def _on_signal(self, *_: object) -> None:
        self._signalled = True

    def noticed(self) -> bool:
        return self._signalled or multihost_utils.reached_preemption_sync_point(next(self._calls))
