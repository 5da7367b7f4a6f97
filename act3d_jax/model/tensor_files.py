"""Safetensors files, read and written a piece at a time, so that no whole file is ever in memory."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from act3d_jax.errors import Act3dError
from act3d_jax.model.architecture import read_json

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
DTYPES = {"F32": np.dtype(np.float32), "F16": np.dtype(np.float16), "BF16": np.dtype(jnp.bfloat16)}
_WRITE_ROWS = 4096


class Entry(NamedTuple):
    dtype: str
    file: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


class TensorReader:
    def __init__(self, folder: Path) -> None:
        # The index decides, because released shards have irregular names.
        indexed = (folder / INDEX).exists()
        files = sorted(set(read_json(folder / INDEX)["weight_map"].values())) if indexed else [SINGLE_FILE]
        self.folder = folder
        self.entries: dict[str, Entry] = {}
        for file in files:
            if Path(file).name != file:
                raise Act3dError(f"{folder / INDEX} names {file}, which is outside its folder.")
            with self._open(file) as handle:
                for name in handle.offset_keys():
                    header = handle.get_slice(name)
                    self.entries[name] = Entry(header.get_dtype(), file, tuple(header.get_shape()))
        if odd := [name for name, entry in self.entries.items() if entry.dtype not in DTYPES]:
            found = self.entries[odd[0]].dtype
            raise Act3dError(f"{odd[0]} in {folder} is {found}; only {', '.join(DTYPES)} can be trained.")

    def read(self, name: str, index: tuple[slice, ...] = (slice(None),)) -> np.ndarray:
        # Opened anew each time: pages of a file that stays mapped count as this process's memory.
        with self._open(self.entries[name].file) as handle:
            return handle.get_slice(name)[index]

    def _open(self, file: str) -> Any:
        try:
            return safe_open(self.folder / file, "numpy")
        except (OSError, SafetensorError) as error:
            raise Act3dError(f"Cannot read the weights in {self.folder / file}: {error}") from None


class TensorWriter:
    """Lays the files out first and takes rows in any order. The library's writer needs a whole file's."""

    def __init__(self, folder: Path, entries: Mapping[str, Entry]) -> None:
        self._folder, self._entries = folder, entries
        self._starts: dict[str, int] = {}
        for file in (files := {entry.file for entry in entries.values()}):
            self._write_header(file)
        if files != {SINGLE_FILE}:
            index = {
                "metadata": {"total_size": sum(entry.size for entry in entries.values())},
                "weight_map": {name: entries[name].file for name in sorted(entries)},
            }
            (folder / INDEX).write_text(json.dumps(index, indent=2))

    def write(self, name: str, rows: np.ndarray, first_row: int = 0) -> None:
        entry = self._entries[name]
        with (self._folder / entry.file).open("r+b") as file:
            file.seek(self._starts[name] + first_row * entry.size // entry.shape[0])
            for start in range(0, len(rows), _WRITE_ROWS):
                block = np.ascontiguousarray(rows[start : start + _WRITE_ROWS], DTYPES[entry.dtype])
                file.write(block.view(np.uint8).data)

    def _write_header(self, file: str) -> None:
        here = {name: entry for name, entry in self._entries.items() if entry.file == file}
        header, end = {}, 0
        # Wider types first, so that every tensor is aligned.
        for name in sorted(here, key=lambda name: (-DTYPES[here[name].dtype].itemsize, name)):
            entry = here[name]
            header[name] = {
                "dtype": entry.dtype,
                "shape": entry.shape,
                "data_offsets": (end, end + entry.size),
            }
            end += entry.size
        text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
        text += b" " * (-len(text) % 8)
        (self._folder / file).write_bytes(len(text).to_bytes(8, "little") + text)
        self._starts |= {name: 8 + len(text) + header[name]["data_offsets"][0] for name in here}
