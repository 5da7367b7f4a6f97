"""Scores a checkpoint on a set of questions, or scores answers that were made elsewhere."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from act3d_jax.errors import Act3dError
from act3d_jax.runtime.cli import CHECKPOINT_HELP, make_parser, parse_with_config, run_command
from act3d_jax.runtime.files import write_json
from act3d_jax.runtime.schema import Config


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser(
        "evaluate", __doc__, "--config=quickstart --checkpoint=runs/quickstart --output=scores"
    )
    parser.add_argument("--checkpoint", help=CHECKPOINT_HELP)
    parser.add_argument(
        "--predictions", type=Path, help="JSONL rows of qid and answer, to score without a model"
    )
    parser.add_argument(
        "--output", required=True, type=Path, help="the folder for episodes.jsonl and scores.json"
    )
    parser.add_argument(
        "--questions", type=Path, help="JSONL or Parquet (default: the config's evaluation set)"
    )
    parser.add_argument("--save_frames", action="store_true", help="save every view as a PNG")
    flags, config = parse_with_config(parser, arguments)
    if not (flags.checkpoint or flags.predictions):
        parser.error("give --checkpoint or --predictions")
    print(json.dumps(_evaluate(flags, config), indent=2))


def _evaluate(flags: Any, config: Config) -> dict[str, Any]:
    # Imported here, so that --help and a misspelt setting answer at once.
    from act3d_jax.data.corpus import load_eval_questions
    from act3d_jax.data.meshes import require_meshes
    from act3d_jax.data.predictions import read_predictions
    from act3d_jax.scoring.choice import open_judge
    from act3d_jax.scoring.scores import SCORES, score_answers

    output = flags.output.expanduser()
    if (output / SCORES).exists():
        raise Act3dError(f"{output} already holds an evaluation. Choose another --output, or delete it.")
    questions = load_eval_questions(config, flags.questions, scratch=output)
    if flags.predictions:
        answers = read_predictions(flags.predictions, questions)
        with open_judge(config.judge) as judge:
            scores = score_answers(questions, answers, judge)
        output.mkdir(parents=True, exist_ok=True)
        write_json(output / SCORES, scores)
        return scores

    from act3d_jax.learning.checkpoints import Checkpoint
    from act3d_jax.rollout.arena import open_arena
    from act3d_jax.rollout.evaluation import evaluate
    from act3d_jax.runtime.mesh import make_mesh

    require_meshes(questions)
    mesh = make_mesh(config.mesh.fsdp, config.mesh.tensor)
    with open_judge(config.judge) as judge:
        checkpoint = Checkpoint.find(flags.checkpoint)
        with open_arena(config, checkpoint.files, judge, mesh) as arena:
            arena.check_prompts(questions)
            return evaluate(
                arena, checkpoint.load(config.model, mesh), questions, output, save_frames=flags.save_frames
            )


if __name__ == "__main__":
    run_command(main)
