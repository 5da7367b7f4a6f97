"""Generated answers and the teacher's claims, checked against rendered pixels."""

import random
from collections import Counter
from dataclasses import replace
from itertools import chain

import numpy as np

from act3d_jax import Renderer, load_scene
from act3d_jax.data.procedural import write_eval_rooms, write_training_rooms
from act3d_jax.teaching.geometric import teach
from act3d_jax.teaching.questions import make_tasks
from act3d_jax.world.camera import Lens
from act3d_jax.world.rooms import COLOURS, make_room


def test_the_teachers_last_view_shows_the_piece_in_the_answers_colour(tmp_path):
    rng, renderer = random.Random(0), Renderer(Lens(64, 48))
    palette = np.array(list(COLOURS.values()))[:, None] * np.array([1, 0.85, 0.72])[:, None]

    def scene(room):
        room.save(tmp_path / "room.ply")
        return load_scene(tmp_path / "room.ply")

    for room in [make_room(rng) for _ in range(40)]:
        furnished = scene(room)
        for task in make_tasks(room, "room", "", rng)[0]:
            trajectory, camera = teach(task, room), room.start
            for step in trajectory.steps:
                camera = camera.move(step.action)
            without = scene(
                replace(room, pieces=tuple(piece for piece in room.pieces if piece.kind != task.kind))
            )
            frame = renderer.render(furnished, camera)
            pixels = frame[(frame != renderer.render(without, camera)).any(axis=-1)]
            assert len(pixels) >= 20
            nearest = np.abs(palette - np.median(pixels, axis=0)).sum(axis=-1).min(axis=-1).argmin()
            assert list(COLOURS)[nearest] == trajectory.answer
            assert f"{trajectory.answer} {task.kind}" in trajectory.thought


def test_answers_are_balanced_and_most_need_a_move():
    rng, answers, moved = random.Random(1), Counter(), []
    for room in [make_room(rng) for _ in range(300)]:
        for task in chain(*make_tasks(room, "room", "", rng)):
            trajectory = teach(task, room)
            assert (trajectory.answer == "no") == all(piece.kind != task.kind for piece in room.pieces)
            answers[trajectory.answer] += 1
            moved.append(bool(trajectory.steps))
    assert answers["yes"] == answers["no"]
    assert max(answers[colour] for colour in COLOURS) < 1.3 * min(answers[colour] for colour in COLOURS)
    assert np.mean(moved) > 0.8


def test_rooms_follow_the_seed_and_evaluation_has_its_own(tmp_path):
    def meshes(file):
        return {mesh.read_bytes() for mesh in file.parent.glob("rooms/*.ply")}

    training = meshes(write_training_rooms(tmp_path / "a", 0, 10)[0])
    assert len(training) == 10
    assert training == meshes(write_training_rooms(tmp_path / "b", 0, 10)[0])
    assert not training & (
        meshes(write_eval_rooms(tmp_path, 0, 10)) | meshes(write_training_rooms(tmp_path, 1, 10)[0])
    )
