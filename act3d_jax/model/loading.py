"""Finding a Hugging Face model and loading its weights onto the mesh."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from safetensors import SafetensorError, safe_open

from act3d_jax.errors import Act3dError
from act3d_jax.model.architecture import Architecture, read_json
from act3d_jax.model.names import HEAD, Source, sources, tensor_shapes
from act3d_jax.model.qwen import Qwen35
from act3d_jax.model.sharding import shardings

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
DRAFT_HEAD = "mtp."  # For speculative decoding: never trained here, and carried into exports.


def model_folder(path: str) -> Path:
    """A local folder as it is; a hub id after downloading it."""
    if (local := Path(path).expanduser()).is_dir():
        return local.resolve()
    if path.count("/") != 1 or path.startswith((".", "/", "~")) or local.parent.is_dir():
        raise Act3dError(f"There is no model folder {path}.")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(path))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise Act3dError(
            f"{path} is no folder, and the Hugging Face hub did not provide it: {reason}"
        ) from error


def abstract_model(folder: Path, dtype: str = "auto", remat: bool = True) -> Qwen35:
    """The model's structure with shapes in place of arrays."""
    architecture = Architecture.read(folder)
    if dtype == "auto":
        dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    return jax.eval_shape(lambda: Qwen35(architecture, jnp.dtype(dtype), remat, rngs=nnx.Rngs(0)))


class TensorFiles:
    """The safetensors files of a folder, read one tensor at a time."""

    def __init__(self, folder: Path) -> None:
        # The index decides, because released shards have irregular names.
        indexed = (folder / INDEX).exists()
        files = sorted(set(read_json(folder / INDEX)["weight_map"].values())) if indexed else [SINGLE_FILE]
        self.folder = folder
        self._handles: dict[str, Any] = {}
        for file in files:
            if Path(file).name != file:
                raise Act3dError(f"{folder / INDEX} names {file}, which is outside its folder.")
            try:
                self._handles[file] = safe_open(folder / file, "numpy")
            except (OSError, SafetensorError) as error:
                raise Act3dError(f"Cannot read the weights in {folder / file}: {error}") from None
        self.file_of = {name: file for file, handle in self._handles.items() for name in handle.offset_keys()}

    def header(self, name: str) -> Any:
        return self._handles[self.file_of[name]].get_slice(name)

    def read(self, name: str) -> np.ndarray:
        return self._handles[self.file_of[name]].get_tensor(name)

    def check_against(self, model: Qwen35) -> None:
        expected = tensor_shapes(model)
        problems = [f"{name} is missing" for name in expected if name not in self.file_of]
        for name in self.file_of:
            shape = tuple(self.header(name).get_shape())
            if name not in expected and name != HEAD and not name.startswith(DRAFT_HEAD):
                problems.append(f"{name} is unknown")
            elif shape != expected.get(name, shape):
                problems.append(f"{name} has shape {shape} instead of {expected[name]}")
        if problems:
            raise Act3dError(
                f"The weights in {self.folder} do not fit its config.json: {'; '.join(problems[:3])} "
                f"({len(problems)} in all)."
            )


def load_weights(folder: Path, abstract: Qwen35, mesh: Mesh) -> Qwen35:
    """Float32 master weights, sharded for training. The host holds one array at a time."""
    files = TensorFiles(folder)
    files.check_against(abstract)

    def read(source: Source) -> np.ndarray:
        parts = [files.read(name)[source.rows] for name in source.names]
        stack = np.stack([part.T if source.transposed else part for part in parts], dtype=np.float32)
        return stack if source.stacked else stack[0]

    places, structure = jax.tree.flatten(shardings(abstract, mesh))
    return structure.unflatten(
        [jax.device_put(read(source), place) for source, place in zip(sources(abstract), places, strict=True)]
    )
