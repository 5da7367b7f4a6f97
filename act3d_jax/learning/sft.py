"""Supervised fine-tuning on teacher trajectories."""

from collections.abc import Iterator, Sequence
from time import perf_counter

import grain
import numpy as np

from act3d_jax.episode.play import Transcript
from act3d_jax.episode.records import Trajectory
from act3d_jax.episode.replay import replay
from act3d_jax.learning.learner import Learner
from act3d_jax.learning.objectives import SftObjective
from act3d_jax.learning.packing import Packer, Rows
from act3d_jax.rollout.arena import Arena


def sft_batch(transcripts: Sequence[Transcript], packer: Packer) -> list[tuple[Rows, SftObjective]]:
    """Every token that the model wrote weighs the same."""
    weights = np.full(len(transcripts), 1 / sum(sum(transcript.model_mask) for transcript in transcripts))
    return [(micro.rows, SftObjective(micro.per_target(weights))) for micro in packer.pack(transcripts)]


def sft_steps(
    learner: Learner, arena: Arena, packer: Packer, batches: grain.MapDataset[list[Trajectory]], steps: range
) -> Iterator[dict[str, float]]:
    def prepare(trajectories: list[Trajectory]) -> tuple[list[tuple[Rows, SftObjective]], dict[str, float]]:
        episodes, transcripts = zip(*replay(arena.environment, trajectories, arena.limits), strict=True)
        return sft_batch(transcripts, packer), {
            "tokens": sum(len(transcript.token_ids) for transcript in transcripts),
            "forced_share": sum(episode.stop_reason != "answer" for episode in episodes) / len(episodes),
        }

    # The next batches render while this one trains.
    ahead = grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)
    start = perf_counter()
    for batch, contents in batches[steps.start - 1 : steps.stop - 1].map(prepare).to_iter_dataset(ahead):
        prepared = perf_counter()
        figures, _ = learner.update(batch)
        yield (
            figures
            | contents
            | {"seconds/frame_wait": prepared - start, "seconds/update": perf_counter() - prepared}
        )
        start = perf_counter()
