"""Writing a Hugging Face folder that is a drop-in for the base model.

A *template* is all of a model but its trained weights: its config, tokenizer and processor files, the
dtype and shard of each tensor, and the draft head. A run keeps one, so that it can be exported alone.
"""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath
from safetensors.numpy import load_file, save_file

from act3d_jax.model.architecture import read_json
from act3d_jax.model.loading import DRAFT_HEAD
from act3d_jax.model.names import EMBEDDING, HEAD, sources, tensor_shapes
from act3d_jax.model.qwen import Qwen35
from act3d_jax.model.tensor_files import INDEX, SINGLE_FILE, Entry, TensorReader, TensorWriter
from act3d_jax.model.tuning import by_name
from act3d_jax.runtime.files import atomic_folder, write_json

LAYOUT, UNTRAINED = "tensor_layout.json", "untrained.safetensors"
_METADATA_SUFFIXES = (".json", ".jinja", ".txt", ".model")

type Layout = dict[str, tuple[str, str]]  # Tensor name to dtype and file.
type Read = Callable[[str], Any]  # From our name for an array to its values.


def write_template(model_folder: Path, template: epath.PathLike) -> None:
    with atomic_folder(template) as folder:
        _copy_metadata(model_folder, folder)
        layout, untrained = _read_layout(model_folder)
        (folder / LAYOUT).write_text(json.dumps(layout))
        save_file(untrained, folder / UNTRAINED)


def export(like: Qwen35, read: Read, base: Path, output: epath.PathLike, stop_ids: tuple[int, ...]) -> None:
    """`base` is a template or a model's folder. Replaces `output` only once the new folder is complete."""
    with atomic_folder(output) as folder:
        # Files are copied rather than saved again, because rewritten ones break vLLM and SGLang.
        _copy_metadata(base, folder)
        _write_tensors(like, read, folder, *_read_layout(base))
        _ensure_stop_ids(folder / "generation_config.json", stop_ids)


def write_weights(model: Qwen35, folder: Path, dtype: str = "F32") -> None:
    """All of a model's arrays in one file."""
    layout = dict.fromkeys(tensor_shapes(model), (dtype, SINGLE_FILE))
    _write_tensors(model, by_name(model).__getitem__, folder, layout, {})


def _read_layout(folder: Path) -> tuple[Layout, dict[str, np.ndarray]]:
    if (folder / LAYOUT).exists():
        return read_json(folder / LAYOUT), load_file(folder / UNTRAINED)
    files = TensorReader(folder)
    layout = {name: (entry.dtype, entry.file) for name, entry in files.entries.items()}
    return layout, {name: files.read(name) for name in layout if name.startswith(DRAFT_HEAD)}


def _write_tensors(
    like: Qwen35, read: Read, folder: Path, layout: Layout, untrained: dict[str, np.ndarray]
) -> None:
    """Holds one of our arrays at a time."""
    shapes = tensor_shapes(like) | {name: array.shape for name, array in untrained.items()}
    # Some tied models store the head as well.
    copies = {EMBEDDING: [HEAD]} if HEAD in layout and HEAD not in shapes else {}
    shapes.setdefault(HEAD, shapes[EMBEDDING])
    writer = TensorWriter(folder, {name: Entry(*layout[name], shapes[name]) for name in layout})
    for name, array in untrained.items():
        writer.write(name, array)
    for ours, source in sources(like).items():
        array = np.asarray(read(ours))
        for name, piece in zip(source.names, array if source.stacked else [array], strict=True):
            for target in (name, *copies.get(name, ())):
                writer.write(target, piece.T if source.transposed else piece, source.first_row)


def _ensure_stop_ids(path: Path, stop_ids: tuple[int, ...]) -> None:
    """The release names only the end of the text, so generation would run past the end of a turn."""
    generation = read_json(path) if path.exists() else {"pad_token_id": stop_ids[-1]}
    known = np.ravel(generation.get("eos_token_id") or []).tolist()
    if missing := [token for token in stop_ids if token not in known]:
        write_json(path, generation | {"eos_token_id": missing + known})


def _copy_metadata(source: Path, target: Path) -> None:
    for file in source.iterdir():
        wanted = file.suffix in _METADATA_SUFFIXES or file.name.startswith(("LICENSE", "NOTICE"))
        if wanted and file.is_file() and file.name not in (INDEX, LAYOUT):
            shutil.copyfile(file, target / file.name)
