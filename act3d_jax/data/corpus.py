"""The records that a config trains and evaluates on."""

from __future__ import annotations

import hashlib
import logging
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from act3d_jax.data.meshes import require_meshes
from act3d_jax.data.procedural import write_eval_rooms, write_training_rooms
from act3d_jax.data.readers import read_questions, read_trajectories
from act3d_jax.episode.records import Question, Trajectory
from act3d_jax.errors import Act3dError
from act3d_jax.runtime.schema import Config

HELD_OUT_QUESTIONS, HELD_OUT_SHARE = 500, 0.1

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    sft: list[Trajectory]
    grpo: list[Question]
    eval: list[Question]

    def all_questions(self) -> list[Question]:
        return [*(trajectory.question for trajectory in self.sft), *self.grpo, *self.eval]


def data_root(config: Config) -> Path:
    return Path(config.data.root or Path(config.workdir) / "data").expanduser().resolve()


def load_corpus(config: Config, training: bool = True) -> Corpus:
    """Without `training`, only the evaluation questions."""
    root = data_root(config)
    use_sft, use_grpo = training and config.sft.steps != 0, training and config.grpo.steps != 0
    files = {"data.sft": root / config.data.sft, "data.grpo": root / config.data.grpo}
    if config.eval.questions:
        files["eval.questions"] = root / config.eval.questions
    elif config.procedural.rooms:
        files["eval.questions"] = write_eval_rooms(root, config.seed, config.procedural.eval_rooms)
    if config.procedural.rooms and training:
        files["data.sft"], files["data.grpo"] = write_training_rooms(
            root, config.seed, config.procedural.rooms
        )
    if not use_sft:
        del files["data.sft"]
    if not use_grpo and "eval.questions" in files:
        del files["data.grpo"]
    if missing := [f"{path} ({setting})" for setting, path in files.items() if not path.is_file()]:
        raise Act3dError(f"Missing data: {', '.join(missing)}. Set data.root; docs/data.md gives the layout.")

    sft = read_trajectories(files["data.sft"], root) if use_sft else []
    grpo = read_questions(files["data.grpo"], root) if "data.grpo" in files else []
    if source := config.data.source:
        sft = [sft[number] for number in _from_source([trajectory.question for trajectory in sft], source)]
        grpo = [grpo[number] for number in _from_source(grpo, source)]
    if "eval.questions" in files:
        held_out = read_questions(files["eval.questions"], root)
    else:
        scenes = _held_out_scenes(grpo)
        held_out = [question for question in grpo if question.mesh_path in scenes]
        grpo = [question for question in grpo if question.mesh_path not in scenes]
        sft = [trajectory for trajectory in sft if trajectory.question.mesh_path not in scenes]
        logger.info("Holding %d scene(s) with %d questions out of training.", len(scenes), len(held_out))
    if (use_sft and not sft) or (use_grpo and not grpo):
        raise Act3dError("Holding out a scene for evaluation leaves none to train on. Set eval.questions.")

    corpus = Corpus(sft, grpo if use_grpo else [], sample_questions(held_out, config.eval.limit))
    require_meshes(corpus.all_questions())
    logger.info(
        "%d trajectories, %d GRPO questions, %d for evaluation.",
        *map(len, (corpus.sft, corpus.grpo, corpus.eval)),
    )
    return corpus


def sample_questions(questions: Sequence[Question], limit: int | None) -> list[Question]:
    """A fixed random choice, in file order: the first rows of a file often share a few scenes."""
    chosen = random.Random(0).sample(range(len(questions)), min(limit or len(questions), len(questions)))
    return [questions[number] for number in sorted(chosen)]


def _from_source(questions: Sequence[Question], source: str) -> list[int]:
    numbers = [
        number for number, question in enumerate(questions) if source.lower() in question.source.lower()
    ]
    if questions and not numbers:
        found = sorted({question.source for question in questions})
        raise Act3dError(f"No row's source contains data.source={source!r}. The rows have {found}.")
    return numbers


def _held_out_scenes(questions: Sequence[Question]) -> set[str]:
    """Whole scenes, chosen by name alone, so that every seed and machine holds out the same ones."""
    counts = Counter(question.mesh_path for question in questions)
    wanted, scenes = min(HELD_OUT_QUESTIONS, HELD_OUT_SHARE * len(questions)), set()
    for scene in sorted(counts, key=lambda path: hashlib.sha256(Path(path).name.encode()).digest()):
        if wanted <= 0:
            break
        scenes.add(scene)
        wanted -= counts[scene]
    return scenes
