"""Random inputs for the three uses of attention, each with our function and a formula to match."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from act3d_jax.model.kernels import Kernels
from act3d_jax.model.kernels.arrays import ATTENDED
from act3d_jax.model.kernels.attend import attend_cached, attend_packed, attend_patches
from act3d_jax.model.span import Span

type Heads = Float[Array, "batch time head size"]
type Attend = Callable[..., Array]


@dataclass(frozen=True)
class Case:
    """`ours` and `expected` take the arguments to a list of results: the output, then any gradients."""

    arguments: tuple[Any, ...]
    ours: Callable[..., list[Array]]
    expected: Callable[..., list[Array]]

    def error(self) -> float:
        """The worst over results and rows, so that long episodes cannot hide a wrong short one."""

        @jax.jit
        def compare(*arguments: Any) -> Array:
            pairs = zip(self.ours(*arguments), self.expected(*arguments), strict=True)
            return jnp.stack([_row_errors(ours, expected) for ours, expected in pairs])

        return float(np.max(np.asarray(compare(*self.arguments))))


def packed_span(rows: Sequence[Sequence[int]], time: int) -> Span:
    """Each row holds episodes of the given lengths, and then padding."""
    index, valid = np.zeros((len(rows), time), np.int32), np.zeros((len(rows), time), bool)
    for number, lengths in enumerate(rows):
        index[number, : sum(lengths)] = [place for length in lengths for place in range(length)]
        valid[number, : sum(lengths)] = True
    return Span(jnp.stack([index] * 3, axis=-1), jnp.asarray(index), jnp.asarray(valid))


def decoding_span(lengths: Sequence[int]) -> Span:
    """Each slot's token is the last of that many, and a slot with none is idle."""
    index = jnp.array(lengths)[:, None] - 1
    return Span(jnp.stack([index] * 3, axis=-1).clip(0), index.clip(0), index >= 0)


def packed(kernels: Kernels, heads: tuple[int, int, int], dtype: DTypeLike, span: Span) -> Case:
    """`heads` is the key heads, the query heads for each, and their size."""
    kv_heads, _, size = heads
    queries, keys = (*span.index.shape, *heads), (*span.index.shape, kv_heads, size)

    def ours(q: Array, k: Array, v: Array, span: Span) -> Array:
        return _real(attend_packed(kernels, q, k, v, span), span)

    def expected(q: Array, k: Array, v: Array, span: Span) -> Array:
        episode = jnp.cumsum(span.index == 0, axis=1)
        visible = (episode[:, :, None] == episode[:, None]) & jnp.tri(q.shape[1], dtype=bool)
        return _real(_formula(q, k, v, visible), span)

    arguments = *_normal(dtype, queries, queries, keys, keys), span
    return Case(arguments, _with_gradients(_as_trained(ours)), _with_gradients(expected))


def decoding(
    kernels: Kernels, heads: tuple[int, int, int], dtype: DTypeLike, span: Span, capacity: int
) -> Case:
    slots, (kv_heads, _, size) = len(span.index), heads
    cached = (slots, kv_heads, capacity, size)

    def ours(q: Array, keys: Array, values: Array, span: Span) -> list[Array]:
        return [_real(attend_cached(kernels, q, keys, values, span), span)]

    def expected(q: Array, keys: Array, values: Array, span: Span) -> list[Array]:
        visible = jnp.arange(capacity) <= span.index[..., None]
        return [_real(_formula(q, keys.swapaxes(1, 2), values.swapaxes(1, 2), visible), span)]

    return Case((*_normal(dtype, (slots, 1, *heads), cached, cached), span), ours, expected)


def vision(kernels: Kernels, shape: tuple[int, int, int, int], dtype: DTypeLike) -> Case:
    """`shape` is frames, patches, heads and their size."""

    def ours(q: Heads, k: Heads, v: Heads) -> Heads:
        return attend_patches(kernels, q[:, None], k[:, None], v[:, None])[:, 0]

    def expected(q: Heads, k: Heads, v: Heads) -> Heads:
        return _formula(q, k, v, jnp.ones((1, 1, 1), bool))

    return Case(_normal(dtype, *[shape] * 4), _with_gradients(ours), _with_gradients(expected))


def _formula(q: Array, k: Heads, v: Heads, visible: Bool[Array, "batch query key"]) -> Array:
    """The textbook's, in float32. It shares no code with the model."""
    heads = q.reshape(*q.shape[:2], -1, q.shape[-1]).astype(jnp.float32)
    k, v = (jnp.repeat(x.astype(jnp.float32), heads.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", heads, k, precision="highest") / q.shape[-1] ** 0.5
    weights = jax.nn.softmax(jnp.where(visible[:, None], scores, -jnp.inf))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v, precision="highest").reshape(q.shape)


def _as_trained(attend: Attend) -> Attend:
    """Recomputed in the backward pass, but for what the kernel marks as worth keeping."""
    return jax.checkpoint(attend, policy=jax.checkpoint_policies.save_only_these_names(ATTENDED))


def _with_gradients(attend: Attend) -> Callable[..., list[Array]]:
    def run(cotangent: Array, q: Array, k: Array, v: Array, *rest: Any) -> list[Array]:
        out, pull_back = jax.vjp(lambda q, k, v: attend(q, k, v, *rest), q, k, v)
        return [out, *pull_back(cotangent.astype(out.dtype))]

    return run


def _real(out: Array, span: Span) -> Array:
    # A product, so that a NaN in the padding shows: it would reach the weights' gradients too.
    return out * span.valid[..., None, None, None]


def _normal(dtype: DTypeLike, *shapes: tuple[int, ...]) -> tuple[Array, ...]:
    return tuple(jax.random.normal(jax.random.key(n), shape, dtype) for n, shape in enumerate(shapes))


def _row_errors(ours: Array, expected: Array) -> Float[Array, " row"]:
    ours, expected = (x.reshape(len(x), -1).astype(jnp.float32) for x in (ours, expected))
    return jnp.linalg.norm(ours - expected, axis=1) / jnp.linalg.norm(expected, axis=1).clip(1)
