import jax
import jax.numpy as jnp
import numpy as np
import pytest

from act3d_jax.model.delta_rule import delta_chunks, delta_step
from tests.support.models import relative_error

TIME, HEADS, KEY, VALUE = 150, 2, 8, 4


def token_by_token(q, k, v, g, beta, state, starts):
    def step(state, token):
        q, k, v, g, beta, start = token
        state = jnp.where(start, 0, jnp.exp(g)[:, None, None] * state)
        change = beta[:, None] * (v - jnp.einsum("hkv,hk->hv", state, k))
        state += jnp.einsum("hk,hv->hkv", k, change)
        return state, jnp.einsum("hkv,hk->hv", state, q)

    state, out = jax.lax.scan(step, state[0], (q[0], k[0], v[0], g[0], beta[0], starts[0]))
    return out[None], state[None]


def inputs(log_decay, alike=False):
    rng = np.random.default_rng(0)
    q, k = rng.normal(size=(2, 1, TIME, HEADS, KEY))
    k = k * 0.01 + 1 if alike else k
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    g, beta = rng.uniform(size=(2, 1, TIME, HEADS))
    v, state = rng.normal(size=(1, TIME, HEADS, VALUE)), rng.normal(size=(1, HEADS, KEY, VALUE))
    return [np.float32(array) for array in (q, k, v, g * log_decay, beta**0.02 if alike else beta, state)]


def with_gradients(rule):
    def loss(*arrays):
        out, state = rule(*arrays)
        return jnp.sum(jnp.sin(out)) + jnp.sum(jnp.sin(state)), (out, state)

    return jax.jit(jax.grad(loss, argnums=range(6), has_aux=True))


STARTS = np.isin(np.arange(TIME), (21, 64, 65, 127))[None]
chunked = with_gradients(lambda *arrays: delta_chunks(*arrays[:5], STARTS, arrays[5], chunk=64))
recurrent = with_gradients(lambda *arrays: token_by_token(*arrays, STARTS))


@pytest.mark.parametrize(
    ("decay", "alike"), [(1, False), (1, True), (0.9, False), (1e-3, False), (1e-12, False)]
)
def test_pitfall_4_chunks_match_the_recurrence_at_any_decay(decay, alike):
    """Nearly equal keys at full strength are what make a power series of the chunk's matrix overflow."""
    arrays = inputs(np.log(decay), alike)
    for ours, plain in zip(
        jax.tree.leaves(chunked(*arrays)), jax.tree.leaves(recurrent(*arrays)), strict=True
    ):
        np.testing.assert_allclose(ours, plain, atol=2e-4 * max(1, np.abs(plain).max()), equal_nan=False)


@pytest.mark.parametrize("start", [False, True])
def test_one_step_matches_the_recurrence(start):
    *per_token, state = inputs(-1.0)
    out, new_state = delta_step(*(array[:, 0] for array in per_token), np.array([start]), state)
    expected, expected_state = token_by_token(
        *(array[:, :1] for array in per_token), state, np.array([[start]])
    )
    assert relative_error(out, expected[:, 0]) < 1e-5
    assert relative_error(new_state, expected_state) < 1e-5
