"""Trains a policy: SFT, then GRPO, evaluation and export. Running it again resumes."""

from collections.abc import Sequence
from contextlib import ExitStack

from act3d_jax.errors import Act3dError
from act3d_jax.runtime.cli import make_parser, parse_with_config, run_command
from act3d_jax.runtime.schema import Config
from act3d_jax.runtime.workdir import Workdir


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser("train", __doc__, "--config=configs/grpo_mixed.py --config.data.root=/data/act3d")
    parser.add_argument("--workdir", help="the run's folder (default: the config's)")
    train(parse_with_config(parser, arguments)[1])


def train(config: Config) -> None:
    # Imported here, so that --help and a misspelt setting answer at once.
    from act3d_jax.data.corpus import load_corpus
    from act3d_jax.learning.checkpoints import Checkpoint
    from act3d_jax.learning.recipe import run_recipe
    from act3d_jax.learning.scratch_model import write_scratch_model
    from act3d_jax.rollout.arena import make_prompts, open_arena
    from act3d_jax.runtime.mesh import make_mesh
    from act3d_jax.scoring.choice import open_judge

    run, prompts = Workdir(config.workdir), make_prompts(config)
    mesh = make_mesh(config.mesh.fsdp, config.mesh.tensor)
    with run.locked(), ExitStack() as stack:
        run.check_config(config)
        # Both are tried before the model, which may be a long download, and reported together.
        problems = []
        try:
            judge = stack.enter_context(open_judge(config.judge))
        except Act3dError as error:
            problems.append(str(error))
        try:
            corpus = load_corpus(config)
        except Act3dError as error:
            problems.append(str(error))
        if problems:
            raise Act3dError("\n".join(problems))

        if run.last_step("sft"):  # From here on, the run holds all that it needs of the base model.
            base = Checkpoint(run.template, run.last_checkpoint("sft"))
        elif config.model.path:
            base = Checkpoint.find(config.model.path)
        else:
            base = Checkpoint(write_scratch_model(run.path / "data", config.seed, prompts))
        run_recipe(stack.enter_context(open_arena(config, base.files, judge, mesh)), corpus, base, run)


if __name__ == "__main__":
    run_command(main)
