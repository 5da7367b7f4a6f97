import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from act3d_jax.learning.packing import Packer
from tests.support.models import GRID, random_transcript


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.integers(1, 40), min_size=1, max_size=6), min_size=1, max_size=12),
    st.integers(1, 3),
    st.integers(10, 30),
    st.integers(1, 12),
)
def test_every_episode_is_packed_once_with_its_frames_and_targets(turns, rows, tokens_per_frame, max_frames):
    rng = np.random.default_rng(0)
    transcripts = [random_transcript(rng, lengths) for lengths in turns]
    seen = []
    for micro in Packer(rows, 32, 330, GRID, tokens_per_frame, max_frames).pack(transcripts):
        assert micro.rows.tokens.shape in {(rows, time) for time in (32, 48, 64, 96, 128, 192, 256, 330)}
        assert micro.rows.frames.shape[1] <= max(max_frames, *(len(one.frames) for one in transcripts))
        for episode, *row in zip(micro.episode, *micro.rows, strict=True):
            tokens, index, valid, frames, sources, targets, trained = row
            numbers = list(dict.fromkeys(episode[trained]))
            members = [transcripts[number] for number in numbers]
            assert tokens[valid].tolist() == [token for one in members for token in one.token_ids]
            assert index[valid].tolist() == [place for one in members for place in range(len(one.token_ids))]
            assert (sources[trained] + 1).tolist() == np.flatnonzero(
                [m for one in members for m in one.model_mask]
            ).tolist()
            assert targets[trained].tolist() == tokens[sources[trained] + 1].tolist()
            for place, frame in enumerate(frame for one in members for frame in one.frames):
                np.testing.assert_array_equal(frames[place], frame)
            seen += numbers
    assert sorted(seen) == list(range(len(transcripts)))
