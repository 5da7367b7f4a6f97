"""Trains a policy: SFT, then GRPO, evaluation and export. Running it again resumes."""

from collections.abc import Sequence
from contextlib import ExitStack

from act3d_jax.errors import Act3dError, SharedError
from act3d_jax.runtime.cli import make_parser, parse_with_config, run_command
from act3d_jax.runtime.schema import Config


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser("train", __doc__, "--config=configs/grpo_mixed.py --config.data.root=/data/act3d")
    parser.add_argument("--workdir", help="the run's folder (default: the config's)")
    train(parse_with_config(parser, arguments)[1])


def train(config: Config) -> None:
    # Imported here, so that --help and a misspelt setting answer at once.
    from act3d_jax.data.corpus import load_corpus
    from act3d_jax.learning import preflight
    from act3d_jax.learning.recipe import Recipe
    from act3d_jax.learning.startup import find_base, lay_out
    from act3d_jax.rollout.arena import open_arena
    from act3d_jax.runtime import hosts
    from act3d_jax.runtime.cluster import join_cluster
    from act3d_jax.runtime.workdir import Workdir
    from act3d_jax.scoring.choice import open_judge

    join_cluster()
    run = Workdir(config.workdir)
    with ExitStack() as stack:
        hosts.on_first(lambda: stack.enter_context(run.locked()))
        hosts.on_first(lambda: run.check_config(config))
        preflight.check_shared(run.path, "--workdir")
        # Both are tried before the model, which may be a long download, and reported together.
        problems = []
        try:
            judge = hosts.together(lambda: stack.enter_context(open_judge(config.judge)))
        except Act3dError as error:
            problems.append(str(error))
        try:
            corpus = hosts.first_then_others(lambda: load_corpus(config))
        except Act3dError as error:
            problems.append(str(error))
        if problems:
            raise SharedError("\n".join(problems))

        files = find_base(config, run, weights=False).files
        like, mesh = lay_out(config, files, training=True)
        arena = hosts.together(lambda: stack.enter_context(open_arena(config, files, judge, mesh)))
        hosts.on_first(lambda: arena.check_prompts(corpus.all_questions()))
        preflight.check_rendering(arena, corpus.all_questions()[0])
        preflight.check_rollout(like.architecture, mesh, config.rollout.driver)
        Recipe(arena, corpus, like, find_base(config, run, weights=True), run).run()


if __name__ == "__main__":
    run_command(main)
