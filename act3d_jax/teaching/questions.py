"""Colour and existence questions about a procedural room."""

import random
from typing import NamedTuple

from act3d_jax.episode.records import Question
from act3d_jax.world.rooms import FURNITURE, Piece, Room


class Task(NamedTuple):
    question: Question
    kind: str  # Of the piece that is asked about.
    target: Piece | None  # None if the room has no such piece.


def make_tasks(room: Room, name: str, mesh_path: str, rng: random.Random) -> tuple[list[Task], list[Task]]:
    """The colour of every piece; and existence, with as many `yes` as `no`, so that guessing does badly."""

    def task(topic: str, kind: str, text: str, answer: str, target: Piece | None) -> Task:
        boxes = (target.box,) if target else ()
        question = Question(
            f"{name}-{topic}-{kind}", text, (answer,), mesh_path, room.start, room.bounds, boxes, topic
        )
        return Task(question, kind, target)

    present = {piece.kind: piece for piece in room.pieces}
    absent = [kind for kind in FURNITURE if kind not in present]
    colours = [
        task("colour", kind, f"What colour is the {kind}?", piece.colour, piece)
        for kind, piece in present.items()
    ]
    existence = [
        task("existence", kind, f"Is there a {kind}?", "yes" if kind in present else "no", present.get(kind))
        for kind in absent + rng.sample(list(present), len(absent))
    ]
    return colours, existence
