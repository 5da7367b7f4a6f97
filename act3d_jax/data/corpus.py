"""The records that a config trains and evaluates on."""

from __future__ import annotations

import hashlib
import logging
import posixpath
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from act3d_jax.data.meshes import require_meshes
from act3d_jax.data.procedural import write_eval_rooms, write_training_rooms
from act3d_jax.data.readers import read_questions, read_trajectories
from act3d_jax.episode.records import Question, Trajectory
from act3d_jax.errors import Act3dError
from act3d_jax.runtime.files import AnyPath, existing_files, is_remote, locate
from act3d_jax.runtime.schema import Config
from act3d_jax.runtime.workdir import validated_stages

HELD_OUT_QUESTIONS, HELD_OUT_SHARE = 500, 0.1

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    sft: list[Trajectory]
    grpo: list[Question]
    eval: list[Question]
    # From training scenes that are held out. They pick the best checkpoint, which a benchmark must not.
    validation: list[Question] = field(default_factory=list)

    def all_questions(self) -> list[Question]:
        return [*(trajectory.question for trajectory in self.sft), *self.grpo, *self.eval, *self.validation]


def load_corpus(config: Config) -> Corpus:
    root = _data_root(config, config.workdir)
    use_sft, use_grpo = config.sft.steps != 0, config.grpo.steps != 0
    sft_file, grpo_file = locate(config.data.sft, root), locate(config.data.grpo, root)
    eval_file = _eval_file(config, root)
    if config.procedural.rooms:
        files = write_training_rooms(root, config.seed, config.procedural.rooms, config.procedural.route)
        sft_file, grpo_file = map(str, files)
    read_grpo = use_grpo or not eval_file
    _require_files(
        {
            "data.sft": sft_file if use_sft else None,
            "data.grpo": grpo_file if read_grpo else None,
            "eval.questions": eval_file,
        }
    )

    sft = read_trajectories(sft_file, root, config.data.source) if use_sft else []
    grpo = read_questions(grpo_file, root, config.data.source) if read_grpo else []
    validates = bool(validated_stages(config.model_dump()))
    if eval_file:
        reported = read_questions(eval_file, root)
        held_out = _hold_out(_apart_from(reported, grpo or _questions_of(sft))) if validates else []
    else:
        reported = held_out = _hold_out(grpo)
    grpo = grpo if use_grpo else []

    scenes = {question.mesh_path for question in held_out}
    kept_sft = [trajectory for trajectory in sft if trajectory.question.mesh_path not in scenes]
    kept_grpo = _apart_from(held_out, grpo)
    if scenes and bool(kept_sft) == use_sft and bool(kept_grpo) == use_grpo:
        logger.info("Holding %d scene(s) with %d questions out of training.", len(scenes), len(held_out))
        sft, grpo = kept_sft, kept_grpo
    elif not eval_file:
        raise Act3dError("Holding out a scene for evaluation leaves none to train on. Set eval.questions.")
    elif validates:
        logger.warning("No training scene can be held out, so there is no validation and no best checkpoint.")
        held_out = []

    limit = config.eval.limit
    validation = _at_most(held_out, min(limit or HELD_OUT_QUESTIONS, HELD_OUT_QUESTIONS)) if validates else []
    corpus = Corpus(sft, grpo, _at_most(reported, limit), validation)
    require_meshes(corpus.all_questions())
    logger.info(
        "%d trajectories, %d GRPO questions, %d for evaluation, %d for validation.",
        *map(len, (sft, grpo, corpus.eval, validation)),
    )
    return corpus


def load_eval_questions(config: Config, file: AnyPath | None, scratch: AnyPath) -> list[Question]:
    """Those in `file`, else the ones that training with this config evaluates on."""
    root = _data_root(config, scratch)
    if file := file or _eval_file(config, root):
        return _at_most(read_questions(file, root), config.eval.limit)
    _require_files({"data.grpo": (file := locate(config.data.grpo, root))})
    return _at_most(_hold_out(read_questions(file, root, config.data.source)), config.eval.limit)


def _data_root(config: Config, workdir: AnyPath) -> str:
    root = locate(config.data.root) if config.data.root else locate("data", workdir)
    return root if is_remote(root) else str(Path(root).resolve())


def _eval_file(config: Config, root: str) -> str | None:
    if config.eval.questions:
        return locate(config.eval.questions, root)
    if config.procedural.rooms:
        return str(write_eval_rooms(root, config.seed, config.procedural.eval_rooms))
    return None


def _require_files(files: dict[str, str | None]) -> None:
    present = existing_files(filter(None, files.values()))
    if missing := [f"{path} ({setting})" for setting, path in files.items() if path and path not in present]:
        raise Act3dError(f"Missing data: {', '.join(missing)}. Set data.root; docs/data.md gives the layout.")


def _questions_of(trajectories: Sequence[Trajectory]) -> list[Question]:
    """Several trajectories may answer one question."""
    return list({trajectory.question.qid: trajectory.question for trajectory in trajectories}.values())


def _apart_from(others: Sequence[Question], questions: Sequence[Question]) -> list[Question]:
    """The questions about scenes that none of `others` is about."""
    scenes = {question.mesh_path for question in others}
    return [question for question in questions if question.mesh_path not in scenes]


def _at_most(questions: Sequence[Question], limit: int | None) -> list[Question]:
    """A fixed random choice, in file order: the first rows of a file often share a few scenes."""
    chosen = random.Random(0).sample(range(len(questions)), min(limit or len(questions), len(questions)))
    return [questions[number] for number in sorted(chosen)]


def _hold_out(questions: Sequence[Question]) -> list[Question]:
    """Whole scenes, chosen by name alone, so that every seed and machine holds out the same ones."""
    counts = Counter(question.mesh_path for question in questions)
    wanted, scenes = min(HELD_OUT_QUESTIONS, HELD_OUT_SHARE * len(questions)), set()
    for scene in sorted(counts, key=lambda path: hashlib.sha256(posixpath.basename(path).encode()).digest()):
        if wanted <= 0:
            break
        scenes.add(scene)
        wanted -= counts[scene]
    return [question for question in questions if question.mesh_path in scenes]
