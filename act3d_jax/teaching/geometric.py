"""A teacher that knows the room, and takes the shortest way round to the piece in question."""

import math
import random

from act3d_jax.episode.records import Step, Trajectory
from act3d_jax.teaching.questions import Task
from act3d_jax.world.actions import Action
from act3d_jax.world.camera import Camera, Lens
from act3d_jax.world.rooms import Piece, Room

HALF_VIEW = math.atan(Lens().width / 2 / Lens().focal)
# The widest turn that leaves no gap between views, and the turns that then cover the whole room.
TURN_STEPS, FULL_CIRCLE = 2, 5


def teach(task: Task, room: Room, rng: random.Random, max_moves: int | None = None) -> Trajectory:
    """Each thought says what is in view, and what that means for the piece. An absent piece takes a look all round."""
    camera, steps = room.start, []
    left = _bearing(camera, task.target) > 0 if task.target else rng.random() < 0.5
    turn = Action("turn_left" if left else "turn_right", TURN_STEPS)
    while True:
        in_view = sorted(
            (piece for piece in room.pieces if abs(_bearing(camera, piece)) < HALF_VIEW),
            key=lambda piece: -_bearing(camera, piece),
        )
        seen = " and ".join(f"a {piece.colour} {piece.kind}" for piece in in_view) or "nothing"
        finding = task.target.colour if task.target and task.target in in_view else "not here"
        thought = f"I see {seen}. The {task.kind} is {finding}."
        if task.target in in_view or len(steps) == FULL_CIRCLE:
            return Trajectory(task.question, tuple(steps), thought, task.question.answers[0], max_moves)
        steps.append(Step(thought, turn.label))
        camera = camera.move(turn.name, turn.steps)


def _bearing(camera: Camera, piece: Piece) -> float:
    """Radians to the left of the view."""
    (x, y, _), (at_x, at_y, _) = camera.eye, camera.at
    angle = math.atan2(piece.box[1] - y, piece.box[0] - x) - math.atan2(at_y - y, at_x - x)
    return math.remainder(angle, math.tau)
