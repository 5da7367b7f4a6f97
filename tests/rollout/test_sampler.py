"""The jitted loop, on a random model, with scripted cues in place of the episode rules."""

import re
from concurrent.futures import Future
from threading import Timer

import jax
import numpy as np
import pytest
import torch

from act3d_jax.episode.play import Cue, Transcript
from act3d_jax.errors import Act3dError
from act3d_jax.model.distribution import Distribution
from act3d_jax.model.sharding import placed
from act3d_jax.rollout.bridge import Bridge
from act3d_jax.rollout.layout import LoopLayout
from act3d_jax.rollout.loop import Policy
from act3d_jax.rollout.sampler import Sampler
from tests.support.models import (
    END,
    GRID,
    PAD,
    START,
    VOCAB,
    load_reference,
    random_frame,
    random_text,
    reference_logprobs,
)
from tests.support.ours import load, mesh_of, shapes_of

BANNED, STOPS = [START, END, PAD], (10, 11, 12, 13)
ALLOWED = ~np.isin(np.arange(VOCAB), BANNED)
LAYOUT = LoopLayout(
    slots=3, capacity=300, poll_tokens=4, piece_tokens=16, read_rows=2, image=GRID, stop_ids=STOPS
)


def scripted(number, delay=0.0):
    """Cues of uneven length, so that some take several pieces and a frame falls across a piece's end."""
    rng, transcript = np.random.default_rng(number), Transcript()
    for turn in range(1 + number % 4):
        if delay:
            late = Future()
            Timer(delay * ((number + turn) % 3), late.set_result, [None]).start()
            yield late
        frame = random_frame(rng) if turn != 2 else None
        image = [] if frame is None else [START, *[PAD] * GRID.tokens, END]
        tokens = (*random_text(rng, rng.integers(1, 30)), *image, *random_text(rng, 2))
        limit = int(rng.integers(1, 25))
        sampled = yield from transcript.exchange(Cue(tokens, frame, limit))
        assert len(sampled) == limit or sampled[-1] in STOPS
        assert len(sampled) <= limit and not set(sampled[:-1]) & set(STOPS)
    return transcript


def run(sampler, model, plays, temperature=0.7, seed=0):
    ended = {}
    distribution = Distribution(np.float32(temperature), ALLOWED)
    sampler.run(model, distribution, jax.random.key(seed), dict(enumerate(plays)), ended.__setitem__)
    return [ended[number] for number in range(len(plays))]


@pytest.fixture(scope="module")
def model(random_model):
    return load(random_model)


@pytest.fixture(scope="module")
def sampler(model):
    return Sampler(model, LAYOUT, mesh_of())


@pytest.fixture(scope="module")
def episodes(sampler, model):
    return run(sampler, model, [scripted(number) for number in range(11)])


def test_pitfall_6_sampled_logprobs_match_transformers(episodes, random_model):
    reference = load_reference(random_model)
    for episode in episodes:
        with torch.no_grad():
            expected = reference_logprobs(reference, random_model, episode, 0.7, BANNED)
        np.testing.assert_allclose(
            np.array(episode.logprobs)[np.array(episode.model_mask) == 1], expected, atol=1e-4
        )


def test_results_do_not_depend_on_timing_but_on_the_key(sampler, model, episodes):
    late = run(sampler, model, [scripted(number, delay=0.04) for number in range(11)])
    assert [(one.token_ids, one.logprobs) for one in late] == [
        (one.token_ids, one.logprobs) for one in episodes
    ]
    assert run(sampler, model, [scripted(0), scripted(1)], seed=1)[1].token_ids != episodes[1].token_ids


def test_the_host_driver_gives_equal_episodes_without_callbacks(model, episodes, monkeypatch):
    monkeypatch.setattr("act3d_jax.rollout.sampler.io_callback", None)
    driven = run(Sampler(model, LAYOUT, mesh_of(), "host"), model, [scripted(number) for number in range(11)])
    assert [(one.token_ids, one.logprobs) for one in driven] == [
        (one.token_ids, one.logprobs) for one in episodes
    ]


@pytest.mark.parametrize("axes", [{"fsdp": 2, "tensor": 2}, {"data": 2, "fsdp": 2}], ids=str)
def test_a_2x2_mesh_samples_the_same_episodes(random_model, episodes, axes):
    model = load(random_model, mesh := mesh_of(**axes))
    sharded = run(Sampler(model, LAYOUT, mesh), model, [scripted(number) for number in range(11)])
    for ours, expected in zip(sharded, episodes, strict=True):
        assert ours.token_ids == expected.token_ids
        np.testing.assert_allclose(ours.logprobs, expected.logprobs, atol=1e-4)


