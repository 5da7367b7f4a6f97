"""One GRPO step on this project's own sampler and learner, with a script in place of the episode rules."""

import time
from dataclasses import replace

import jax
import numpy as np

from act3d_jax.episode.images import ImageGrid
from act3d_jax.episode.play import Cue, Play, Transcript
from act3d_jax.learning.grpo import grpo_update
from act3d_jax.learning.learner import Learner
from act3d_jax.learning.objectives import group_advantages
from act3d_jax.learning.packing import Packer
from act3d_jax.model.architecture import read_preprocessor
from act3d_jax.model.distribution import Distribution
from act3d_jax.model.loading import abstract_model, load_weights
from act3d_jax.model.qwen import in_compute_type
from act3d_jax.rollout.layout import LoopLayout
from act3d_jax.rollout.sampler import Sampler
from act3d_jax.runtime.mesh import batch_shards, make_mesh
from act3d_jax.runtime.schema import Config
from act3d_jax.world.pool import RenderPool
from scripts.benchmarks.random_model import IMAGE_PAD
from scripts.benchmarks.workload import BANNED_IDS, GROUP_SIZE, TEMPERATURE, Episode, Workload


class Ours:
    """Every setting is the default of a real run, except that rows are no longer than the longest episode."""

    def __init__(self, workload: Workload, dtype: str) -> None:
        self.workload, self.config = workload, Config()
        folder, mesh = workload.model_folder, make_mesh()
        abstract = abstract_model(folder, dtype)
        image = ImageGrid.fit(workload.lens, read_preprocessor(folder), IMAGE_PAD)
        allowed = ~np.isin(np.arange(abstract.architecture.text.vocab), BANNED_IDS)
        distribution = Distribution(np.float32(TEMPERATURE), allowed)
        self.learner = Learner(
            load_weights(folder, abstract, mesh), self.config.grpo, distribution, image, mesh
        )
        self.reference = jax.jit(in_compute_type)(load_weights(folder, abstract, mesh))

        context = max(map(_length, workload.episodes))
        context += -context % 64
        observations = [len(turn.cue) for episode in workload.episodes for turn in episode.turns[1:]]
        layout = LoopLayout.choose(self.config.rollout, context, max(observations), image, stop_ids=())
        self.sampler = Sampler(layout, mesh)
        row_tokens = min(context, self.config.packing.row_tokens)
        self.packer = Packer(batch_shards(mesh), row_tokens, context, image, min(observations))

    def warm_up(self) -> None:
        first = self.workload.episodes[0]
        short = replace(first, turns=(replace(first.turns[0], length=3),))
        with self.workload.fresh_pool() as pool:
            (transcript,), _ = self._roll_out((short,), pool)
        # Each row length is a program of its own.
        for length in {self.packer.row_length(tokens) for tokens in range(1, self.packer.context + 1)}:
            padding = [0] * (length - len(transcript.token_ids))
            tokens, mask = transcript.token_ids + padding, transcript.model_mask + padding
            row = Transcript(tokens, mask, [0.0] * length, transcript.frames)
            settings = self.config.grpo.model_copy(update={"updates": 1})
            grpo_update(self.learner, self.reference, self.packer, [row], np.ones(1), settings)
            self.learner.score(self.learner.model, self.packer.pack([row])[0].rows)

    def step(self) -> dict[str, float]:
        episodes = self.workload.episodes
        with self.workload.fresh_pool() as pool:
            start = time.perf_counter()
            transcripts, occupancy = self._roll_out(episodes, pool)
            sampled = time.perf_counter()
        assert [len(transcript.token_ids) for transcript in transcripts] == list(map(_length, episodes))
        advantages = group_advantages(np.reshape([episode.reward for episode in episodes], (-1, GROUP_SIZE)))
        figures = grpo_update(
            self.learner, self.reference, self.packer, transcripts, advantages.ravel(), self.config.grpo
        )
        return {
            "rollout": sampled - start,
            "update": figures["seconds/scoring"] + figures["seconds/update"],
            "slot_occupancy": occupancy,
            "logprob_gap": figures["logprob_gap"],
        }

    def _roll_out(self, episodes: tuple[Episode, ...], pool: RenderPool) -> tuple[list[Transcript], float]:
        def play(episode: Episode) -> Play[Transcript]:
            transcript = Transcript()
            for turn in episode.turns:
                view = yield pool.view(self.workload.mesh_path, turn.camera)
                yield from transcript.exchange(Cue(turn.cue, view.frame, turn.length))
            return transcript

        ended: dict[int, Transcript] = {}
        plays = [play(episode) for episode in episodes]
        cost = self.sampler.run(
            self.learner.model, self.learner.distribution, jax.random.key(0), plays, ended.__setitem__
        )
        transcripts = [ended[number] for number in range(len(episodes))]
        return transcripts, sum(sum(transcript.model_mask) for transcript in transcripts) / cost.slot_steps


def _length(episode: Episode) -> int:
    return sum(len(turn.cue) + turn.length for turn in episode.turns)
