"""Scores a checkpoint on a set of questions, or scores answers that were made elsewhere."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from act3d_jax.episode.records import Question
from act3d_jax.errors import Act3dError, SharedError
from act3d_jax.runtime.cli import CHECKPOINT_HELP, make_parser, parse_with_config, run_command
from act3d_jax.runtime.files import as_path, exists, write_json
from act3d_jax.runtime.schema import Config


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser(
        "evaluate", __doc__, "--config=quickstart --checkpoint=runs/quickstart --output=scores"
    )
    parser.add_argument("--checkpoint", help=CHECKPOINT_HELP)
    parser.add_argument("--predictions", help="JSONL rows of qid and answer, to score without a model")
    parser.add_argument("--output", required=True, help="the folder for episodes.jsonl and scores.json")
    parser.add_argument("--questions", help="JSONL or Parquet (default: the config's evaluation set)")
    parser.add_argument("--save_frames", action="store_true", help="save every view as a PNG")
    flags, config = parse_with_config(parser, arguments)
    if not (flags.checkpoint or flags.predictions):
        parser.error("give --checkpoint or --predictions")
    if scores := _score_predictions(flags, config) if flags.predictions else _evaluate(flags, config):
        print(json.dumps(scores, indent=2))


def _read_questions(flags: Any, config: Config) -> list[Question]:
    # Imported here, so that --help and a misspelt setting answer at once.
    from act3d_jax.data.corpus import load_eval_questions
    from act3d_jax.scoring.scores import SCORES

    if exists(as_path(flags.output) / SCORES):
        raise Act3dError(
            f"{flags.output} already holds an evaluation. Choose another --output, or delete it."
        )
    return load_eval_questions(config, flags.questions, scratch=flags.output)


def _score_predictions(flags: Any, config: Config) -> dict[str, Any]:
    from act3d_jax.data.predictions import read_predictions
    from act3d_jax.scoring.choice import open_judge
    from act3d_jax.scoring.scores import SCORES, score_answers

    questions = _read_questions(flags, config)
    answers = read_predictions(flags.predictions, questions)
    with open_judge(config.judge) as judge:
        scores = score_answers(questions, answers, judge)
    write_json(as_path(flags.output) / SCORES, scores)
    return scores


def _evaluate(flags: Any, config: Config) -> dict[str, Any] | None:
    """The scores, on host 0."""
    from act3d_jax.data.meshes import require_meshes
    from act3d_jax.learning.checkpoints import Checkpoint
    from act3d_jax.learning.preflight import check_shared
    from act3d_jax.learning.startup import lay_out
    from act3d_jax.rollout.arena import open_arena
    from act3d_jax.rollout.evaluation import evaluate
    from act3d_jax.runtime import hosts
    from act3d_jax.runtime.cluster import join_cluster
    from act3d_jax.scoring.choice import open_judge

    join_cluster()
    questions = hosts.first_then_others(lambda: _read_questions(flags, config))
    hosts.together(lambda: require_meshes(questions))
    if flags.save_frames:
        check_shared(as_path(flags.output), "--output")
    with ExitStack() as stack:
        judge = hosts.together(lambda: stack.enter_context(open_judge(config.judge)))
        checkpoint = hosts.together(lambda: Checkpoint.find(flags.checkpoint, config.data.cache))
        if len(set(hosts.gather(str(checkpoint.step)))) > 1:
            raise SharedError(f"The hosts found different steps in {flags.checkpoint}. Name one step.")
        like, mesh = lay_out(config, checkpoint.files, training=False)
        arena = hosts.together(lambda: stack.enter_context(open_arena(config, checkpoint.files, judge, mesh)))
        hosts.on_first(lambda: arena.check_prompts(questions))
        model, output = checkpoint.load(like, mesh), as_path(flags.output)
        scores = evaluate(arena, model, questions, output, save_frames=flags.save_frames)
    return scores if hosts.is_first() else None


if __name__ == "__main__":
    run_command(main)
