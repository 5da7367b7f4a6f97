"""A policy's surroundings for one command: the render pool, the chat format, the judge and the sampler."""

from __future__ import annotations

import math
import os
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from act3d_jax.episode.chat import ChatFormat, load_tokenizer
from act3d_jax.episode.play import Environment, Limits, Played, Transcript
from act3d_jax.episode.prompts import Prompts
from act3d_jax.episode.records import Question
from act3d_jax.episode.rules import Episode
from act3d_jax.errors import Act3dError
from act3d_jax.model.architecture import Architecture, read_preprocessor
from act3d_jax.model.distribution import Distribution
from act3d_jax.model.qwen import Qwen35
from act3d_jax.rollout.layout import LoopLayout
from act3d_jax.rollout.sampler import Sampler
from act3d_jax.runtime.mesh import batch_shards
from act3d_jax.runtime.schema import Config
from act3d_jax.scoring.judge import Judge
from act3d_jax.scoring.reward import ask_judge
from act3d_jax.world.camera import Bounds, Lens
from act3d_jax.world.pool import RenderPool


class Judged(NamedTuple):
    episode: Episode
    transcript: Transcript
    correct: bool


def make_prompts(config: Config) -> Prompts:
    return Prompts(**config.prompts.model_dump(exclude_none=True))


@contextmanager
def open_arena(config: Config, model_files: Path, judge: Judge, mesh: Mesh) -> Generator[Arena]:
    lens, prompts, render = Lens(config.env.width, config.env.height), make_prompts(config), config.render
    vocab = Architecture.read(model_files).text.vocab
    # One core is left to drive the devices.
    workers = render.workers or max(1, min(32, len(os.sched_getaffinity(0)) - 1))
    with RenderPool(lens, workers, render.scene_cache_mb, render.frame_cache_mb) as pool:
        chat = ChatFormat(
            load_tokenizer(model_files), read_preprocessor(model_files), lens, prompts.system, vocab
        )
        yield Arena(config, Environment(pool, chat, prompts), judge, mesh, vocab)


class Arena:
    def __init__(
        self, config: Config, environment: Environment, judge: Judge, mesh: Mesh, vocab: int
    ) -> None:
        self.config, self.environment, self.mesh = config, environment, mesh
        self._judge = judge
        env = config.env
        self.limits = Limits(env.max_moves, env.context, env.prompt_tokens, env.answer_tokens)
        self._allowed = ~np.isin(np.arange(vocab), environment.chat.banned_ids)
        self._samplers: dict[LoopLayout, Sampler] = {}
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
        questions: Sequence[Question],
        limits: Limits,
        temperature: float,
        key: jax.Array,
        on_finish: Callable[[int, Played], None] = lambda number, played: None,
    ) -> tuple[list[Judged], dict[str, float]]:
        """One judged episode per question, and what they cost. Judging overlaps the rollout."""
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
        plays = [self.environment.play(question, limits) for question in questions]
        sampler = self._sampler(limits.context, len(plays))
        cost = sampler.run(model, self.distribution(temperature), key, plays, finish)
        sampled_at = perf_counter()
        judged = [Judged(*played, verdict.result()) for _, (played, verdict) in sorted(ended.items())]
        sampled = sum(sum(one.transcript.model_mask) for one in judged)
        return judged, {
            "seconds/rollout": sampled_at - start,
            "seconds/frame_wait": cost.waited_seconds,
            "seconds/judge_wait": perf_counter() - sampled_at,
            "sampled_tokens_per_second": sampled / (sampled_at - start),
            "slot_occupancy": sampled / cost.slot_steps,
        }

    def _sampler(self, capacity: int, episodes: int) -> Sampler:
        chat, settings = self.environment.chat, self.config.rollout
        # An idle slot costs as much as a busy one. Powers of two let similar jobs share one program.
        needed = 2 ** math.ceil(math.log2(math.ceil(episodes / batch_shards(self.mesh))))
        settings = settings.model_copy(update={"slots": min(settings.slots, needed)})
        longest = self.environment.observation_tokens()
        layout = LoopLayout.choose(settings, capacity, longest, chat.image, chat.stop_ids)
        if layout not in self._samplers:
            self._samplers[layout] = Sampler(layout, self.mesh)
        return self._samplers[layout]


def behaviour(judged: Sequence[Judged]) -> dict[str, float]:
    figures = {
        "accuracy": [one.correct for one in judged],
        "moves": [len(one.episode.actions) for one in judged],
        "grounded_share": [one.episode.grounded for one in judged],
        "format_errors": [one.episode.format_error for one in judged],
        "forced_share": [one.episode.stop_reason != "answer" for one in judged],
    }
    return {name: float(np.mean(values)) for name, values in figures.items()}
