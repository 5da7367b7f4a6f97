"""The device side of a rollout: one loop that plays whole episodes, for one batch shard.

A slot is decoding, waiting for the host, reading a cue, or free. No slot waits for another.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from act3d_jax.model.distribution import Distribution
from act3d_jax.model.inputs import place_tokens
from act3d_jax.model.qwen import Cache, CachedQwen35
from act3d_jax.model.sharding import in_step
from act3d_jax.model.span import Span
from act3d_jax.rollout.layout import LoopLayout
from act3d_jax.rollout.messages import DECODE, FINISHED, NO_TOKEN, READ, Reading, Report


class Slots(NamedTuple):
    """All that the loop remembers. Token histories stay on the host."""

    cache: Cache
    hidden: Float[Array, "slot width"]  # Of the last token; the next is sampled from it.
    episode: Int[Array, " slot"]
    length: Int[Array, " slot"]
    position: Int[Array, " slot"]  # Falls behind `length` with every image.
    remaining: Int[Array, " slot"]  # Tokens left in the turn; zero when not decoding.


class Policy(NamedTuple):
    model: CachedQwen35
    distribution: Distribution
    key: Array


def play_episodes(
    slots: Slots,
    read: Callable[[Slots, Reading], Slots],
    decode: Callable[[Slots], tuple[Slots, Report]],
    poll: Callable[[Report], Any],
    fetch: Callable[[Any], tuple[Reading, Any]],
    repeat: Callable[[Any, Any, Any], Any],
) -> Slots:
    """Runs until the host has no episodes left. `repeat` is `lax.while_loop`, or its like in Python."""

    def read_next(carry: tuple[Slots, Any]) -> tuple[Slots, Any]:
        reading, more = fetch(carry[1])
        return read(carry[0], reading), more

    def round_trip(carry: tuple[Slots, Any]) -> tuple[Slots, Any]:
        slots, _ = repeat(lambda carry: carry[1] > 0, read_next, (carry[0], np.int32(1) * (carry[1] == READ)))
        slots, report = decode(slots)
        return slots, poll(report)

    return repeat(lambda carry: carry[1] != FINISHED, round_trip, (slots, np.int32(DECODE)))[0]


def read(layout: LoopLayout, policy: Policy, slots: Slots, reading: Reading) -> Slots:
    model, offsets = policy.model, jnp.arange(layout.piece_tokens)
    index, valid = reading.start[:, None] + offsets, offsets < reading.count[:, None]
    positions, feature_index, advance = place_tokens(reading.tokens, index, valid, layout.image)
    first = jnp.where(reading.start > 0, slots.position.at[reading.slots].get(mode="clip"), 0)

    def with_frames() -> Array:
        return model.ends.embed(
            reading.tokens, model.ends.visual(reading.frames[:, None])[:, 0], feature_index
        )

    x = jax.lax.cond(in_step(feature_index.max()) >= 0, with_frames, lambda: model.ends.embed(reading.tokens))
    hidden, cache = model(x, Span(positions + first[:, None, None], index, valid, reading.slots), slots.cache)

    def put(old: Array, new: Array) -> Array:
        return old.at[reading.slots].set(new, mode="drop")

    return Slots(
        cache=cache,
        hidden=put(slots.hidden, hidden[jnp.arange(layout.read_rows), reading.count - 1]),
        episode=put(slots.episode, reading.episodes),
        length=put(slots.length, reading.start + reading.count),
        position=put(slots.position, first + advance),
        remaining=put(slots.remaining, reading.limit),
    )


def decode(layout: LoopLayout, policy: Policy, slots: Slots) -> tuple[Slots, Report]:
    """Up to `poll_tokens` tokens for each slot that is in a turn."""
    model, distribution, key = policy
    episode_keys = jax.vmap(jax.random.fold_in, (None, 0))(key, slots.episode)

    def step(carry: tuple[Slots, Report, Array]) -> tuple[Slots, Report, Array]:
        slots, report, number = carry
        active = slots.remaining > 0
        # Keyed by episode and place, so that neither the slot nor timing changes what is drawn.
        keys = jax.vmap(jax.random.fold_in)(episode_keys, slots.length)
        tokens, logprobs = distribution.sample(model.ends, slots.hidden, keys)
        positions = jnp.broadcast_to(slots.position[:, None, None], (layout.slots, 1, 3))
        span = Span(positions, slots.length[:, None], active[:, None])
        hidden, cache = model(model.ends.embed(tokens[:, None]), span, slots.cache)
        stopped = jnp.isin(tokens, jnp.array(layout.stop_ids, jnp.int32))
        remaining = jnp.where(active & ~stopped, slots.remaining - 1, 0)
        slots = Slots(
            cache, hidden[:, 0], slots.episode, slots.length + active, slots.position + active, remaining
        )
        drawn = report.tokens.at[number].set(jnp.where(active, tokens, NO_TOKEN))
        return slots, Report(drawn, report.logprobs.at[number].set(logprobs), remaining), number + 1

    def unfinished(carry: tuple[Slots, Report, Array]) -> Array:
        return (carry[2] < layout.poll_tokens) & (in_step(carry[0].remaining.max()) > 0)

    shape = (layout.poll_tokens, layout.slots)
    empty = Report(jnp.full(shape, NO_TOKEN, jnp.int32), jnp.zeros(shape), slots.remaining)
    return jax.lax.while_loop(unfinished, step, (slots, empty, jnp.int32(0)))[:2]
