"""The kernels that this device gets for the 9B: against the formula, and timed against plain attention."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from act3d_jax.model.kernels import Kernels, choose_kernels
from act3d_jax.model.published import published_architecture
from act3d_jax.runtime.hardware import Hardware
from scripts.checks import attention_cases as cases
from scripts.checks.table import Row, attempt, bounded

NINE_B, DTYPE = published_architecture("9B"), jnp.bfloat16
HEADS = NINE_B.text.kv_heads, NINE_B.text.heads // NINE_B.text.kv_heads, NINE_B.text.head_size
VISION_HEADS = NINE_B.vision.heads, NINE_B.vision.width // NINE_B.vision.heads
LIMIT = 0.02  # bfloat16 rounds to 0.004, and a wrong mask or scale gives errors of 0.1 or more.
CPU_DIVISOR, REPEATS, DECODED = 16, 5, 20


def kernel_parity(hardware: Hardware) -> list[Row]:
    kernels, n = _kernels(hardware), _scaler(hardware)
    # Uneven episodes, more of them than one call of cuDNN takes, a row of padding, and a full row.
    rows = [[n(700), 1, n(300), n(900)], [n(30 + 17 * number) for number in range(11)], [], [n(2048)]]
    lengths = [1, 0, n(513), n(4096), n(77), n(3000)]
    builders = {
        f"Packed attention and gradients ({kernels.training})": lambda: cases.packed(
            kernels, HEADS, DTYPE, cases.packed_span(rows, n(2048))
        ),
        f"Decoding attention ({kernels.decoding})": lambda: cases.decoding(
            kernels, HEADS, DTYPE, cases.decoding_span(lengths), n(4096)
        ),
        f"Vision attention and gradients ({kernels.vision})": lambda: cases.vision(
            kernels, (2, n(1200), *VISION_HEADS), DTYPE
        ),
    }

    def compare(name: str) -> Row:
        return bounded(name, "relative error", builders[name]().error(), LIMIT)

    return [row for name in builders for row in attempt(name, compare, name)]


def kernel_speed(hardware: Hardware) -> list[Row]:
    chosen, n = _kernels(hardware), _scaler(hardware)
    plain = replace(chosen, training="plain", decoding="plain", vision="plain")
    tokens, slots, patches = n(8192), n(64), n(1200)

    def training(kernels: Kernels) -> float:
        case = cases.packed(kernels, HEADS, DTYPE, cases.packed_span([[tokens]], tokens))
        return _milliseconds(case.ours, *case.arguments)

    def decoding(kernels: Kernels) -> float:
        span = cases.decoding_span(np.linspace(n(600), tokens, slots).astype(int).tolist())
        case = cases.decoding(kernels, HEADS, DTYPE, span, tokens)

        def in_a_loop(q: jax.Array, *rest: Any) -> jax.Array:  # One token takes less time than a call does.
            return jax.lax.fori_loop(0, DECODED, lambda _, q: case.ours(q, *rest)[0].astype(DTYPE), q)

        return _milliseconds(in_a_loop, *case.arguments) / DECODED

    def vision(kernels: Kernels) -> float:
        case = cases.vision(kernels, (8, patches, *VISION_HEADS), DTYPE)
        return _milliseconds(case.ours, *case.arguments)

    def compare(name: str, kernel: str, measure: Callable[[Kernels], float]) -> Row:
        slow = measure(plain)
        if kernel == "plain":
            return Row(name, "measured", f"plain {slow:.3g} ms; this device gets no fused kernel")
        fast = measure(chosen)
        return Row(name, "measured", f"{kernel} {fast:.3g} ms, plain {slow:.3g} ms: {slow / fast:.1f}x")

    uses = {
        f"Attention and gradients, {tokens:,} tokens": (chosen.training, training),
        f"Decoding attention, {slots} slots": (chosen.decoding, decoding),
        "Vision attention and gradients, 8 frames": (chosen.vision, vision),
    }
    return [row for name, use in uses.items() for row in attempt(name, compare, name, *use)]


def _kernels(hardware: Hardware) -> Kernels:
    return choose_kernels(hardware.platform, NINE_B, DTYPE, hardware.kind)


def _scaler(hardware: Hardware) -> Callable[[int], int]:
    return lambda size: max(1, size // CPU_DIVISOR) if hardware.platform == "cpu" else size


def _milliseconds(function: Callable[..., Any], *arguments: Any) -> float:
    compiled, seconds = jax.jit(function), []
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        jax.block_until_ready(compiled(*arguments))
        seconds.append(time.perf_counter() - start)
    return 1e3 * statistics.median(seconds[1:])
