"""Small pieces that several parts of the model share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from act3d_jax.model.lora import Linear


@jax.custom_vjp
def wide_matmul(a: Array, b: Array) -> Array:
    """`a @ b` with a float32 result, whose backward pass still multiplies in the inputs' faster type."""
    return jnp.matmul(a, b, preferred_element_type=jnp.float32)


def _wide_matmul_backward(inputs: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    return jax.vjp(jnp.matmul, *inputs)[1](cotangent.astype(jnp.result_type(*inputs)))


wide_matmul.defvjp(lambda a, b: (wide_matmul(a, b), (a, b)), _wide_matmul_backward)


def linear(
    fan_in: int,
    fan_out: int,
    axes: tuple[str | None, str | None],
    dtype: DTypeLike,
    rngs: nnx.Rngs,
    bias: bool = False,
) -> Linear:
    """Float32 weights that are cast to `dtype` where they are used."""
    return Linear(fan_in, fan_out, use_bias=bias, dtype=dtype, kernel_metadata={"axes": axes}, rngs=rngs)


def stacked[Module](build: Callable[[nnx.Rngs], Module], count: int, rngs: nnx.Rngs) -> Module:
    """`count` modules as one, whose arrays have a leading axis to scan over."""
    return jax.vmap(lambda key: build(nnx.Rngs(key)))(jax.random.split(rngs.params(), count))


def scan_layers(apply: Callable[[Any, Array], Array], layers: Any, x: Array) -> Array:
    if len(jax.tree.leaves(layers)[0]) == 1:  # A loop of one would only hide the work from the compiler.
        return apply(jax.tree.map(lambda array: array[0], layers), x)
    return jax.lax.scan(lambda x, layer: (apply(layer, x), None), x, layers)[0]


def map_used_chunks(apply: Callable[[Any], Array], chunks: Any, used: Array) -> Array:
    """Maps over the leading axis, giving zeros at no cost after the first `used` chunks.

    Only one chunk's activations exist at a time, in the backward pass too.
    """

    @jax.checkpoint
    def run(numbered: tuple[Array, Any]) -> Array:
        number, chunk = numbered
        return jax.lax.cond(
            number < used, apply, lambda chunk: jnp.zeros_like(jax.eval_shape(apply, chunk)), chunk
        )

    return jax.lax.map(run, (jnp.arange(len(jax.tree.leaves(chunks)[0])), chunks))


def rms_normalise(x: Array, eps: float) -> Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)


class OffsetRMSNorm(nnx.Module):
    """The weight is an offset from one, and stays so: adding the one to it would lose bits."""

    def __init__(self, width: int, eps: float) -> None:
        self.weight = nnx.Param(jnp.zeros(width))
        self.eps = eps

    def __call__(self, x: Array) -> Array:
        return (rms_normalise(x, self.eps) * (1 + self.weight[...])).astype(x.dtype)


def rotate(
    x: Float[Array, "... head size"], angles: Float[Array, "... pair"]
) -> Float[Array, "... head size"]:
    """Rotary embedding: channel i turns with channel i + pairs, and any further channels pass."""
    pairs = angles.shape[-1]
    cos, sin = jnp.cos(angles)[..., None, :], jnp.sin(angles)[..., None, :]
    first, second, rest = jnp.split(x, [pairs, 2 * pairs], axis=-1)
    turned = (first * cos - second * sin, second * cos + first * sin)
    return jnp.concatenate([*(half.astype(x.dtype) for half in turned), rest], axis=-1)
