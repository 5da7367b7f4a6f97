"""Linear layers that can carry a low-rank adapter.

The adapter is added to the weight before it is rounded to the compute type. The trainer, the sampler and
the export therefore all multiply by the same matrix, and decoding pays nothing for it.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from act3d_jax.model.sharding import constrain


def flat_dot(x: Float[Array, "... in"], weight: Float[Array, "in out"]) -> Array:
    """`x @ weight` on a flattened `x`. Otherwise a CPU's backward pass slowly transposes activations."""
    return (x.reshape(-1, x.shape[-1]) @ weight).reshape(*x.shape[:-1], -1)


def adapted(kernel: Any, down: Any, up: Any, scale: Any) -> Any:
    """The weight with its adapter, in float32. Takes NumPy or JAX arrays, of one layer or a stack."""
    return kernel + down @ (scale * up)


class Adapter(nnx.Module):
    def __init__(self, kernel: nnx.Param[Array], rank: int, alpha: float, key: Array) -> None:
        *stack, fan_in, fan_out = kernel.shape
        in_axis, out_axis = kernel.get_metadata("axes")
        down = jax.random.uniform(key, (*stack, fan_in, rank), minval=-1) * fan_in**-0.5
        self.down = nnx.Param(down, axes=(in_axis, None))
        self.up = nnx.Param(jnp.zeros((*stack, rank, fan_out)), axes=(None, out_axis))
        # An array, so that a checkpoint can be merged without its config.
        self.scale = nnx.Param(jnp.full((*stack, 1, 1), alpha / rank, jnp.float32))

    def arrays(self) -> tuple[Array, Array, Array]:
        return self.down[...], self.up[...], self.scale[...]


class Linear(nnx.Linear):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.adapter: Adapter | None = nnx.data(None)

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        # Left free, the compiler may gather every shard's activations instead of the weight.
        in_axis, out_axis = (None if axis == "embed" else axis for axis in self.kernel.get_metadata("axes"))
        x = constrain(inputs.astype(self.dtype).reshape(-1, inputs.shape[-1]), "batch", in_axis)
        if self.adapter is None:
            out = x @ self.kernel[...].astype(x.dtype)
        else:
            out = _adapted_dot(x, self.kernel[...], *self.adapter.arrays())
        out = constrain(out, "batch", out_axis).reshape(*inputs.shape[:-1], -1)
        return out if self.bias is None else out + self.bias[...].astype(out.dtype)


@jax.custom_vjp
def _adapted_dot(x: Float[Array, "token in"], kernel: Array, down: Array, up: Array, scale: Array) -> Array:
    return x @ adapted(kernel, down, up, scale).astype(x.dtype)


def _adapted_dot_backward(inputs: tuple[Array, ...], cotangent: Array) -> tuple[Array | None, ...]:
    """Goes through the rank, and so never forms a gradient of the weight's size."""
    x, kernel, down, up, scale = inputs
    into_rank, out_of_rank = x @ down.astype(x.dtype), cotangent @ up.astype(x.dtype).T
    return (
        cotangent @ adapted(kernel, down, up, scale).astype(x.dtype).T,
        None,
        scale * jnp.matmul(x.T, out_of_rank, preferred_element_type=jnp.float32),
        scale * jnp.matmul(into_rank.T, cotangent, preferred_element_type=jnp.float32),
        None,
    )


_adapted_dot.defvjp(lambda *inputs: (_adapted_dot(*inputs), inputs), _adapted_dot_backward)
