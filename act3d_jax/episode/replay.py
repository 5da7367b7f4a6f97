"""Teacher trajectories as transcripts. They are played by the rules, so SFT sees what a rollout would."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace

from act3d_jax.episode.chat import ChatFormat, Tokens
from act3d_jax.episode.play import Cue, Environment, Limits, Played, Player, Sample
from act3d_jax.episode.records import Step, Trajectory
from act3d_jax.episode.turns import is_real_thought, write_answer, write_call


def replay(environment: Environment, trajectories: Sequence[Trajectory], limits: Limits) -> list[Played]:
    """Takes turns among the trajectories, so that their frames render side by side."""
    players = []
    for trajectory in trajectories:
        own = limits if trajectory.max_moves is None else replace(limits, moves=trajectory.max_moves)
        players.append(Player(environment.play(trajectory.question, own, grounding=False)))
    steps = [iter(trajectory.steps) for trajectory in trajectories]
    while any(player.need is not None for player in players):
        for player, trajectory, remaining in zip(players, trajectories, steps, strict=True):
            if isinstance(player.need, Future):
                player.give(player.need.result())
            while isinstance(player.need, Cue):
                tokens = _next_turn(environment.chat, trajectory, remaining, player.need)[: player.need.limit]
                player.give(Sample(tokens, [0.0] * len(tokens)))
    for player, trajectory in zip(players, trajectories, strict=True):
        _spare_missing_thought(environment.chat, trajectory, player.result)
    return [player.result for player in players]


def _spare_missing_thought(chat: ChatFormat, trajectory: Trajectory, played: Played) -> None:
    """An answer without a thought is a format error, so of such a turn only the answer is taught."""
    if played.episode.stop_reason == "answer" and not is_real_thought(trajectory.thought):
        body = write_answer(trajectory.answer)
        turn, answer = len(chat.teacher_turn(trajectory.thought, body)), len(chat.forced_turn(body))
        played.transcript.model_mask[-turn:-answer] = [0] * (turn - answer)


def _next_turn(chat: ChatFormat, trajectory: Trajectory, steps: Iterator[Step], cue: Cue) -> Tokens:
    if cue.forces_answer:
        return chat.forced_turn(write_answer(trajectory.answer))
    if step := next(steps, None):
        return chat.teacher_turn(step.thought, write_call(step.action))
    return chat.teacher_turn(trajectory.thought, write_answer(trajectory.answer))
