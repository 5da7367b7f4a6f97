"""The one training loop, for both stages. A stage resumes from its newest checkpoint."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from time import perf_counter
from typing import Any

from act3d_jax.episode.records import Question
from act3d_jax.errors import Preempted
from act3d_jax.learning.learner import Learner
from act3d_jax.learning.metrics import metrics_log
from act3d_jax.learning.store import OPTIMIZER, WEIGHTS, Saver
from act3d_jax.model.tuning import trained
from act3d_jax.rollout.arena import Arena
from act3d_jax.rollout.evaluation import validate
from act3d_jax.runtime import hosts
from act3d_jax.runtime.cluster import PreemptionWatch
from act3d_jax.runtime.hardware import peak_memory
from act3d_jax.runtime.workdir import Workdir


def train_stage(
    stage: str,
    steps: range,
    results: Iterator[dict[str, float]],
    learner: Learner,
    reference: Any,
    arena: Arena,
    validation: Sequence[Question],
    run: Workdir,
) -> None:
    """`results` takes the learner through `steps`, yielding each one's figures.

    Data and randomness depend on a step's number alone, so only weights and optimizer state are saved.
    """
    settings = arena.config.checkpoint
    validate_every = getattr(arena.config, stage).validate_every if validation else 0
    validated = range(0, steps.stop, validate_every) if validate_every else ()
    with ExitStack() as stack:
        preemption = stack.enter_context(PreemptionWatch())
        saver = stack.enter_context(Saver(run.checkpoints / stage, settings.keep))
        log = hosts.together(
            lambda: (
                hosts.is_first()
                and stack.enter_context(metrics_log(run.path, stage, steps[0] - 1, steps[-1]))
            )
        )
        start = saved_at = perf_counter()
        for step, figures in zip(steps, results, strict=True):
            seconds, accuracy = perf_counter() - start, None
            figures |= {"seconds": seconds, "tokens_per_second": figures["tokens"] / seconds}
            if step in validated:
                accuracy = validate(arena, learner.model, validation, (learner.optimizer_state, reference))
                figures["validation_accuracy"] = accuracy
            figures |= peak_memory()
            start = perf_counter()
            if log:
                log(step, figures)

            # Now, if another step like this one would end too late. Host 0's clock decides.
            late = hosts.gather(start - saved_at + seconds > 60 * settings.minutes)[0]
            preempted = preemption.noticed()
            # A validation may take long, and its step is saved only after it, with its score.
            due = step % settings.every == 0 or step == steps[-1] or step + 1 in validated
            if due or step in validated or late or preempted:
                if log:
                    log.flush()
                saved_at = perf_counter()
                saver.save(
                    step, {WEIGHTS: trained(learner.model), OPTIMIZER: learner.optimizer_state}, accuracy
                )
            if preempted:
                raise Preempted(f"Preempted. Saved {stage} step {step}; the same command resumes from it.")
