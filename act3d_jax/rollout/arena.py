"""A policy's surroundings for one command: the render pool, the chat format, the judge and the sampler."""

from __future__ import annotations

import logging
import os
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from act3d_jax.episode.chat import ChatFormat, load_tokenizer
from act3d_jax.episode.play import Environment, Limits, Played, Transcript
from act3d_jax.episode.prompts import Prompts
from act3d_jax.episode.records import Question
from act3d_jax.episode.rules import Episode
from act3d_jax.errors import Act3dError, SharedError
from act3d_jax.model.architecture import Architecture, read_preprocessor
from act3d_jax.model.distribution import Distribution
from act3d_jax.model.qwen import Qwen35
from act3d_jax.model.sharding import bytes_per_device
from act3d_jax.rollout.layout import LoopLayout
from act3d_jax.rollout.memory import choose_slots
from act3d_jax.rollout.sampler import Sampler
from act3d_jax.runtime import hosts
from act3d_jax.runtime.hardware import Hardware
from act3d_jax.runtime.schema import Config
from act3d_jax.runtime.shards import Shards
from act3d_jax.scoring.judge import Judge
from act3d_jax.scoring.reward import ask_judge
from act3d_jax.staging import Staging
from act3d_jax.world.camera import Bounds, Lens
from act3d_jax.world.pool import RenderPool

MAX_WORKERS = 64

logger = logging.getLogger(__name__)


class Judged(NamedTuple):
    episode: Episode
    transcript: Transcript
    correct: bool


def make_prompts(config: Config) -> Prompts:
    return Prompts(**config.prompts.model_dump(exclude_none=True))


@contextmanager
def open_arena(config: Config, model_files: Path, judge: Judge, mesh: Mesh) -> Generator[Arena]:
    lens, prompts, render = Lens(config.env.width, config.env.height), make_prompts(config), config.render
    # One core is left to drive each device.
    spare = len(os.sched_getaffinity(0)) - jax.local_device_count()
    workers = render.workers or max(1, min(MAX_WORKERS, spare))
    staging = Staging.for_scenes(config.data.cache, config.data.cache_gb)
    with RenderPool(lens, workers, render.scene_cache_mb, render.frame_cache_mb, staging=staging) as pool:
        yield Arena(config, Environment(pool, make_chat(config, model_files), prompts), judge, mesh)


def make_chat(config: Config, model_files: Path) -> ChatFormat:
    lens, vocab = Lens(config.env.width, config.env.height), Architecture.read(model_files).text.vocab
    tokenizer, preprocessor = load_tokenizer(model_files), read_preprocessor(model_files)
    return ChatFormat(tokenizer, preprocessor, lens, make_prompts(config).system, vocab)


class Arena:
    def __init__(self, config: Config, environment: Environment, judge: Judge, mesh: Mesh) -> None:
        self.config, self.environment, self.mesh, self.shards = config, environment, mesh, Shards(mesh)
        self._judge = judge
        env = config.env
        self.limits = Limits(env.max_moves, env.context, env.prompt_tokens, env.answer_tokens)
        self._allowed = ~np.isin(np.arange(environment.chat.vocab), environment.chat.banned_ids)
        self._samplers: dict[Hashable, Sampler] = {}
        if (room := config.grpo_context - env.prompt_tokens) <= (reserve := environment.reserve(self.limits)):
            raise Act3dError(
                f"grpo.tokens and env.context leave {room} tokens after the prompt, but forcing an answer of "
                f"env.answer_tokens={env.answer_tokens} takes {reserve}."
            )

    def distribution(self, temperature: float) -> Distribution:
        return Distribution(np.float32(temperature), self._allowed)

    def check_prompts(self, questions: Sequence[Question]) -> None:
        """Refuses a prompt that is too long now, and not hours into the run."""
        environment, large = self.environment, Bounds((0, 0, 0), (99.9, 99.9, 99.9))
        for question in {question.text: question for question in questions}.values():
            environment.opening_tokens(question, environment.prompts.ask(question.text, large), self.limits)

    def play(
        self,
        model: Qwen35,
        questions: Mapping[int, Question],
        limits: Limits,
        temperature: float,
        key: jax.Array,
        on_finish: Callable[[int, Played], None] = lambda number, played: None,
        beside: Any = (),
    ) -> tuple[dict[int, Judged], dict[str, float]]:
        """A judged episode for each of this host's questions, by its number, and what those of all cost.

        Judging overlaps the rollout. `beside` holds whatever else lies on the devices meanwhile.
        """
        ended: dict[int, tuple[Played, Future[bool]]] = {}
        unsettled: deque[Future[bool]] = deque()

        def finish(number: int, played: Played) -> None:
            verdict = ask_judge(self._judge, played.episode.question, played.episode.answer)
            ended[number] = played, verdict
            unsettled.append(verdict)
            while unsettled and unsettled[0].done():
                unsettled.popleft().result()  # A judge that has failed stops the rollout now, not at its end.
            on_finish(number, played)

        start = perf_counter()
        plays = {number: self.environment.play(question, limits) for number, question in questions.items()}
        sampler = self._sampler(model, beside, limits.context, sum(hosts.gather(len(plays))))
        cost = sampler.run(model, self.distribution(temperature), key, plays, finish)
        sampled_at = perf_counter()
        judged = hosts.together(
            lambda: {
                number: Judged(*played, verdict.result())
                for number, (played, verdict) in sorted(ended.items())
            }
        )
        sampled = sum(sum(one.transcript.model_mask) for one in judged.values())
        sampled, slot_steps, waited = hosts.add_up(sampled, *cost)
        return judged, {
            "seconds/rollout": sampled_at - start,
            "seconds/frame_wait": waited / self.shards.count,
            "seconds/judge_wait": perf_counter() - sampled_at,
            "sampled_tokens_per_second": sampled / (sampled_at - start),
            "slot_occupancy": sampled / slot_steps,
        }

    def _sampler(self, model: Qwen35, beside: Any, capacity: int, episodes: int) -> Sampler:
        chat, settings, memory = self.environment.chat, self.config.rollout, Hardware.present().memory
        resident = bytes_per_device((model, beside)) if memory else 0
        slots = choose_slots(settings, model, capacity, episodes, resident, self.mesh, memory)
        if not slots:
            raise SharedError(
                f"The devices have no memory left for an episode of {capacity} tokens. "
                "`python -m act3d_jax.plan` says which setting to change."
            )
        longest = self.environment.observation_tokens()
        layout = LoopLayout.choose(settings, slots, capacity, longest, chat.image, chat.stop_ids)
        if (program := (layout, jax.tree.structure(model))) not in self._samplers:
            logger.info(
                "Rollout: %d episodes at a time, of up to %d tokens.", slots * self.shards.count, capacity
            )
            self._samplers[program] = Sampler(model, layout, self.mesh, settings.driver)
        return self._samplers[program]


def behaviour(judged: Iterable[Judged]) -> dict[str, float]:
    """Means over the episodes of all hosts."""
    names = ("accuracy", "moves", "grounded_share", "format_errors", "forced_share")
    own = [
        (
            correct,
            len(episode.actions),
            episode.grounded,
            episode.format_error,
            episode.stop_reason != "answer",
        )
        for episode, _, correct in judged
    ]
    return dict(zip(names, np.mean([*chain(*hosts.gather(own))], axis=0).tolist(), strict=True))
