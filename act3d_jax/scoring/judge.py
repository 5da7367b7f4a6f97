"""What a judge is, and the one that needs no server."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from act3d_jax.scoring.matching import exact_match


@dataclass(frozen=True)
class Case:
    """An answer to judge, with its question and every annotated answer."""

    question: str
    truths: tuple[str, ...]
    answer: str


class Judge(Protocol):
    def submit(self, case: Case) -> Future[bool]:
        """Starts judging, from any thread, without blocking. A failure is an Act3dError in the future."""
        ...

    def close(self) -> None:
        """Drops unfinished work and frees the judge's threads and connections."""
        ...


class RuleJudge:
    """Passes an answer that is an exact match."""

    def submit(self, case: Case) -> Future[bool]:
        verdict: Future[bool] = Future()
        verdict.set_result(exact_match(case.answer, case.truths))
        return verdict

    def close(self) -> None:
        """There is nothing to free."""
