"""Writes a checkpoint as a Hugging Face folder that is a drop-in for the base model."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from act3d_jax.runtime.cli import CHECKPOINT_HELP, make_parser, run_command
from act3d_jax.runtime.files import require_empty
from act3d_jax.runtime.schema import ModelSettings


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser("export", __doc__, "--checkpoint=runs/grpo_mixed --output=act3d-9b")
    parser.add_argument("--checkpoint", required=True, help=CHECKPOINT_HELP)
    parser.add_argument("--output", required=True, type=Path, help="a new or empty folder")
    flags = parser.parse_args(arguments)
    output = flags.output.expanduser()
    require_empty(output)

    import jax

    # Nothing is computed, so the weights stay off the accelerators, which a run may be using.
    jax.config.update("jax_platforms", "cpu")

    from act3d_jax.episode.chat import load_tokenizer, stop_ids
    from act3d_jax.learning.checkpoints import Checkpoint
    from act3d_jax.model.exporting import export, write_template
    from act3d_jax.runtime.mesh import make_mesh

    checkpoint = Checkpoint.find(flags.checkpoint)
    stops = stop_ids(load_tokenizer(checkpoint.files))
    model = checkpoint.load(ModelSettings(dtype="float32"), make_mesh())
    with TemporaryDirectory() as scratch:
        template = Path(scratch) / "template"
        write_template(checkpoint.files, template)
        export(model, template, output, stops)
    print(f"Exported {checkpoint.step or checkpoint.files} to {output}")


if __name__ == "__main__":
    run_command(main)
