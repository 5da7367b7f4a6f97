"""Which kernel serves each use of attention."""

from dataclasses import dataclass

from jax.typing import DTypeLike

from act3d_jax.model.architecture import Architecture


@dataclass(frozen=True)
class Kernels:
    training: str = "plain"
    decoding: str = "plain"
    vision: str = "plain"

    def __str__(self) -> str:
        return f"{self.training} for training, {self.decoding} for decoding, {self.vision} for vision"


PLAIN = Kernels()


def choose_kernels(platform: str, architecture: Architecture, dtype: DTypeLike, device_kind: str) -> Kernels:
    return PLAIN
