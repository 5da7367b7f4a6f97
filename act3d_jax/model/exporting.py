"""Writing a Hugging Face folder that is a drop-in for the base model.

A *template* is all of a model but its trained weights: its config, tokenizer and processor files, the
dtype and shard of each tensor, and the draft head. A run keeps one, so that it can be exported alone.
"""

import json
import shutil
from collections import defaultdict
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file, save_file

from act3d_jax.model.architecture import read_json
from act3d_jax.model.loading import DRAFT_HEAD, INDEX, SINGLE_FILE, TensorFiles
from act3d_jax.model.names import EMBEDDING, HEAD, Source, sources
from act3d_jax.model.qwen import Qwen35
from act3d_jax.runtime.files import atomic_folder, write_json

LAYOUT, UNTRAINED = "tensor_layout.json", "untrained.safetensors"
_DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
_METADATA_SUFFIXES = (".json", ".jinja", ".txt", ".model")

type Layout = dict[str, tuple[str, str]]  # Tensor name to dtype and file.


def write_template(model_folder: Path, template: Path) -> None:
    with atomic_folder(template) as folder:
        if (model_folder / LAYOUT).exists():  # Another run's template.
            shutil.copytree(model_folder, folder, dirs_exist_ok=True)
            return
        files = TensorFiles(model_folder)
        _copy_metadata(model_folder, folder)
        layout = {name: (files.header(name).get_dtype(), file) for name, file in files.file_of.items()}
        (folder / LAYOUT).write_text(json.dumps(layout))
        save_file(
            {name: files.read(name) for name in layout if name.startswith(DRAFT_HEAD)}, folder / UNTRAINED
        )


def export(model: Qwen35, template: Path, output: Path, stop_ids: tuple[int, ...]) -> None:
    """Replaces `output` only once the new folder is complete."""
    with atomic_folder(output) as folder:
        # Files are copied rather than saved again, because rewritten ones break vLLM and SGLang.
        _copy_metadata(template, folder)
        write_weights(model, folder, read_json(template / LAYOUT), load_file(template / UNTRAINED))
        _ensure_stop_ids(folder / "generation_config.json", stop_ids)


def _ensure_stop_ids(path: Path, stop_ids: tuple[int, ...]) -> None:
    """The release names only the end of the text, so generation would run past the end of a turn."""
    generation = read_json(path) if path.exists() else {"pad_token_id": stop_ids[-1]}
    known = np.ravel(generation.get("eos_token_id") or []).tolist()
    if missing := [token for token in stop_ids if token not in known]:
        write_json(path, generation | {"eos_token_id": missing + known})


def write_weights(
    model: Qwen35, folder: Path, layout: Layout | None = None, untrained: dict[str, np.ndarray] | None = None
) -> None:
    """Writes a shard at a time. Without a layout, all goes into one float32 file."""
    parts: dict[str, list[tuple[Source, jax.Array, int]]] = defaultdict(list)
    for source, array in zip(sources(model), jax.tree.leaves(model), strict=True):
        for layer, name in enumerate(source.names):
            parts[name].append((source, array, layer))
    layout = layout or dict.fromkeys(parts, ("F32", SINGLE_FILE))
    parts.setdefault(HEAD, parts[EMBEDDING])  # Some tied models store the head as well.

    def tensor(name: str) -> np.ndarray:
        if untrained and name in untrained:
            return untrained[name]
        pieces = []
        for source, array, layer in parts[name]:
            piece = np.asarray(array[layer] if source.stacked else array)
            pieces.append(piece.T if source.transposed else piece)
        return np.ascontiguousarray(np.concatenate(pieces), _DTYPES[layout[name][0]])

    file_of = {name: file for name, (_, file) in sorted(layout.items())}
    total_size = 0
    for file in set(file_of.values()):
        tensors = {name: tensor(name) for name in file_of if file_of[name] == file}
        save_file(tensors, folder / file, metadata={"format": "pt"})
        # safetensors writes for its owner alone, unlike every other file in the folder.
        shutil.copymode(folder / "config.json", folder / file)
        total_size += sum(array.nbytes for array in tensors.values())
    if set(file_of.values()) != {SINGLE_FILE}:
        index = {"metadata": {"total_size": total_size}, "weight_map": file_of}
        (folder / INDEX).write_text(json.dumps(index, indent=2))


def _copy_metadata(source: Path, target: Path) -> None:
    for file in source.iterdir():
        wanted = file.suffix in _METADATA_SUFFIXES or file.name.startswith(("LICENSE", "NOTICE"))
        if wanted and file.is_file() and file.name not in (INDEX, LAYOUT):
            shutil.copyfile(file, target / file.name)
