"""Questions and teacher trajectories, stored as structure: no prompt text and no pictures."""

from dataclasses import dataclass

from act3d_jax.world.camera import Bounds, Box, Camera


@dataclass(frozen=True)
class Question:
    qid: str
    text: str
    answers: tuple[str, ...]
    mesh_path: str  # Absolute.
    start: Camera | None = None  # Without one, the start follows from the bounds.
    bounds: Bounds | None = None  # Without them, the mesh's own.
    answer_boxes: tuple[Box, ...] = ()
    source: str = ""  # The dataset that the row came from.


@dataclass(frozen=True)
class Step:
    thought: str
    action: str  # A label such as `turn_left+3`.


@dataclass(frozen=True)
class Trajectory:
    """A teacher's way through a question: its moves, then a last thought and the answer."""

    question: Question
    steps: tuple[Step, ...]
    thought: str
    answer: str
    max_moves: int | None = None  # Set when the teacher was stopped early and made to answer.
