"""Evaluation: one episode per question on the training rollout, written out with its scores."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
from PIL import Image
from tqdm import tqdm

from act3d_jax.episode.play import Played
from act3d_jax.episode.records import Question
from act3d_jax.model.qwen import Qwen35
from act3d_jax.rollout.arena import Arena, Judged, behaviour
from act3d_jax.runtime.files import write_atomically, write_json
from act3d_jax.scoring.scores import SCORES, summarise

EPISODES = "episodes.jsonl"


def evaluate(
    arena: Arena,
    model: Qwen35,
    questions: Sequence[Question],
    output: Path,
    *,
    may_move: bool = True,
    save_frames: bool = False,
) -> dict[str, Any]:
    config = arena.config
    output.mkdir(parents=True, exist_ok=True)
    frame_paths: list[list[str]] = [[] for _ in questions]

    with tqdm(total=len(questions), desc=f"evaluate {output.name}", unit="question") as progress:

        def release_frames(number: int, played: Played) -> None:
            if save_frames:
                (output / "frames").mkdir(exist_ok=True)
                for view, frame in enumerate(played.transcript.frames):
                    frame_paths[number].append(f"frames/{number:05}_{view:02}.png")
                    Image.fromarray(frame).save(output / frame_paths[number][-1], compress_level=1)
            played.transcript.frames.clear()
            progress.update()

        limits = arena.limits if may_move else replace(arena.limits, moves=0)
        # Training steps count from one, so zero is evaluation's own stream.
        key = jax.random.fold_in(jax.random.key(config.seed), 0)
        judged, _ = arena.play(model, questions, limits, config.eval.temperature, key, release_frames)

    sampling = {
        "temperature": config.eval.temperature or 1.0,
        "greedy": not config.eval.temperature,
        "banned_ids": arena.environment.chat.banned_ids,
    }
    rows = (_row(one) | sampling | {"frames": paths} for one, paths in zip(judged, frame_paths, strict=True))
    write_atomically(output / EPISODES, "".join(json.dumps(row) + "\n" for row in rows))
    answers, verdicts = [one.episode.answer for one in judged], [one.correct for one in judged]
    scores = summarise(questions, answers, verdicts) | behaviour(judged)
    write_json(output / SCORES, scores)
    return scores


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
