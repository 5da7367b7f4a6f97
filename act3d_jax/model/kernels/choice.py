"""Which kernel serves each use of attention."""

import re
from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp
from jax.typing import DTypeLike

from act3d_jax.model.architecture import Architecture

# Each trip of a loop costs a GPU a wait for the host, while a CPU pays for every key that a block overshoots.
CPU_CACHE_BLOCK, ACCELERATOR_CACHE_BLOCK = 256, 2048

AMPERE_OR_ADA = re.compile(r"\b(A(2|10G?|16|30|40|100|800)|L(4|20|40S?)|RTX (A\d+|[34]0\d0|\d+ Ada))\b")
HOPPER = re.compile(r"\bG?H(20|100|200|800)\b")
BLACKWELL = re.compile(r"\bG?B[123]00\b")
TPU_BEFORE_V4 = re.compile(r"\bv[23]\b")


@dataclass(frozen=True)
class Kernels:
    training: Literal["plain", "splash", "cuDNN"] = "plain"
    decoding: Literal["plain", "paged", "cuDNN"] = "plain"
    vision: Literal["plain", "splash", "cuDNN"] = "plain"
    cache_block: int = CPU_CACHE_BLOCK  # Keys that the plain path reads from the cache at a time.
    interpret: bool = False  # Emulates the TPU kernels, to check them without one.

    def __str__(self) -> str:
        return f"{self.training} for training, {self.decoding} for decoding, {self.vision} for vision"


PLAIN = Kernels()


def choose_kernels(platform: str, architecture: Architecture, dtype: DTypeLike, device_kind: str) -> Kernels:
    """Looks at no device, so that a CPU can lower a model for an accelerator."""
    if platform == "cpu":
        return PLAIN
    text_size, vision_size = (
        architecture.text.head_size,
        architecture.vision.width // architecture.vision.heads,
    )
    choose = {"gpu": _for_gpu, "tpu": _for_tpu}[platform]
    return choose(text_size, vision_size, jnp.dtype(dtype) == jnp.bfloat16, device_kind)


def _for_gpu(text_size: int, vision_size: int, bfloat16: bool, kind: str) -> Kernels:
    # The largest head for packed training, for decoding and for vision.
    if HOPPER.search(kind):
        limits = 256, 256, 128
    elif BLACKWELL.search(kind):
        limits = 128, 256, 128  # The backward pass at 256 depends on the cuDNN release.
    elif AMPERE_OR_ADA.search(kind):
        limits = 0, 128, 128
    else:
        limits = 0, 0, 0

    def choose(size: int, limit: int) -> Literal["plain", "cuDNN"]:
        return "cuDNN" if bfloat16 and size % 8 == 0 and 64 <= size <= limit else "plain"

    training, decoding, vision = map(choose, (text_size, text_size, vision_size), limits)
    return Kernels(training, decoding, vision, ACCELERATOR_CACHE_BLOCK)


def _for_tpu(text_size: int, vision_size: int, bfloat16: bool, kind: str) -> Kernels:
    supported = not TPU_BEFORE_V4.search(kind)
    text = supported and text_size in (128, 256)
    return Kernels(
        training="splash" if text else "plain",
        decoding="paged" if text and bfloat16 else "plain",  # The kernel rounds keys and values to bfloat16.
        vision="splash" if supported and 64 <= vision_size <= 128 else "plain",
        cache_block=ACCELERATOR_CACHE_BLOCK,
    )
