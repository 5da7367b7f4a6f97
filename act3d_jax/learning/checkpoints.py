"""Orbax checkpoints, and opening whatever a user names as one."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import jax
import orbax.checkpoint as ocp
from jax.sharding import Mesh

from act3d_jax.errors import Act3dError
from act3d_jax.model.loading import abstract_model, load_weights, model_folder
from act3d_jax.model.qwen import Qwen35
from act3d_jax.model.sharding import shardings
from act3d_jax.runtime.schema import ModelSettings
from act3d_jax.runtime.workdir import STAGES, TEMPLATE, Workdir

WEIGHTS, OPTIMIZER = "weights", "optimizer"


class Saver:
    """Saves in the background, and deletes old steps once a newer one is whole."""

    def __init__(self, folder: Path, keep: int) -> None:
        self._manager = ocp.CheckpointManager(
            folder, options=ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        )

    def save(self, step: int, model: Qwen35, optimizer_state: Any) -> None:
        items = {WEIGHTS: model, OPTIMIZER: optimizer_state}
        saves = {name: ocp.args.StandardSave(_by_name(tree)) for name, tree in items.items()}
        self._manager.save(step, args=ocp.args.Composite(**saves), force=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._manager.close()


def restore[Tree](item: Path, like: Tree, mesh: Mesh) -> Tree:
    """Reads one item of a step onto `mesh`, whatever mesh saved it."""
    target = jax.tree.map(
        lambda array, place: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=place),
        like,
        shardings(like, mesh),
    )
    named = _by_name(target)
    try:
        with ocp.StandardCheckpointer() as reader:
            arrays = reader.restore(item, named)
    except Exception as error:
        raise Act3dError(f"Cannot restore {item}: {str(error)[:300]}") from error
    return jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in named])


@dataclass(frozen=True)
class Checkpoint:
    """Weights on disk, with the folder that holds their config and tokenizer."""

    files: Path
    step: Path | None = None  # None when `files` is a Hugging Face folder with weights of its own.

    @classmethod
    def find(cls, name: str) -> Checkpoint:
        """`name` is a run's folder, an Orbax step, a Hugging Face folder or a hub id."""
        run = Workdir(name)
        if run.checkpoints.is_dir():
            if step := run.last_checkpoint(*STAGES):
                return cls(run.template, step)
            raise Act3dError(f"The run in {name} has not saved a checkpoint yet.")
        if (run.path / WEIGHTS).is_dir():
            if (template := run.path.parent.parent / TEMPLATE).is_dir():
                return cls(template, run.path)
            raise Act3dError(f"The step {name} needs its run's config and tokenizer, in {template}.")
        return cls(model_folder(name))

    def load(self, settings: ModelSettings, mesh: Mesh) -> Qwen35:
        abstract = abstract_model(self.files, settings.dtype, settings.remat)
        return (
            restore(self.step / WEIGHTS, abstract, mesh)
            if self.step
            else load_weights(self.files, abstract, mesh)
        )


def _by_name(tree: Any) -> dict[str, Any]:
    """Plain names keep stored checkpoints apart from the classes of Flax and Optax."""
    leaves = jax.tree.leaves_with_path(tree)
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value"): leaf
        for path, leaf in leaves
    }
