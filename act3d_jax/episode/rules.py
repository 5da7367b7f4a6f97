"""The rules of an episode, in text. Rollouts, evaluation and SFT all go through them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from act3d_jax.episode.prompts import Prompts
from act3d_jax.episode.records import Question
from act3d_jax.episode.turns import (
    MAX_ANSWER_CHARACTERS,
    OPEN_ANSWER,
    Turn,
    fallback_answer,
    is_real_answer,
    is_real_thought,
    parse_turn,
)
from act3d_jax.world.camera import Bounds, Camera, default_start

# The policy answered by itself, or was made to: out of moves, out of tokens, or after two failed turns.
type StopReason = Literal["answer", "moves", "tokens", "format"]


@dataclass(frozen=True)
class Reply:
    text: str
    camera: Camera | None = None  # The view that comes with the text.
    forces_answer: bool = False


class Episode:
    def __init__(self, question: Question, bounds: Bounds, prompts: Prompts, max_moves: int) -> None:
        self.question, self.bounds, self.prompts, self.max_moves = question, bounds, prompts, max_moves
        self.cameras = [question.start or default_start(bounds)]
        self.actions: list[str] = []  # The moves that were made; cameras[k + 1] follows actions[k].
        self.turns: list[str] = []
        self.answer = ""
        self.stop_reason: StopReason = "answer"
        self.format_error = False
        self.grounded = False
        self._moves_left = max_moves
        self._just_failed = False

    def opening(self) -> Reply:
        return Reply(self.prompts.ask(self.question.text, self.bounds), self.cameras[0])

    def respond(self, text: str, cut_short: bool, fits: Callable[[Reply], bool]) -> Reply | None:
        """Takes the policy's turn and gives the reply, or None once it has answered.

        `cut_short` says that the turn ran out of tokens, and `fits` whether there are enough for a reply.
        """
        forced = self.stop_reason != "answer"
        self.turns.append(OPEN_ANSWER + text if forced else text)
        turn = parse_turn(self.turns[-1])
        if forced:
            return self._finish(turn)
        if cut_short and "</think>" not in text:  # Whatever tags it holds are part of the thought.
            return self._force("tokens")
        self.format_error |= not turn.closed_thought
        if turn.answer is not None and not turn.called:
            self.format_error |= not is_real_thought(turn.thought)
            return self._finish(turn)
        if cut_short:
            return self._force("tokens")
        if turn.action is None and self._just_failed:
            self.format_error = True
            return self._force("format")
        if not self._moves_left:
            return self._force("moves")
        return self._move(turn, fits)

    def _move(self, turn: Turn, fits: Callable[[Reply], bool]) -> Reply:
        if action := turn.action:
            camera = self.cameras[-1].move(action.name, action.steps).clamped(self.bounds)
            reply = Reply(self.prompts.observe(action.label, camera), camera)
        else:
            reply = Reply(self.prompts.list_actions() if turn.called else self.prompts.no_action)
        if not fits(reply):
            return self._force("tokens")
        self._moves_left -= 1
        self._just_failed = action is None
        if action and reply.camera:
            self.actions.append(action.label)
            self.cameras.append(reply.camera)
        return reply

    def _force(self, reason: StopReason) -> Reply:
        self.stop_reason = reason
        return Reply(self.prompts.force, forces_answer=True)

    def _finish(self, turn: Turn) -> None:
        if turn.answer is None or not is_real_answer(turn.answer):
            self.answer, self.format_error = fallback_answer(self.turns), True
        else:
            self.answer = turn.answer[:MAX_ANSWER_CHARACTERS]
            self.format_error |= not turn.closed_answer or len(turn.answer) >= MAX_ANSWER_CHARACTERS
