"""Evaluation: one episode per question on the training rollout, written out with its scores."""

import io
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import batched
from typing import Any

import jax
from etils import epath
from PIL import Image
from tqdm import tqdm

from act3d_jax.episode.play import Limits, Played
from act3d_jax.episode.records import Question
from act3d_jax.model.qwen import Qwen35
from act3d_jax.rollout.arena import Arena, Judged, behaviour
from act3d_jax.runtime import hosts
from act3d_jax.runtime.files import write_atomically, write_json
from act3d_jax.scoring.scores import SCORES, summarise

EPISODES = "episodes.jsonl"
_ROWS_PER_MESSAGE = 256


def evaluate(
    arena: Arena,
    model: Qwen35,
    questions: Sequence[Question],
    output: epath.Path,
    *,
    may_move: bool = True,
    save_frames: bool = False,
) -> dict[str, Any]:
    frame_paths: dict[int, list[str]] = {}

    def save(number: int, played: Played) -> None:
        paths = frame_paths[number] = []
        for view, frame in enumerate(played.transcript.frames if save_frames else ()):
            paths.append(f"frames/{number:05}_{view:02}.png")
            Image.fromarray(frame).save(png := io.BytesIO(), "PNG", compress_level=1)
            write_atomically(output / paths[-1], png.getvalue())

    limits = arena.limits if may_move else replace(arena.limits, moves=0)
    judged = _play_all(arena, model, questions, limits, f"evaluate {output.name}", save)
    sampling = {
        "temperature": arena.config.eval.temperature or 1.0,
        "greedy": not arena.config.eval.temperature,
        "banned_ids": arena.environment.chat.banned_ids,
    }
    lines = []
    for numbers in batched(range(len(questions)), _ROWS_PER_MESSAGE):
        rows = {n: _row(judged[n]) | sampling | {"frames": frame_paths[n]} for n in numbers if n in judged}
        lines += hosts.merge({number: json.dumps(row) + "\n" for number, row in rows.items()})
    outcomes = hosts.merge({number: (one.episode.answer, one.correct) for number, one in judged.items()})
    scores = summarise(questions, *zip(*outcomes, strict=True)) | behaviour(judged.values())
    hosts.on_first(lambda: write_atomically(output / EPISODES, "".join(lines)))
    hosts.on_first(lambda: write_json(output / SCORES, scores))
    return scores


def validate(arena: Arena, model: Qwen35, questions: Sequence[Question], beside: Any) -> float:
    """The judged accuracy, in the middle of training."""
    judged = _play_all(arena, model, questions, arena.limits, "validate", lambda *_: None, beside)
    return behaviour(judged.values())["accuracy"]


def _play_all(
    arena: Arena,
    model: Qwen35,
    questions: Sequence[Question],
    limits: Limits,
    title: str,
    on_finish: Callable[[int, Played], None],
    beside: Any = (),
) -> dict[int, Judged]:
    own = {number: questions[number] for number in arena.shards.share(len(questions))}
    with tqdm(total=len(own), desc=title, unit="question", disable=not hosts.is_first()) as progress:

        def release_frames(number: int, played: Played) -> None:
            on_finish(number, played)
            played.transcript.frames.clear()
            progress.update()

        # Training steps count from one, so zero is evaluation's own stream.
        key = jax.random.fold_in(jax.random.key(arena.config.seed), 0)
        return arena.play(model, own, limits, arena.config.eval.temperature, key, release_frames, beside)[0]


def _row(judged: Judged) -> dict[str, Any]:
    episode, transcript, correct = judged
    return {
        "qid": episode.question.qid,
        "question": episode.question.text,
        "answers": episode.question.answers,
        "answer": episode.answer,
        "correct": correct,
        "stop_reason": episode.stop_reason,
        "format_error": episode.format_error,
        "grounded": episode.grounded,
        "actions": episode.actions,
        "poses": [{"eye": camera.eye, "at": camera.at} for camera in episode.cameras],
        "turns": episode.turns,
        "token_ids": transcript.token_ids,
        "model_mask": transcript.model_mask,
        "logprobs": transcript.logprobs,
    }
