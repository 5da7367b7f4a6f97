"""GRPO: sample groups of episodes, and move towards those that did better than their group."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from time import perf_counter

import grain
import jax
import numpy as np

from act3d_jax.data.pipeline import batches
from act3d_jax.episode.play import Transcript
from act3d_jax.episode.records import Question
from act3d_jax.learning.learner import Learner
from act3d_jax.learning.objectives import GrpoObjective, group_advantages
from act3d_jax.learning.packing import MicroBatch, Packer, Rows
from act3d_jax.model.qwen import Qwen35
from act3d_jax.rollout.arena import Arena, behaviour
from act3d_jax.runtime import hosts
from act3d_jax.runtime.schema import GrpoSettings
from act3d_jax.runtime.shards import Shards
from act3d_jax.scoring.reward import RewardTerms, reward_terms


def grpo_steps(
    learner: Learner,
    arena: Arena,
    packer: Packer,
    dataset: grain.MapDataset[Question],
    steps: range,
    reference: Qwen35,
) -> Iterator[dict[str, float]]:
    config, settings = arena.config, arena.config.grpo
    limits = replace(arena.limits, context=config.grpo_context, tokens=settings.tokens)
    weights, own = RewardTerms(**config.reward.model_dump()), own_episodes(settings, arena.shards)
    prompts = batches(dataset, settings.prompts, config.seed, [number // settings.group for number in own])
    for step in steps:
        questions = dict(zip(own, prompts[step - 1] or (), strict=True))
        key = jax.random.fold_in(jax.random.key(config.seed), step)
        judged, cost = arena.play(
            learner.model,
            questions,
            limits,
            settings.temperature,
            key,
            beside=(learner.optimizer_state, reference),
        )
        terms = np.array(
            hosts.merge({n: reward_terms(one.episode, one.correct, weights) for n, one in judged.items()})
        )
        advantages = group_advantages(terms.sum(axis=1).reshape(-1, settings.group)).ravel()
        transcripts = {number: one.transcript for number, one in judged.items()}
        yield {
            **grpo_update(learner, reference, packer, transcripts, advantages, settings),
            "reward": terms.sum(axis=1).mean(),
            **{
                f"reward/{name}": mean
                for name, mean in zip(RewardTerms._fields, terms.mean(axis=0), strict=True)
            },
            "nonzero_advantage_share": np.mean(advantages != 0),
            **behaviour(judged.values()),
            "tokens": hosts.add_up(sum(len(transcript.token_ids) for transcript in transcripts.values()))[0],
            **cost,
        }


def own_episodes(settings: GrpoSettings, shards: Shards) -> list[int]:
    """A group shares its scene, so it stays on one host, as far as every update still fills every shard."""
    episodes = settings.prompts * settings.group
    runs = (run for run in range(settings.group, 0, -1) if settings.group % run == 0)
    run = next((run for run in runs if episodes // settings.updates % (run * shards.count) == 0), 1)
    return shards.share(episodes, run)


def grpo_update(
    learner: Learner,
    reference: Qwen35,
    packer: Packer,
    transcripts: Mapping[int, Transcript],
    advantages: np.ndarray,
    settings: GrpoSettings,
) -> dict[str, float]:
    """One pass over a step's episodes, in `settings.updates` equal parts. `transcripts` are this host's."""
    start, size = perf_counter(), len(advantages) // settings.updates
    prepared = []
    for update in range(settings.updates):
        numbers = [number for number in transcripts if number // size == update]
        part = [transcripts[number] for number in numbers]
        # The first update runs on the weights that sampled, so its own pass gives its old log-probabilities.
        prepared.append(
            grpo_batch(learner, reference, packer, part, advantages[numbers], settings, update == 0)
        )
    scored = perf_counter()

    updates, gaps = [], []
    for micro_batches, batch in prepared:
        figures, logprobs = learner.update(batch)
        updates.append(figures)
        for micro, (rows, objective), current in zip(micro_batches, batch, logprobs, strict=True):
            old = current if objective.on_policy else objective.old
            gaps.append(np.abs(old - micro.sampler_logprobs)[rows.trained])
    gap = np.concatenate(gaps)
    total, count = hosts.add_up(float(gap.sum()), gap.size)
    return {
        **{name: fmean(figures[name] for figures in updates) for name in updates[0]},
        "logprob_gap": total / count,
        "logprob_gap_max": max(hosts.gather(float(gap.max(initial=0)))),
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
    """Every episode weighs the same, whatever its length or host."""
    (episodes,) = hosts.add_up(len(transcripts))
    weights = 1 / (episodes * np.array([sum(transcript.model_mask) for transcript in transcripts]))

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
