"""Finding a Hugging Face model and loading its weights onto the mesh."""

from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from act3d_jax.errors import Act3dError
from act3d_jax.model.names import HEAD, Source, sources, tensor_shapes
from act3d_jax.model.qwen import Qwen35
from act3d_jax.model.sharding import placed
from act3d_jax.model.tensor_files import TensorReader
from act3d_jax.model.tuning import by_name, filled
from act3d_jax.runtime.files import as_path, is_remote, local_copy

DRAFT_HEAD = "mtp."  # For speculative decoding: never trained here, and carried into exports.


def model_folder(path: str, cache: str, weights: bool = True) -> Path:
    """A local folder as it is; a bucket's folder or a hub id after downloading it."""
    if is_remote(folder := as_path(path)) or folder.is_dir():
        return local_copy(folder, cache, weights=weights)
    if path.count("/") != 1 or path.startswith((".", "/", "~")) or folder.parent.is_dir():
        raise Act3dError(f"There is no model folder {path}.")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(path, ignore_patterns=None if weights else "*.safetensors"))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise Act3dError(
            f"{path} is no folder, and the Hugging Face hub did not provide it: {reason}"
        ) from error


def open_weights(folder: Path, model: Qwen35) -> TensorReader:
    files, expected = TensorReader(folder), tensor_shapes(model)
    problems = [f"{name} is missing" for name in expected if name not in files.entries]
    for name, entry in files.entries.items():
        if name not in expected and name != HEAD and not name.startswith(DRAFT_HEAD):
            problems.append(f"{name} is unknown")
        elif entry.shape != expected.get(name, entry.shape):
            problems.append(f"{name} has shape {entry.shape} instead of {expected[name]}")
    if problems:
        raise Act3dError(
            f"The weights in {folder} do not fit its config.json: {'; '.join(problems[:3])} "
            f"({len(problems)} in all)."
        )
    return files


def read_part(files: TensorReader, source: Source, index: tuple[slice, ...] | None = None) -> np.ndarray:
    """Part of one of our arrays, or all of it, in the type and orientation of the files."""
    rows, *rest = (index or ())[source.stacked :] or (slice(None),)
    start, stop, _ = rows.indices(source.shape[0])
    within = (slice(source.first_row + start, source.first_row + stop), *rest)
    parts = [files.read(name, within) for name in source.names]
    return np.stack(parts) if source.stacked else parts[0]


def load_weights(folder: Path, like: Qwen35, mesh: Mesh) -> Qwen35:
    """Every array of `like` but adapters. A host reads only its devices' shards, one array at a time."""
    files, targets = open_weights(folder, like), by_name(placed(like, mesh))

    def load(source: Source, target: Any) -> jax.Array:
        shape, spec = target.shape, tuple(target.sharding.spec)
        if source.transposed:
            shape, spec = ((*sizes[:-2], sizes[-1], sizes[-2]) for sizes in (shape, spec))
        place = NamedSharding(mesh, PartitionSpec(*spec))
        array = jax.make_array_from_callback(shape, place, partial(read_part, files, source))
        if source.transposed or array.dtype != target.dtype:
            array = _converter(source.transposed, target.dtype, target.sharding)(array)
        return array.block_until_ready()

    return filled(like, {name: load(source, targets[name]) for name, source in sources(like).items()})


@cache
def _converter(transpose: bool, dtype: Any, place: NamedSharding) -> Any:
    """On the devices, which do this many times faster than NumPy."""
    return jax.jit(lambda array: (array.mT if transpose else array).astype(dtype), out_shardings=place)
