"""The gated delta rule, in float32. Per token: S = exp(g) S;  S += k (beta (v - S^T k))^T;  out = S^T q."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

type State = Float[Array, "batch head key value"]

# Accelerators would otherwise multiply float32 in fewer bits, which the recurrence amplifies.
_matmul = partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)


def delta_step(
    q: Float[Array, "batch head key"],
    k: Float[Array, "batch head key"],
    v: Float[Array, "batch head value"],
    g: Float[Array, "batch head"],
    beta: Float[Array, "batch head"],
    starts: Bool[Array, " batch"],
    state: State,
) -> tuple[Float[Array, "batch head value"], State]:
    """One token. Both read-outs use the old state, so that it is read once and written once."""
    decay = jnp.where(starts[:, None], 0, jnp.exp(g))[..., None]
    recalled = _matmul(jnp.stack([k, q], axis=2), state)
    change = beta[..., None] * (v - decay * recalled[:, :, 0])
    out = decay * recalled[:, :, 1] + jnp.sum(q * k, axis=-1, keepdims=True) * change
    return out, decay[..., None] * state + k[..., None] * change[..., None, :]


def delta_chunks(
    q: Float[Array, "batch time head key"],
    k: Float[Array, "batch time head key"],
    v: Float[Array, "batch time head value"],
    g: Float[Array, "batch time head"],
    beta: Float[Array, "batch time head"],
    starts: Bool[Array, "batch time"],
    state: State,
    chunk: int,
) -> tuple[Float[Array, "batch time head value"], State]:
    """Many tokens, a chunk at a time. The state is cleared before each token that `starts` an episode."""
    batch, time = starts.shape

    def in_chunks(x: Array) -> Array:
        """To [chunks, batch, head, chunk, ...]. Zero padding leaves the state as it is."""
        x = jnp.pad(x, [(0, 0), (0, -time % chunk)] + [(0, 0)] * (x.ndim - 2))
        return jnp.moveaxis(x.reshape(batch, -1, chunk, *x.shape[2:]), (1, 2), (0, 3))

    state, out = jax.lax.scan(_one_chunk, state, tuple(map(in_chunks, (q, k, v, g, beta, starts[..., None]))))
    out = jnp.moveaxis(out, (0, 3), (1, 2))
    return out.reshape(batch, -1, *out.shape[3:])[:, :time], state


def _one_chunk(state: State, inputs: tuple[Array, ...]) -> tuple[State, Array]:
    q, k, v, g, beta, starts = inputs
    chunk = g.shape[-1]
    episode, total = jnp.cumsum(starts, axis=-1), jnp.cumsum(g, axis=-1)
    linked = (episode[..., :, None] == episode[..., None, :]) & jnp.tri(chunk, dtype=bool)
    # Differences are masked before the exponential: the ones above the diagonal would overflow.
    between = jnp.exp(jnp.where(linked, total[..., :, None] - total[..., None, :], -jnp.inf))
    since_state = jnp.where(episode == 0, jnp.exp(total), 0)[..., None]

    interference = jnp.tril(beta[..., None] * _matmul(k, k.mT) * between, -1)
    unexplained = beta[..., None] * (v - since_state * _matmul(k, state))
    change = _solve_unit_lower(interference, unexplained)
    out = since_state * _matmul(q, state) + _matmul(_matmul(q, k.mT) * between, change)
    state = since_state[..., -1:, :] * state + _matmul((k * between[..., -1, :, None]).mT, change)
    return state, out


def _solve_unit_lower(strictly_lower: Array, right: Array) -> Array:
    # A solve, because summing the matrix's powers overflows float32.
    return jax.lax.linalg.triangular_solve(
        strictly_lower, right, left_side=True, lower=True, unit_diagonal=True
    )
