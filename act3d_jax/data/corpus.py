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


def load_corpus(config: Config) -> Corpus:
    root = _data_root(config, Path(config.workdir))
    use_sft, use_grpo = config.sft.steps != 0, config.grpo.steps != 0
    sft_file, grpo_file, eval_file = root / config.data.sft, root / config.data.grpo, _eval_file(config, root)
    if config.procedural.rooms:
        sft_file, grpo_file = write_training_rooms(
            root, config.seed, config.procedural.rooms, config.procedural.route
        )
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
    held_out = read_questions(eval_file, root) if eval_file else _hold_out(grpo)
    if not eval_file:
        scenes = {question.mesh_path for question in held_out}
        grpo = [question for question in grpo if question.mesh_path not in scenes]
        sft = [trajectory for trajectory in sft if trajectory.question.mesh_path not in scenes]
        logger.info("Holding %d scene(s) with %d questions out of training.", len(scenes), len(held_out))
        if (use_sft and not sft) or (use_grpo and not grpo):
            raise Act3dError(
                "Holding out a scene for evaluation leaves none to train on. Set eval.questions."
            )

    corpus = Corpus(sft, grpo if use_grpo else [], _at_most(held_out, config.eval.limit))
    require_meshes(corpus.all_questions())
    logger.info(
        "%d trajectories, %d GRPO questions, %d for evaluation.", len(sft), len(corpus.grpo), len(corpus.eval)
    )
    return corpus


def load_eval_questions(config: Config, file: Path | None, scratch: Path) -> list[Question]:
    """Those in `file`, else the ones that training with this config evaluates on."""
    root = _data_root(config, scratch)
    if file := file or _eval_file(config, root):
        return _at_most(read_questions(file, root), config.eval.limit)
    _require_files({"data.grpo": root / config.data.grpo})
    questions = read_questions(root / config.data.grpo, root, config.data.source)
    return _at_most(_hold_out(questions), config.eval.limit)


def _data_root(config: Config, workdir: Path) -> Path:
    return Path(config.data.root or workdir / "data").expanduser().resolve()


def _eval_file(config: Config, root: Path) -> Path | None:
    if config.eval.questions:
        return root / config.eval.questions
    return (
        write_eval_rooms(root, config.seed, config.procedural.eval_rooms) if config.procedural.rooms else None
    )


def _require_files(files: dict[str, Path | None]) -> None:
    if missing := [f"{path} ({setting})" for setting, path in files.items() if path and not path.is_file()]:
        raise Act3dError(f"Missing data: {', '.join(missing)}. Set data.root; docs/data.md gives the layout.")


def _at_most(questions: Sequence[Question], limit: int | None) -> list[Question]:
    """A fixed random choice, in file order: the first rows of a file often share a few scenes."""
    chosen = random.Random(0).sample(range(len(questions)), min(limit or len(questions), len(questions)))
    return [questions[number] for number in sorted(chosen)]


def _hold_out(questions: Sequence[Question]) -> list[Question]:
    """Whole scenes, chosen by name alone, so that every seed and machine holds out the same ones."""
    counts = Counter(question.mesh_path for question in questions)
    wanted, scenes = min(HELD_OUT_QUESTIONS, HELD_OUT_SHARE * len(questions)), set()
    for scene in sorted(counts, key=lambda path: hashlib.sha256(Path(path).name.encode()).digest()):
        if wanted <= 0:
            break
        scenes.add(scene)
        wanted -= counts[scene]
    return [question for question in questions if question.mesh_path in scenes]
