"""The judge that a config asks for."""

from contextlib import AbstractContextManager, closing

from act3d_jax.runtime.schema import JudgeSettings
from act3d_jax.scoring.judge import Judge, RuleJudge


def open_judge(settings: JudgeSettings) -> AbstractContextManager[Judge]:
    """An endpoint that does not answer is an error here; the rule never stands in for it."""
    if settings.kind == "rule":
        return closing(RuleJudge())
    from act3d_jax.scoring.endpoint_judge import EndpointJudge

    judge = EndpointJudge(settings.url, settings.model, settings.concurrency, settings.timeout)
    try:
        judge.check()
    except BaseException:
        judge.close()
        raise
    return closing(judge)
