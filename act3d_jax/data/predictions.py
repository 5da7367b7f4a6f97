"""Answers that were made elsewhere, matched to their questions."""

from collections.abc import Sequence

from pydantic import ValidationError

from act3d_jax.data.files import read_rows
from act3d_jax.data.rows import CheckedRow, describe_problems
from act3d_jax.episode.records import Question
from act3d_jax.errors import Act3dError
from act3d_jax.runtime.files import AnyPath, locate


class PredictionRow(CheckedRow):
    qid: str
    answer: str


def read_predictions(path: AnyPath, questions: Sequence[Question]) -> list[str]:
    """One answer for each question. Rows about other questions are not scored."""
    answers: dict[str, str] = {}
    for place, row in read_rows(locate(path)).items():
        try:
            prediction = PredictionRow.model_validate(row)
        except ValidationError as error:
            raise Act3dError(f"{path}, {place}: {describe_problems(error)}.") from None
        if prediction.qid in answers:
            raise Act3dError(f"{path}, {place}: qid {prediction.qid!r} is answered twice.")
        answers[prediction.qid] = prediction.answer
    if missing := [question.qid for question in questions if question.qid not in answers]:
        raise Act3dError(
            f"{path} has no answer to {len(missing)} of {len(questions)} questions, such as {missing[0]!r}. "
            "An empty answer counts as wrong."
        )
    return [answers[question.qid] for question in questions]
