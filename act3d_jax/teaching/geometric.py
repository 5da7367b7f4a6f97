"""A teacher that knows the room, and goes straight to the piece in question."""

import math

from act3d_jax.episode.records import Step, Trajectory
from act3d_jax.teaching.questions import Task
from act3d_jax.world.actions import Action
from act3d_jax.world.camera import Camera, Lens
from act3d_jax.world.rooms import HEIGHT, Piece, Room

HALF_VIEW = math.atan(Lens().width / 2 / Lens().focal)
# These are the widest turns that leave no gap between views.
LEFT, RIGHT, UPSTAIRS = Action("turn_left", 2), Action("turn_right", 2), Action("up", 4)
WHOLE_TOUR = (LEFT, LEFT, UPSTAIRS, RIGHT, RIGHT)


def teach(task: Task, room: Room, max_moves: int | None = None, direct: bool = True) -> Trajectory:
    """Each thought says what is in view, and what that means for the piece.

    An absent piece takes the whole tour. Unless `direct`, so does any piece, until it comes into view.
    """
    camera, steps = room.start, []
    route = iter((UPSTAIRS, LEFT, LEFT) if direct and task.target and task.target.storey else WHOLE_TOUR)
    while True:
        in_view = _in_view(room, camera)
        seen = " and ".join(f"a {piece.colour} {piece.kind}" for piece in in_view) or "nothing"
        finding = task.target.colour if task.target and task.target in in_view else "not here"
        thought = f"I see {seen}. The {task.kind} is {finding}."
        if task.target in in_view or not (action := next(route, None)):
            return Trajectory(task.question, tuple(steps), thought, task.question.answers[0], max_moves)
        steps.append(Step(thought, action.label))
        camera = camera.move(action.name, action.steps)


def _in_view(room: Room, camera: Camera) -> list[Piece]:
    """The pieces whose middle is in the frame, from left to right."""
    (x, y, z), (at_x, at_y, _) = camera.eye, camera.at

    def to_the_right(piece: Piece) -> float:
        angle = math.atan2(at_y - y, at_x - x) - math.atan2(piece.box[1] - y, piece.box[0] - x)
        return math.remainder(angle, math.tau)

    nearby = (piece for piece in room.pieces if piece.storey == z // HEIGHT)
    return sorted((piece for piece in nearby if abs(to_the_right(piece)) < HALF_VIEW), key=to_the_right)