def test_the_compiled_decoding_step_gathers_no_weights(random_model):
    like = shapes_of(random_model)
    sampler = Sampler(like, LAYOUT, mesh := mesh_of(fsdp=2, tensor=2))
    policy = Policy(sampler.weights, Distribution(np.float32(1), ALLOWED), jax.random.key(0))
    with jax.set_mesh(mesh):
        programs = sampler.decode.lower(policy, sampler.slots), sampler.lay_out.lower(placed(like, mesh))
        decoding, laying_out = (
            re.findall(r"= \w+\[([\d,]*)\]\S* (?:all-gather|all-to-all)", program.compile().as_text())
            for program in programs
        )
    assert laying_out, "weights are gathered once, before the rollout"
    assert all(shape.split(",")[0] == str(LAYOUT.slots) for shape in decoding), decoding


def test_bfloat16_stays_close_to_transformers_in_float32(random_model):
    model = load(random_model, dtype="bfloat16")
    episode = run(Sampler(model, LAYOUT, mesh_of()), model, [scripted(3)])[0]
    with torch.no_grad():
        expected = reference_logprobs(load_reference(random_model), random_model, episode, 0.7, BANNED)
    assert 1e-4 < np.abs(np.compress(episode.model_mask, episode.logprobs) - expected.numpy()).mean() < 0.1


def test_nothing_is_compiled_again(sampler, model, episodes, caplog):
    with jax.log_compiles():
        run(sampler, model, [scripted(number) for number in range(20, 25)], temperature=0.0, seed=3)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
    assert "Compiling" in caplog.text


def one_turn(limit):
    return (yield Cue((5, 6, 7), None, limit)).tokens


def test_tokens_are_drawn_with_the_models_probabilities(sampler, model, random_model):
    with torch.no_grad():
        logits = load_reference(random_model)(torch.tensor([[5, 6, 7]])).logits[0, -1].numpy()
    expected = np.exp(logits / 0.7) * ALLOWED
    expected *= 3000 / expected.sum()
    counts = np.bincount(np.ravel(run(sampler, model, [one_turn(1) for _ in range(3000)])), minlength=VOCAB)
    common = expected > 5
    assert np.sum((counts - expected)[common] ** 2 / expected[common]) < 1.7 * common.sum()
    assert run(sampler, model, [one_turn(1)], temperature=0.0) == [[np.argmax(expected)]]


@pytest.mark.parametrize("token", BANNED)
def test_pitfall_8_a_favoured_vision_token_is_never_sampled(sampler, model, token):
    """Another token's row of the head is its opposite, so one of the two is far ahead at every step."""
    biased = jax.tree.map(lambda array: array, model)
    kernel = model.lm_head.kernel[...]
    biased.lm_head.kernel[...] = kernel.at[:, token].mul(100).at[:, 50].set(-100 * kernel[:, token])
    drawn = np.concatenate(run(sampler, biased, [one_turn(20) for _ in range(6)]))
    assert token not in drawn

    everything = Distribution(np.float32(0.7), np.ones(VOCAB, bool))
    unbanned = []
    sampler.run(
        biased,
        everything,
        jax.random.key(0),
        {number: one_turn(20) for number in range(6)},
        lambda _, t: unbanned.extend(t),
    )
    assert token in unbanned


@pytest.mark.timeout(120)
def test_pitfall_19_thousands_of_callbacks_see_only_numpy(sampler, model, monkeypatch):
    seen, poll = [], Bridge.poll

    def watching(bridge, report):
        seen.append({type(array) for array in report})
        return poll(bridge, report)

    monkeypatch.setattr(Bridge, "poll", watching)
    assert len(run(sampler, model, [one_turn(9) for _ in range(3000)])) == 3000
    assert len(seen) > 2000
    assert set().union(*seen) == {np.ndarray}


def test_a_failure_on_the_host_stops_the_rollout_and_the_next_one_works(sampler, model, episodes):
    def failing():
        yield from scripted(1)
        lost = Future()
        lost.set_exception(Act3dError("Cannot read the mesh room.ply"))
        yield lost

    with pytest.raises(Act3dError, match=r"room\.ply"):
        run(sampler, model, [scripted(3), failing(), scripted(7)])
    assert run(sampler, model, [scripted(0)])[0].token_ids == episodes[0].token_ids


def test_weights_that_are_not_finite_are_reported(sampler, model):
    with pytest.raises(Act3dError, match="not finite"):
        run(sampler, jax.tree.map(lambda array: array * np.nan, model), [one_turn(3)])
