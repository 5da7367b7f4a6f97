"""Writes procedural rooms with their questions and trajectories, as the files that a user would supply."""

import random
from collections.abc import Iterator
from pathlib import Path

from etils import epath
from tqdm import trange

from act3d_jax.data.readers import write_jsonl
from act3d_jax.runtime.files import AnyPath, as_path, write_once
from act3d_jax.teaching.geometric import teach
from act3d_jax.teaching.questions import Task, make_tasks
from act3d_jax.world.rooms import Room, make_room

QUESTIONS, TRAJECTORIES = "questions.jsonl", "trajectories.jsonl"
# The teacher is sometimes stopped early, or the policy would never have seen a demand for an answer.
STOPPED_SHARE = 0.04


def write_training_rooms(
    root: AnyPath, seed: int, rooms: int, route: str = "direct"
) -> tuple[epath.Path, epath.Path]:
    """The trajectory file and the question file. Rooms that were written before are kept."""

    def fill(folder: Path) -> None:
        rng = random.Random(f"train {seed}")
        trajectories = []
        for room, colours, existence in _rooms(folder, rooms, rng):
            for task in colours + existence:
                max_moves = rng.choice((0, 0, 1, 2)) if rng.random() < STOPPED_SHARE else None
                trajectories.append(teach(task, room, max_moves, direct=route == "direct"))
        write_jsonl(folder / TRAJECTORIES, trajectories)
        write_jsonl(folder / QUESTIONS, (trajectory.question for trajectory in trajectories))

    write_once(target := as_path(root) / f"train-seed{seed}-{rooms}-{route}", fill)
    return target / TRAJECTORIES, target / QUESTIONS


def write_eval_rooms(root: AnyPath, seed: int, rooms: int) -> epath.Path:
    """Other rooms than training's, with one question of each kind."""

    def fill(folder: Path) -> None:
        rng = random.Random(f"eval {seed}")
        questions = [
            rng.choice(tasks).question for _, *kinds in _rooms(folder, rooms, rng) for tasks in kinds
        ]
        write_jsonl(folder / QUESTIONS, questions)

    write_once(target := as_path(root) / f"eval-seed{seed}-{rooms}", fill)
    return target / QUESTIONS


def _rooms(folder: Path, count: int, rng: random.Random) -> Iterator[tuple[Room, list[Task], list[Task]]]:
    (folder / "rooms").mkdir()
    for number in trange(count, desc="build rooms", unit="room"):
        room, path = make_room(rng), folder / "rooms" / f"room{number:05}.ply"
        room.save(path)
        yield room, *make_tasks(room, path.stem, str(path), rng)
