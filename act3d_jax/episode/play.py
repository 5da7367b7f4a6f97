"""Playing an episode in tokens: the rules, the token budget and the render pool, put together.

`Environment.play` is a generator that never blocks. It yields a Future when it waits for the pool, and a
Cue when it is the policy's turn, so one thread can drive many episodes, from a model or from a teacher.
"""

from __future__ import annotations

from collections.abc import Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from act3d_jax.episode.chat import ChatFormat, Tokens
from act3d_jax.episode.prompts import Prompts
from act3d_jax.episode.records import Question
from act3d_jax.episode.rules import Episode, Reply
from act3d_jax.errors import Act3dError
from act3d_jax.world.camera import Camera
from act3d_jax.world.visibility import sees_any_box

if TYPE_CHECKING:
    from act3d_jax.world.pool import RenderPool


class Cue(NamedTuple):
    """What the policy reads before its turn, and how many tokens the turn may have."""

    tokens: Tokens
    frame: np.ndarray | None
    limit: int
    forces_answer: bool = False


class Sample(NamedTuple):
    tokens: Sequence[int]
    logprobs: Sequence[float]


@dataclass
class Transcript:
    """Sampled ids are appended as they are, never encoded again, so the trainer scores what was drawn."""

    token_ids: list[int] = field(default_factory=list)
    model_mask: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # Zero where the environment wrote.
    frames: list[np.ndarray] = field(default_factory=list)

    def exchange(self, cue: Cue) -> Generator[Cue, Sample, Sequence[int]]:
        """Has the policy read a cue and take its turn, and records both."""
        tokens, logprobs = yield cue
        self.token_ids += (*cue.tokens, *tokens)
        self.model_mask += [0] * len(cue.tokens) + [1] * len(tokens)
        self.logprobs += (*[0.0] * len(cue.tokens), *logprobs)
        if cue.frame is not None:
            self.frames.append(cue.frame)
        return tokens


class Played(NamedTuple):
    episode: Episode
    transcript: Transcript


type Play[Result] = Generator[Future[Any] | Cue, Any, Result]


@dataclass(frozen=True)
class Limits:
    moves: int
    context: int
    prompt_tokens: int
    answer_tokens: int  # Of a forced answer.
    tokens: int | None = None  # After the prompt, if less than the context leaves.


def observation_tokens(chat: ChatFormat, prompts: Prompts) -> int:
    """The length of a long observation, frame included."""
    far = Camera((-10.25, -10.25, -10.25), (-20.75, -20.75, -20.75))
    return len(chat.reply(Reply(prompts.observe("turn_right+2", far), far)))


@dataclass(frozen=True)
class Environment:
    pool: RenderPool
    chat: ChatFormat
    prompts: Prompts

    def reserve(self, limits: Limits) -> int:
        """Tokens that are held back so that an answer can always be forced, even in mid-turn."""
        return 1 + len(self.chat.reply(Reply(self.prompts.force, forces_answer=True))) + limits.answer_tokens

    def observation_tokens(self) -> int:
        return observation_tokens(self.chat, self.prompts)

    def opening_tokens(self, question: Question, text: str, limits: Limits) -> Tokens:
        tokens = self.chat.opening(text)
        if len(tokens) > limits.prompt_tokens:
            raise Act3dError(
                f"The prompt of question {question.qid} has {len(tokens)} tokens, "
                f"more than env.prompt_tokens={limits.prompt_tokens}."
            )
        return tokens

    def play(self, question: Question, limits: Limits, grounding: bool = True) -> Play[Played]:
        chat, transcript = self.chat, Transcript()
        bounds = question.bounds or (yield self.pool.bounds(question.mesh_path))
        episode = Episode(question, bounds, self.prompts, limits.moves)
        reply = episode.opening()
        tokens = self.opening_tokens(question, reply.text, limits)
        end = min(limits.context, len(tokens) + (limits.tokens or limits.context)) - self.reserve(limits)

        def fits(reply: Reply) -> bool:
            # Two spare: one may have to close the last turn, and the next turn needs one.
            return len(transcript.token_ids) + len(chat.reply(reply)) + 2 <= end

        while True:
            frame = (yield from self._look(episode, reply.camera, grounding)) if reply.camera else None
            limit = (
                limits.answer_tokens if reply.forces_answer else end - len(transcript.token_ids) - len(tokens)
            )
            sampled = yield from transcript.exchange(Cue(tokens, frame, limit, reply.forces_answer))
            ended = sampled[-1] in chat.stop_ids
            reply = episode.respond(chat.decode(sampled[:-1] if ended else sampled), not ended, fits)
            if reply is None:
                return Played(episode, transcript)
            closing = () if sampled[-1] == chat.stop_ids[0] else chat.stop_ids[:1]
            tokens = closing + chat.reply(reply)

    def _look(self, episode: Episode, camera: Camera, grounding: bool) -> Play[np.ndarray]:
        boxes = episode.question.answer_boxes
        searching = grounding and bool(boxes) and not episode.grounded
        view = yield self.pool.view(episode.question.mesh_path, camera, depth=searching)
        if searching:
            episode.grounded = sees_any_box(boxes, camera, self.pool.lens, view.depth)
        return self.chat.image.resized(view.frame)


class Player[Result]:
    """Steps a play until it needs something that is not there yet."""

    result: Result

    def __init__(self, play: Play[Result]) -> None:
        self._play = play
        self.need: Future[Any] | Cue | None = None  # None once the episode is over.
        self.give(None)

    def give(self, value: Any) -> None:
        try:
            self.need = self._play.send(value)
            while isinstance(self.need, Future) and self.need.done():
                self.need = self._play.send(self.need.result())
        except StopIteration as stop:
            self.need, self.result = None, stop.value

    def poll(self) -> None:
        if isinstance(self.need, Future) and self.need.done():
            self.give(self.need.result())
