"""Reading and decoding through the cache gives what one pass over the whole episode gives."""

import jax
import numpy as np
import pytest

from act3d_jax.model.qwen import CachedQwen35
from act3d_jax.model.span import Span
from tests.support.models import random_text, relative_error
from tests.support.ours import load

PIECE, CAPACITY, SLOTS = 144, 600, 3


@pytest.fixture(scope="module")
def model(random_model):
    return load(random_model)


@pytest.fixture(scope="module")
def cached(model):
    return jax.jit(CachedQwen35)(model)


def span_of(starts, counts, time, slots=None):
    index = np.array(starts)[:, None] + np.arange(time)
    return Span(np.stack([index] * 3, axis=-1), index, np.arange(time) < np.array(counts)[:, None], slots)


@jax.jit
def advance(cached, cache, tokens, span):
    return cached(cached.ends.embed(tokens), span, cache)


def read(cached, cache, pieces, starts, slots, padding=0):
    tokens = np.array([[*piece, *[padding] * (PIECE - len(piece))] for piece in pieces])
    return advance(cached, cache, tokens, span_of(starts, list(map(len, pieces)), PIECE, np.array(slots)))


def test_pitfall_1_pieces_continue_the_state_and_the_convolution(model, cached):
    # Ones are decoded. Other pieces are shorter than the convolution, end off a chunk, or cross cache blocks.
    lengths = [70, 1, 1, 2, 1, 133, 3, 144, 1, 144, 27, 1]
    tokens = np.array(random_text(np.random.default_rng(0), sum(lengths)))
    whole = jax.jit(lambda model: model(model.embed(tokens[None]), span_of([0], [len(tokens)], len(tokens))))(
        model
    )

    # The slot has held another episode, which must leave no trace.
    _, cache = read(cached, cached.empty_cache(SLOTS, CAPACITY), [tokens[:-100:-1], []], [0, 0], [1, SLOTS])
    start = 0
    for length in lengths:
        piece = tokens[start : start + length]
        if length == 1:
            hidden, cache = advance(
                cached, cache, np.tile(piece, (SLOTS, 1)), span_of([0, start, 0], [0, 1, 0], 1)
            )
        else:
            hidden, cache = read(cached, cache, [[], piece], [0, start], [SLOTS, 1])
        assert relative_error(hidden[1, :length], whole[0, start : start + length]) < 2e-5
        start += length


def test_pitfall_2_padding_and_neighbours_change_nothing(cached):
    rng = np.random.default_rng(1)
    first, second, long = random_text(rng, 20), random_text(rng, 5), random_text(rng, PIECE)

    def two_turns(neighbour, padding):
        slots = [0, 2 if neighbour else SLOTS]
        _, cache = read(
            cached, cached.empty_cache(SLOTS, CAPACITY), [first, neighbour], [0, 0], slots, padding
        )
        hidden, cache = read(cached, cache, [second, neighbour], [20, len(neighbour)], slots, padding)
        return hidden[0, :5], cache

    (alone, cache_alone), (among, cache) = two_turns([], 0), two_turns(long, 77)
    np.testing.assert_array_equal(alone, among)
    _, later = advance(cached, cache, np.full((SLOTS, 1), 9), span_of([25, 0, 2 * PIECE], [0, 0, 1], 1))
    for expected, now, after in zip(*map(jax.tree.leaves, (cache_alone, cache, later)), strict=True):
        np.testing.assert_array_equal(now[0], expected[0])
        np.testing.assert_array_equal(after[0], expected[0])
        assert not np.array_equal(after[2], now[2])
