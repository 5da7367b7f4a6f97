"""Supervised fine-tuning on teacher trajectories."""

from collections.abc import Iterator, Sequence
from functools import partial
from time import perf_counter

import grain
import numpy as np

from act3d_jax.data.pipeline import batches
from act3d_jax.episode.play import Transcript
from act3d_jax.episode.records import Trajectory
from act3d_jax.episode.replay import replay
from act3d_jax.learning.learner import Learner
from act3d_jax.learning.objectives import SftObjective
from act3d_jax.learning.packing import Packer, Rows
from act3d_jax.rollout.arena import Arena
from act3d_jax.runtime import hosts


def sft_batch(transcripts: Sequence[Transcript], packer: Packer) -> list[tuple[Rows, SftObjective]]:
    """Every token that the model wrote weighs the same, on whichever host."""
    (written,) = hosts.add_up(sum(sum(transcript.model_mask) for transcript in transcripts))
    weights = np.full(len(transcripts), 1 / written)
    return [(micro.rows, SftObjective(micro.per_target(weights))) for micro in packer.pack(transcripts)]


def sft_steps(
    learner: Learner, arena: Arena, packer: Packer, dataset: grain.MapDataset[Trajectory], steps: range
) -> Iterator[dict[str, float]]:
    size = arena.config.sft.batch
    own = batches(dataset, size, arena.config.seed, arena.shards.share(size))[
        steps.start - 1 : steps.stop - 1
    ]
    # The next batches render while this one trains.
    ahead = grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)
    replayed = iter(own.map(partial(replay, arena.environment, limits=arena.limits)).to_iter_dataset(ahead))
    for _ in steps:
        start = perf_counter()
        played = hosts.together(partial(next, replayed))
        prepared = perf_counter()
        figures, _ = learner.update(sft_batch([transcript for _, transcript in played], packer))
        tokens, forced = hosts.add_up(
            sum(len(transcript.token_ids) for _, transcript in played),
            sum(episode.stop_reason != "answer" for episode, _ in played),
        )
        yield figures | {
            "tokens": tokens,
            "forced_share": forced / size,
            "seconds/frame_wait": prepared - start,
            "seconds/update": perf_counter() - prepared,
        }
