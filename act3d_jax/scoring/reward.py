"""The paper's reward."""

from concurrent.futures import Future
from typing import NamedTuple

from act3d_jax.episode.records import Question
from act3d_jax.episode.rules import Episode
from act3d_jax.scoring.judge import Case, Judge
from act3d_jax.scoring.matching import exact_match


class RewardTerms(NamedTuple):
    """Weights, or an episode's weighted terms; the reward is their sum."""

    judge: float
    exact: float
    interaction: float
    format: float


def ask_judge(judge: Judge, question: Question, answer: str) -> Future[bool]:
    if answer:
        return judge.submit(Case(question.text, question.answers, answer))
    wrong: Future[bool] = Future()
    wrong.set_result(False)
    return wrong


def reward_terms(episode: Episode, correct: bool, weights: RewardTerms) -> RewardTerms:
    credit = episode.max_moves if episode.grounded else len(episode.actions)
    return RewardTerms(
        judge=weights.judge * correct,
        exact=weights.exact * exact_match(episode.answer, episode.question.answers),
        interaction=weights.interaction * correct * credit,
        format=-weights.format * episode.format_error,
    )
