"""GRPO: sample groups of episodes, and move towards those that did better than their group."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from time import perf_counter

import grain
import jax
import numpy as np

from act3d_jax.episode.play import Transcript
from act3d_jax.episode.records import Question
from act3d_jax.learning.learner import Learner
from act3d_jax.learning.objectives import GrpoObjective, group_advantages
from act3d_jax.learning.packing import MicroBatch, Packer, Rows
from act3d_jax.model.qwen import Qwen35
from act3d_jax.rollout.arena import Arena, behaviour
from act3d_jax.runtime.schema import GrpoSettings
from act3d_jax.scoring.reward import RewardTerms, reward_terms


def grpo_steps(
    learner: Learner,
    arena: Arena,
    packer: Packer,
    batches: grain.MapDataset[list[Question]],
    steps: range,
    reference: Qwen35,
) -> Iterator[dict[str, float]]:
    config, settings = arena.config, arena.config.grpo
    limits = replace(arena.limits, context=config.grpo_context, tokens=settings.tokens)
    weights = RewardTerms(**config.reward.model_dump())
    for step in steps:
        questions = [question for question in batches[step - 1] or () for _ in range(settings.group)]
        key = jax.random.fold_in(jax.random.key(config.seed), step)
        judged, cost = arena.play(learner.model, questions, limits, settings.temperature, key)
        terms = np.array([reward_terms(one.episode, one.correct, weights) for one in judged])
        advantages = group_advantages(terms.sum(axis=1).reshape(-1, settings.group)).ravel()
        transcripts = [one.transcript for one in judged]
        yield {
            **grpo_update(learner, reference, packer, transcripts, advantages, settings),
            "reward": terms.sum(axis=1).mean(),
            **{
                f"reward/{name}": mean
                for name, mean in zip(RewardTerms._fields, terms.mean(axis=0), strict=True)
            },
            "nonzero_advantage_share": np.mean(advantages != 0),
            **behaviour(judged),
            "tokens": sum(len(transcript.token_ids) for transcript in transcripts),
            **cost,
        }


def grpo_update(
    learner: Learner,
    reference: Qwen35,
    packer: Packer,
    transcripts: Sequence[Transcript],
    advantages: np.ndarray,
    settings: GrpoSettings,
) -> dict[str, float]:
    """One pass over a step's episodes, in `settings.updates` equal parts."""
    start = perf_counter()
    size = len(transcripts) // settings.updates
    parts = [slice(first, first + size) for first in range(0, len(transcripts), size)]
    # The first update runs on the weights that sampled, so its own pass gives its old log-probabilities.
    prepared = [
        grpo_batch(learner, reference, packer, transcripts[part], advantages[part], settings, part.start == 0)
        for part in parts
    ]
    scored = perf_counter()

    updates, gaps = [], []
    for micro_batches, batch in prepared:
        figures, logprobs = learner.update(batch)
        updates.append(figures)
        for micro, (rows, objective), current in zip(micro_batches, batch, logprobs, strict=True):
            old = current if objective.on_policy else objective.old
            gaps.append(np.abs(old - micro.sampler_logprobs)[rows.trained])
    gap = np.concatenate(gaps)
    return {
        **{name: fmean(figures[name] for figures in updates) for name in updates[0]},
        "logprob_gap": float(gap.mean()),
        "logprob_gap_max": float(gap.max()),
        "seconds/scoring": scored - start,
        "seconds/update": perf_counter() - scored,
    }


def grpo_batch(
    learner: Learner,
    reference: Qwen35,
    packer: Packer,
    transcripts: Sequence[Transcript],
    advantages: np.ndarray,
    settings: GrpoSettings,
    on_policy: bool,
) -> tuple[list[MicroBatch], list[tuple[Rows, GrpoObjective]]]:
    """Every episode weighs the same, whatever its length."""
    weights = 1 / (len(transcripts) * np.array([sum(transcript.model_mask) for transcript in transcripts]))

    def objective(micro: MicroBatch) -> GrpoObjective:
        return GrpoObjective(
            weight=micro.per_target(weights),
            advantage=micro.per_target(advantages),
            reference=learner.score(reference, micro.rows),
            old=micro.sampler_logprobs if on_policy else learner.score(learner.model, micro.rows),
            on_policy=on_policy,
            clip=settings.clip,
            dual_clip=settings.dual_clip,
            kl_weight=settings.kl_weight,
        )

    micro_batches = packer.pack(transcripts)
    return micro_batches, [(micro.rows, objective(micro)) for micro in micro_batches]
