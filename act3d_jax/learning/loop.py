"""The one training loop, for both stages. A stage resumes from its newest checkpoint."""

from collections.abc import Callable, Iterator
from time import perf_counter

from act3d_jax.learning.checkpoints import OPTIMIZER, Checkpoint, Saver, restore
from act3d_jax.learning.learner import Learner
from act3d_jax.learning.metrics import metrics_log
from act3d_jax.learning.packing import Packer
from act3d_jax.rollout.arena import Arena
from act3d_jax.runtime.mesh import batch_shards
from act3d_jax.runtime.workdir import Workdir

# Takes the learner through some steps, yielding each one's figures. Data and randomness depend on the
# step's number alone, so weights and optimizer state are all that a checkpoint needs.
type Steps = Callable[[Learner, Packer, range], Iterator[dict[str, float]]]


def train_stage(
    stage: str, run_steps: Steps, total: int, initial: Checkpoint, arena: Arena, run: Workdir
) -> None:
    config, environment, mesh = arena.config, arena.environment, arena.mesh
    settings, temperature, context = {
        "sft": (config.sft, 1.0, config.env.context),
        "grpo": (config.grpo, config.grpo.temperature, config.grpo_context),
    }[stage]
    image = environment.chat.image
    rows = config.packing.rows * batch_shards(mesh)
    packer = Packer(rows, config.packing.row_tokens, context, image, environment.observation_tokens())

    done, saved = run.last_step(stage), run.last_checkpoint(stage)
    model = (Checkpoint(run.template, saved) if saved else initial).load(config.model, mesh)
    learner = Learner(model, settings, arena.distribution(temperature), image, mesh)
    if saved:
        learner.optimizer_state = restore(saved / OPTIMIZER, learner.optimizer_state, mesh)

    steps = range(done + 1, total + 1)
    with (
        Saver(run.checkpoints / stage, config.checkpoint.keep) as saver,
        metrics_log(run.path, stage, done, total) as log,
    ):
        start = perf_counter()
        for step, figures in zip(steps, run_steps(learner, packer, steps), strict=True):
            seconds = perf_counter() - start
            start = perf_counter()
            log(step, figures | {"seconds": seconds, "tokens_per_second": figures["tokens"] / seconds})
            if step % config.checkpoint.every == 0 or step == total:
                saver.save(step, learner.model, learner.optimizer_state)
