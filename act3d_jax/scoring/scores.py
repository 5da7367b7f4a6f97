"""Mean scores of a set of answers."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from act3d_jax.episode.records import Question
from act3d_jax.scoring.judge import Judge
from act3d_jax.scoring.matching import exact_match, released_match
from act3d_jax.scoring.reward import ask_judge

SCORES = "scores.json"


def summarise(
    questions: Sequence[Question], answers: Sequence[str], verdicts: Sequence[bool]
) -> dict[str, Any]:
    pairs = [(answer, question.answers) for question, answer in zip(questions, answers, strict=True)]
    mean = {
        "exact": fmean(exact_match(*pair) for pair in pairs),
        "released": fmean(released_match(*pair) for pair in pairs),
        "judge": fmean(verdicts),
    }
    return {"questions": len(questions), "mean": mean}


def score_answers(questions: Sequence[Question], answers: Sequence[str], judge: Judge) -> dict[str, Any]:
    verdicts = [
        ask_judge(judge, question, answer) for question, answer in zip(questions, answers, strict=True)
    ]
    return summarise(questions, answers, [verdict.result() for verdict in verdicts])
