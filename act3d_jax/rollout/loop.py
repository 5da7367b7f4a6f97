"""The device side of a rollout: one loop that plays whole episodes, for one batch shard.

A slot is decoding, waiting for the host, reading a cue, or free. No slot waits for another.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from act3d_jax.model.distribution import Distribution
from act3d_jax.model.inputs import place_tokens
from act3d_jax.model.qwen import Cache, CachedQwen35
from act3d_jax.model.sharding import in_step
from act3d_jax.model.span import Span
from act3d_jax.rollout.layout import LoopLayout
from act3d_jax.rollout.messages import FINISHED, NO_TOKEN, READ, Reading, Report


class Slots(NamedTuple):
    """All that the loop remembers. Token histories stay on the host."""

    cache: Cache
    hidden: Float[Array, "slot width"]  # Of the last token; the next is sampled from it.
    episode: Int[Array, " slot"]
    length: Int[Array, " slot"]
    position: Int[Array, " slot"]  # Falls behind `length` with every image.
    remaining: Int[Array, " slot"]  # Tokens left in the turn; zero when not decoding.


def play_episodes(
    model: CachedQwen35,
    distribution: Distribution,
    key: Array,
    layout: LoopLayout,
    poll: Callable[[Report], Array],
    fetch: Callable[[Array], Reading],
) -> Int[Array, ""]:
    """Runs until the host has no episodes left. Returns the number of decoding steps."""

    def read_next(carry: tuple[Slots, Array]) -> tuple[Slots, Array]:
        # The flag is passed only so that each fetch depends on the call before it, which fixes their order.
        reading = fetch(carry[1])
        return _read(model, carry[0], reading, layout), in_step(reading.more)

    def round_trip(carry: tuple[Slots, Array, Array]) -> tuple[Slots, Array, Array]:
        slots, status, steps = carry
        slots, _ = jax.lax.while_loop(
            lambda carry: carry[1] > 0, read_next, (slots, jnp.int32(status == READ))
        )
        slots, report, taken = _decode(model, distribution, key, slots, layout)
        return slots, in_step(poll(report)), steps + taken

    zeros = jnp.zeros(layout.slots, jnp.int32)
    hidden = jnp.zeros((layout.slots, model.ends.architecture.text.width), model.ends.dtype)
    slots = Slots(model.empty_cache(layout.slots, layout.capacity), hidden, zeros, zeros, zeros, zeros)
    start = (slots, in_step(poll(_empty_report(slots, layout))), jnp.int32(0))
    return jax.lax.while_loop(lambda carry: carry[1] != FINISHED, round_trip, start)[2]


def _read(model: CachedQwen35, slots: Slots, reading: Reading, layout: LoopLayout) -> Slots:
    offsets = jnp.arange(layout.piece_tokens)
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


def _decode(
    model: CachedQwen35, distribution: Distribution, key: Array, slots: Slots, layout: LoopLayout
) -> tuple[Slots, Report, Array]:
    """Up to `poll_tokens` tokens for each slot that is in a turn."""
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

    return jax.lax.while_loop(unfinished, step, (slots, _empty_report(slots, layout), jnp.int32(0)))


def _empty_report(slots: Slots, layout: LoopLayout) -> Report:
    shape = (layout.poll_tokens, layout.slots)
    return Report(jnp.full(shape, NO_TOKEN, jnp.int32), jnp.zeros(shape), slots.remaining)
