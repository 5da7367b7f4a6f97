"""Writes a checkpoint as a Hugging Face folder that is a drop-in for the base model."""

from collections.abc import Sequence

from act3d_jax.runtime.cli import CHECKPOINT_HELP, make_parser, run_command
from act3d_jax.runtime.files import as_path, require_empty
from act3d_jax.runtime.schema import DataSettings


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser("export", __doc__, "--checkpoint=runs/grpo_mixed --output=act3d-9b")
    parser.add_argument("--checkpoint", required=True, help=CHECKPOINT_HELP)
    parser.add_argument("--output", required=True, help="a new or empty folder")
    flags = parser.parse_args(arguments)
    output = as_path(flags.output)
    require_empty(output)

    import jax

    # Nothing is computed, so the weights stay off the accelerators, which a run may be using.
    jax.config.update("jax_platforms", "cpu")

    from act3d_jax.episode.chat import load_tokenizer, stop_ids
    from act3d_jax.learning.checkpoints import Checkpoint

    checkpoint = Checkpoint.find(flags.checkpoint, DataSettings().cache)
    checkpoint.export(output, stop_ids(load_tokenizer(checkpoint.files)))
    print(f"Exported {checkpoint.step or checkpoint.files} to {output}")


if __name__ == "__main__":
    run_command(main)
