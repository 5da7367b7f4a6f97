"""Attention on an NVIDIA GPU, with cuDNN's fused kernels."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

# The public `jax.nn.dot_product_attention` does not pass on the offsets of packed episodes.
from jax._src.cudnn import fused_attention_stablehlo as fused
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from act3d_jax.model.kernels.arrays import ATTENDED, Keys, Queries

type Heads = Float[Array, "batch time head size"]
type Episodes = Int[Array, "batch time"]  # Numbered from 0 in each row, and negative in padding.

EPISODES_PER_CALL = 8


def attend_all(q: Heads, k: Heads, v: Heads) -> Heads:
    return jax.nn.dot_product_attention(q, k, v, implementation="cudnn")


def decode(
    q: Float[Array, "row group size"],
    keys: Float[Array, "row capacity size"],
    values: Float[Array, "row capacity size"],
    lengths: Int[Array, " row"],
) -> Float[Array, "row group size"]:
    return jax.nn.dot_product_attention(
        q[:, None],
        keys[:, :, None],
        values[:, :, None],
        key_value_seq_lengths=lengths,
        implementation="cudnn",
    )[:, 0]


def attend_packed(
    q: Queries, k: Keys, v: Keys, index: Int[Array, "batch time"], valid: Bool[Array, "batch time"]
) -> Queries:
    episodes = jnp.where(valid, jnp.cumsum(valid & (index == 0), axis=1) - 1, -1)
    batch, time = index.shape
    even = [(0, 0), (0, time % 2)]  # JAX refuses to differentiate a row of odd length.
    parts = (jnp.pad(x.reshape(batch, time, -1, x.shape[-1]), [*even, (0, 0), (0, 0)]) for x in (q, k, v))
    return _attend_episodes(*parts, jnp.pad(episodes, even, constant_values=-1))[:, :time].reshape(q.shape)


@jax.custom_vjp
def _attend_episodes(q: Heads, k: Heads, v: Heads, episodes: Episodes) -> Heads:
    return _forward(q, k, v, episodes)[0]


def _forward(q: Heads, k: Heads, v: Heads, episodes: Episodes) -> tuple[Heads, Any]:
    first = jax.vjp(partial(_call, episodes, 0), q, k, v)
    # The output and the softmax's statistics are worth keeping; the inputs are cheap to make again.
    leaves, structure = jax.tree.flatten(first)
    kept = {id(x): x if any(x is y for y in (q, k, v)) else checkpoint_name(x, ATTENDED) for x in leaves}
    out, pull_back = structure.unflatten(kept[id(x)] for x in leaves)
    out = _gather_calls(out, lambda call: _call(episodes, call, q, k, v), episodes)
    return out, (pull_back, (q, k, v), episodes)


def _backward(residuals: Any, cotangent: Heads) -> tuple[Any, ...]:
    pull_back, inputs, episodes = residuals

    def later(call: Array) -> tuple[Heads, Heads, Heads]:
        return jax.vjp(partial(_call, episodes, call), *inputs)[1](cotangent)

    return *_gather_calls(pull_back(cotangent), later, episodes), None


_attend_episodes.defvjp(_forward, _backward)


def _gather_calls[Result](first: Result, later: Any, episodes: Episodes) -> Result:
    """Takes each token from the call that covered it. cuDNN leaves the other tokens' memory unwritten."""
    calls = episodes // EPISODES_PER_CALL

    def take(call: Any, new: Result, old: Result) -> Result:
        return jax.tree.map(partial(jnp.where, (calls == call)[..., None, None]), new, old)

    result = take(0, first, jax.tree.map(jnp.zeros_like, first))
    return jax.lax.fori_loop(1, calls.max() + 1, lambda call, old: take(call, later(call), old), result)


def _call(episodes: Episodes, call: Any, q: Heads, k: Heads, v: Heads) -> Heads:
    member = episodes[:, None] == call * EPISODES_PER_CALL + jnp.arange(EPISODES_PER_CALL)[:, None]
    lengths = member.sum(axis=-1, dtype=jnp.int32)
    if isinstance(call, int):
        lengths = lengths.at[:, 0].max(1)  # So that even a batch of padding gives cuDNN something to do.
    offsets = jnp.where(lengths > 0, member.argmax(axis=-1), -1).astype(jnp.int32)
    offsets = jnp.pad(offsets, [(0, 0), (0, 1)], constant_values=-1)
    lengths = jnp.where(lengths > 0, lengths, -1)
    return fused.dot_product_attention(
        q,
        k,
        v,
        q_seqlen=lengths,
        kv_seqlen=lengths,
        q_offsets=offsets,
        kv_offsets=offsets,
        scale=q.shape[-1] ** -0.5,
        mask_type=fused.MaskType.PADDING_CAUSAL,
    )
