"""What a run needs to know of its devices, whether they are present or only named."""

from __future__ import annotations

import re
from dataclasses import dataclass

import jax

from act3d_jax.errors import Act3dError
from act3d_jax.runtime.cluster import GPU_MEMORY_SHARE

GIB = 2**30


@dataclass(frozen=True)
class _Chip:
    platform: str
    kind: str  # As JAX reports it.
    gib: float  # What JAX may allocate.
    counted_as: int = 1  # Google's v4 and v5p sizes count cores, two to a chip.


def _gpu(kind: str, mib: int) -> _Chip:
    return _Chip("gpu", kind, GPU_MEMORY_SHARE * mib / 1024)


CHIPS = {
    "v4": _Chip("tpu", "TPU v4", 30.75, counted_as=2),
    "v5e": _Chip("tpu", "TPU v5 lite", 15.75),
    "v5p": _Chip("tpu", "TPU v5p", 95.0, counted_as=2),
    "v6e": _Chip("tpu", "TPU v6 lite", 31.25),
    "a100": _gpu("NVIDIA A100-SXM4-80GB", 81_000),
    "h100": _gpu("NVIDIA H100 80GB HBM3", 81_000),
    "h200": _gpu("NVIDIA H200", 143_000),
    "cpu": _Chip("cpu", "cpu", 0),
}
_ALIASES = {"v5litepod": "v5e", "gpu": "h100"}
MAX_DEVICES = 1024


@dataclass(frozen=True)
class Hardware:
    platform: str
    kind: str
    count: int
    memory: int | None  # Bytes a device; a CPU states no limit.

    @classmethod
    def present(cls) -> Hardware:
        device = jax.local_devices()[0]
        memory = (device.memory_stats() or {}).get("bytes_limit")
        return cls(device.platform, device.device_kind, jax.device_count(), memory)

    @classmethod
    def named(cls, topology: str) -> Hardware:
        """From a name such as v6e-16 or h100-4."""
        match = re.fullmatch(r"(\w+)-(\d{1,6})", topology.strip().lower())
        if not match or not (chip := CHIPS.get(_ALIASES.get(match[1], match[1]))):
            raise Act3dError(
                f"Unknown topology {topology!r}. Write CHIP-COUNT, such as v6e-16, "
                f"with one of {', '.join(CHIPS)}."
            )
        count, odd = divmod(int(match[2]), chip.counted_as)
        if odd or not 1 <= count <= MAX_DEVICES:
            raise Act3dError(f"{topology} is not a whole number of chips from 1 to {MAX_DEVICES}.")
        return cls(chip.platform, chip.kind, count, int(chip.gib * GIB) or None)

    def __str__(self) -> str:
        return f"{self.count} x {self.kind}" + (
            f" ({self.memory / GIB:.1f} GiB usable)" if self.memory else ""
        )


def peak_memory() -> dict[str, int]:
    """Of this host's first device, since the process began. A CPU does not say."""
    stats = jax.local_devices()[0].memory_stats() or {}
    return {"peak_bytes": stats["peak_bytes_in_use"]} if "peak_bytes_in_use" in stats else {}
