"""One GRPO step on this project's own sampler and learner, with a script in place of the episode rules."""

import time
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from act3d_jax.episode.play import Cue, Play, Transcript
from act3d_jax.errors import Act3dError
from act3d_jax.learning.checkpoints import Checkpoint
from act3d_jax.learning.grpo import grpo_update
from act3d_jax.learning.learner import Learner
from act3d_jax.learning.objectives import group_advantages
from act3d_jax.learning.packing import Packer
from act3d_jax.learning.startup import lay_out
from act3d_jax.model.blueprint import new_adapters
from act3d_jax.model.distribution import Distribution
from act3d_jax.model.qwen import Qwen35
from act3d_jax.model.sharding import bytes_per_device
from act3d_jax.model.tuning import frozen, in_compute_type
from act3d_jax.rollout.layout import LoopLayout
from act3d_jax.rollout.memory import choose_slots
from act3d_jax.rollout.sampler import Sampler
from act3d_jax.runtime.hardware import Hardware
from act3d_jax.runtime.mesh import batch_shards
from act3d_jax.runtime.schema import Config
from act3d_jax.world.pool import RenderPool
from scripts.benchmarks.workload import BANNED_IDS, GROUP_SIZE, TEMPERATURE, Episode, Workload


class Ours:
    """Every setting is the default of a real run, except that rows are no longer than the longest episode."""

    def __init__(self, workload: Workload, dtype: str, **sections: Any) -> None:
        """`sections` replace those of the config."""
        self.workload, self.config = workload, Config.model_validate({"model": {"dtype": dtype}} | sections)
        config, image, base = self.config, workload.image, Checkpoint(workload.model_folder)
        like, mesh = lay_out(config, base.files, training=True)
        allowed = ~np.isin(np.arange(like.architecture.text.vocab), BANNED_IDS)
        distribution = Distribution(np.float32(TEMPERATURE), allowed)

        def load(like: Qwen35, known: dict[str, Any]) -> Qwen35:
            return base.load(like, mesh, known | new_adapters(like, config.lora, jax.random.key(0), mesh))

        model = load(like, {})
        self.learner = Learner(model, config.grpo, distribution, image, mesh)
        self.reference = load(jax.eval_shape(in_compute_type, like), frozen(model))

        context = max(episode.tokens for episode in workload.episodes)
        context += -context % 64
        held = {
            id(leaf): leaf for leaf in jax.tree.leaves((model, self.reference, self.learner.optimizer_state))
        }
        resident, memory = bytes_per_device(held), Hardware.present().memory
        slots = choose_slots(config.rollout, like, context, len(workload.episodes), resident, mesh, memory)
        if not slots:
            raise Act3dError(f"The devices have no memory left for an episode of {context} tokens.")
        observations = [len(turn.cue) for episode in workload.episodes for turn in episode.turns[1:]]
        layout = LoopLayout.choose(config.rollout, slots, context, max(observations), image, stop_ids=())
        self.sampler = Sampler(like, layout, mesh, config.rollout.driver)
        row_tokens = min(context, config.packing.row_tokens)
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
            grpo_update(self.learner, self.reference, self.packer, {0: row}, np.ones(1), settings)
            self.learner.score(self.learner.model, self.packer.pack([row])[0].rows)

    def step(self) -> dict[str, float]:
        episodes = self.workload.episodes
        with self.workload.fresh_pool() as pool:
            start = time.perf_counter()
            transcripts, occupancy = self._roll_out(episodes, pool)
            sampled = time.perf_counter()
        assert [len(transcript.token_ids) for transcript in transcripts] == [one.tokens for one in episodes]
        advantages = group_advantages(np.reshape([episode.reward for episode in episodes], (-1, GROUP_SIZE)))
        figures = grpo_update(
            self.learner,
            self.reference,
            self.packer,
            dict(enumerate(transcripts)),
            advantages.ravel(),
            self.config.grpo,
        )
        return {
            "rollout": sampled - start,
            "update": figures["seconds/scoring"] + figures["seconds/update"],
            "scoring_in_update": figures["seconds/scoring"],
            "slot_occupancy": occupancy,
            "logprob_gap": figures["logprob_gap"],
        }

    def _roll_out(self, episodes: tuple[Episode, ...], pool: RenderPool) -> tuple[list[Transcript], float]:
        def play(episode: Episode) -> Play[Transcript]:
            transcript = Transcript()
            for turn in episode.turns:
                view = yield pool.view(self.workload.mesh_path, turn.camera)
                yield from transcript.exchange(
                    Cue(turn.cue, self.workload.image.resized(view.frame), turn.length)
                )
            return transcript

        ended: dict[int, Transcript] = {}
        plays = dict(enumerate(map(play, episodes)))
        cost = self.sampler.run(
            self.learner.model, self.learner.distribution, jax.random.key(0), plays, ended.__setitem__
        )
        transcripts = [ended[number] for number in range(len(episodes))]
        return transcripts, sum(sum(transcript.model_mask) for transcript in transcripts) / cost.slot_steps
