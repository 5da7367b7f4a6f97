"""Whatever a user names as a checkpoint: loading it onto the mesh, and exporting it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh

from act3d_jax.errors import Act3dError
from act3d_jax.learning.store import WEIGHTS, read_whole, restore, stored_shapes
from act3d_jax.model.architecture import Architecture
from act3d_jax.model.blueprint import abstract_model
from act3d_jax.model.exporting import export
from act3d_jax.model.loading import load_weights, model_folder, open_weights, read_part
from act3d_jax.model.lora import adapted
from act3d_jax.model.names import sources
from act3d_jax.model.qwen import Qwen35
from act3d_jax.model.sharding import placed
from act3d_jax.model.tuning import adapter_names, by_name, filled
from act3d_jax.runtime.files import as_path, exists, is_whole, local_copy
from act3d_jax.runtime.schema import ModelSettings
from act3d_jax.runtime.workdir import STAGES, TEMPLATE, Workdir, is_committed

BASE = "base"  # Beside the stages: as its step 0, what a run needs of its first weights and does not train.


@dataclass(frozen=True)
class Checkpoint:
    """Weights on disk, with a local folder that holds their config and tokenizer."""

    files: Path
    step: epath.Path | None = None  # None when `files` is a Hugging Face folder with weights of its own.

    @classmethod
    def find(cls, name: str, cache: str, weights: bool = True) -> Checkpoint:
        """`name` is a run's folder, an Orbax step, a Hugging Face folder or a hub id."""
        run = Workdir(name)
        if exists(run.checkpoints):
            if step := run.last_checkpoint(*STAGES):
                return cls(local_copy(run.template, cache), step)
            raise Act3dError(f"The run in {name} has not saved a checkpoint yet.")
        if exists(run.path / WEIGHTS):
            if not is_committed(run.path):
                raise Act3dError(f"The step {name} was never saved in full.")
            if is_whole(template := run.path.parent.parent / TEMPLATE):
                return cls(local_copy(template, cache), run.path)
            raise Act3dError(f"The step {name} needs its run's config and tokenizer, in {template}.")
        return cls(model_folder(name, cache, weights))

    def load(self, like: Qwen35, mesh: Mesh, known: Mapping[str, Any] | None = None) -> Qwen35:
        """The arrays of `like`, unless `known` already. Stored adapters that are not wanted get merged."""
        known = known or {}
        if self.step is None:
            return filled(load_weights(self.files, like, mesh), known)
        wanted = {name: leaf for name, leaf in by_name(placed(like, mesh)).items() if name not in known}
        homes, arrays = self._homes(wanted), {}
        for item in dict.fromkeys(homes[name] for name in wanted):
            arrays |= restore(item, {name: leaf for name, leaf in wanted.items() if homes[name] == item})
        for name in wanted:
            if (parts := adapter_names(name)) and parts[0] in homes and parts[0] not in wanted:
                adapter = [read_whole(homes[part], part) for part in parts]
                arrays[name] = _merge(arrays[name], *adapter)
        return filled(like, {**arrays, **known})

    def export(self, output: epath.PathLike, stop_ids: tuple[int, ...]) -> None:
        """From disk to disk, an array at a time, on this host alone."""
        like = abstract_model(Architecture.read(self.files), ModelSettings(dtype="float32", kernels="plain"))
        if self.step is None:
            files, places = open_weights(self.files, like), sources(like)

            def read(name: str) -> np.ndarray:
                array = read_part(files, places[name])
                return array.mT if places[name].transposed else array
        else:
            read = partial(_read_merged, self._homes(by_name(like)))
        export(like, read, self.files, as_path(output), stop_ids)

    def _homes(self, wanted: Mapping[str, Any]) -> dict[str, epath.Path]:
        """The Orbax item that holds each array."""
        assert self.step is not None
        steps = [step for step in (self.step.parent.parent / BASE / "0", self.step) if is_committed(step)]
        homes = {name: step / WEIGHTS for step in steps for name in stored_shapes(step / WEIGHTS)}
        if missing := [name for name in wanted if name not in homes]:
            raise Act3dError(
                f"{self.step} lacks {missing[0]} and {len(missing) - 1} more arrays. A step holds only what "
                f"was trained, and needs the folder {self.step.parent.parent / BASE} for the rest."
            )
        return homes


@partial(jax.jit, donate_argnums=0)
def _merge(kernel: jax.Array, *adapter: Any) -> jax.Array:
    return adapted(kernel, *adapter).astype(kernel.dtype)


def _read_merged(homes: Mapping[str, epath.Path], name: str) -> np.ndarray:
    array = read_whole(homes[name], name)
    if adapter := [read_whole(homes[part], part) for part in adapter_names(name) if part in homes]:
        return adapted(array, *adapter)
    return array
