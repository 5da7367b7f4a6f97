"""Real episodes in a procedural room: how far the trainer is from the sampler, and one episode to read."""

import re
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from act3d_jax.data.procedural import write_eval_rooms
from act3d_jax.data.readers import read_questions
from act3d_jax.episode.chat import IMAGE_PAD
from act3d_jax.learning.learner import Learner
from act3d_jax.learning.packing import Packer
from act3d_jax.learning.startup import lay_out
from act3d_jax.model.loading import load_weights
from act3d_jax.rollout.arena import behaviour, open_arena
from act3d_jax.runtime.schema import Config
from act3d_jax.scoring.judge import RuleJudge
from scripts.checks.table import Row, bounded

ROOMS = 4  # Each has two questions.
GAP_LIMIT = 0.05


def gap_row(mean: float) -> Row:
    return bounded("Sampler against trainer, bfloat16", "mean log-probability gap", mean, GAP_LIMIT)


def real_episodes(config: Config, folder: Path, scratch: Path) -> list[Row]:
    like, mesh = lay_out(config, folder, training=False)
    model, settings, context = load_weights(folder, like, mesh), config.grpo, config.grpo_context
    questions = dict(enumerate(read_questions(write_eval_rooms(scratch, config.seed, ROOMS))))
    with open_arena(config, folder, RuleJudge(), mesh) as arena:
        limits = replace(arena.limits, context=context, tokens=settings.tokens)
        judged, _ = arena.play(model, questions, limits, settings.temperature, jax.random.key(config.seed))

    chat, distribution = arena.environment.chat, arena.distribution(settings.temperature)
    # It only scores, so it is given no optimizer state.
    learner = Learner(model, settings, distribution, chat.image, mesh, restore=lambda _: None)
    packer = Packer(arena.shards.held, context, context, chat.image, arena.environment.observation_tokens())
    gaps = [
        np.abs(learner.score(model, micro.rows) - micro.sampler_logprobs)[micro.rows.trained]
        for micro in packer.pack([one.transcript for one in judged.values()])
    ]

    shown = max(judged.values(), key=lambda one: len(one.episode.actions))
    text = re.sub(f"({re.escape(IMAGE_PAD)})+", "[image]", chat.decode(shown.transcript.token_ids))
    means = behaviour(judged.values())
    figure = "accuracy {accuracy:.2f}, {moves:.1f} moves, {forced_share:.0%} forced to answer".format(**means)
    return [gap_row(np.concatenate(gaps).mean()), Row(f"{len(judged)} episodes", "measured", figure, text)]
