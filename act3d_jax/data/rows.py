"""Our JSONL rows: their checks, and the way to and from records."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    ValidationError,
    model_validator,
)

from act3d_jax.data.files import Row
from act3d_jax.episode.records import Question, Step, Trajectory
from act3d_jax.world.actions import parse_action
from act3d_jax.world.camera import Bounds, Camera


def _decode_list(value: Any) -> Any:
    """The release, and spreadsheets, hold lists as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]"):
        try:
            return json.loads(value)
        except json.JSONDecodeError:
            raise ValueError("looks like a list but is not valid JSON") from None
    return value


def _one_or_many(value: Any) -> Any:
    value = _decode_list(value)
    if value == "":
        return []
    return value if isinstance(value, list | tuple) else [value]


type Text = Annotated[str, Field(min_length=1)]
type Answers = Annotated[tuple[Text, ...], BeforeValidator(_one_or_many)]
type Point = Annotated[tuple[float, float, float], BeforeValidator(_decode_list)]
type Size = Annotated[float, Field(ge=0)]
type Boxes = Annotated[
    tuple[tuple[float, float, float, Size, Size, Size], ...], BeforeValidator(_one_or_many)
]


class CheckedRow(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True, allow_inf_nan=False)


class QuestionRow(CheckedRow):
    qid: Text
    question: Text
    answers: Annotated[Answers, Field(min_length=1)]
    mesh_path: Text
    start_eye: Point | None = None
    start_at: Point | None = None
    bounds_min: Point | None = None
    bounds_max: Point | None = None
    answer_boxes: Boxes = ()
    source: str = ""

    @model_validator(mode="after")
    def _check_geometry(self) -> Self:
        if (self.start_eye is None) != (self.start_at is None):
            raise ValueError("give both start_eye and start_at, or neither")
        if (self.bounds_min is None) != (self.bounds_max is None):
            raise ValueError("give both bounds_min and bounds_max, or neither")
        if any(low > high for low, high in zip(self.bounds_min or (), self.bounds_max or (), strict=True)):
            raise ValueError("bounds_min lies above bounds_max")
        return self

    def to_question(self, locate: Callable[[str], str]) -> Question:
        return Question(
            qid=self.qid,
            text=self.question,
            answers=self.answers,
            mesh_path=locate(self.mesh_path),
            start=Camera(self.start_eye, self.start_at) if self.start_eye and self.start_at else None,
            bounds=Bounds(self.bounds_min, self.bounds_max) if self.bounds_min and self.bounds_max else None,
            answer_boxes=self.answer_boxes,
            source=self.source,
        )


class StepRow(CheckedRow):
    thought: str
    action: str
    distance: float | None = None

    def to_step(self) -> Step:
        action = parse_action(self.action, self.distance)
        return Step(self.thought, self.action if action is None else action.label)


class TrajectoryRow(QuestionRow):
    steps: tuple[StepRow, ...]
    thought: str
    answer: Text
    max_moves: NonNegativeInt | None = None

    def to_trajectory(self, locate: Callable[[str], str]) -> Trajectory:
        steps = tuple(step.to_step() for step in self.steps)
        return Trajectory(self.to_question(locate), steps, self.thought, self.answer, self.max_moves)


def to_row(record: Question | Trajectory) -> Row:
    """A record as a JSONL row, without the optional fields that it leaves unset."""
    if isinstance(record, Trajectory):
        steps = [{"thought": step.thought, "action": step.action} for step in record.steps]
        row = to_row(record.question) | {"steps": steps, "thought": record.thought, "answer": record.answer}
        return row if record.max_moves is None else row | {"max_moves": record.max_moves}
    row: Row = {
        "qid": record.qid,
        "question": record.text,
        "answers": record.answers,
        "mesh_path": record.mesh_path,
    }
    if record.start:
        row |= {"start_eye": record.start.eye, "start_at": record.start.at}
    if record.bounds:
        row |= {"bounds_min": record.bounds.low, "bounds_max": record.bounds.high}
    if record.answer_boxes:
        row["answer_boxes"] = record.answer_boxes
    if record.source:
        row["source"] = record.source
    return row


def describe_problems(error: ValidationError) -> str:
    problems = []
    for problem in error.errors():
        field = ".".join(map(str, problem["loc"]))
        reason = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "missing":
            problems.append(f"{field} is missing")
        elif problem["type"] in ("string_too_short", "too_short") and not str(problem["input"]).strip("[] "):
            problems.append(f"{field} is empty")
        else:
            problems.append(f"{field} is {reprlib.repr(problem['input'])}: {reason}" if field else reason)
    return "; ".join(problems)
