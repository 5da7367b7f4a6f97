"""Records as a TFDS dataset in ArrayRecord files, with no TensorFlow and no network."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import grain
import tensorflow_datasets as tfds
from pydantic import TypeAdapter
from tensorflow_datasets.core.utils import gcs_utils

from act3d_jax.episode.records import Question, Trajectory
from act3d_jax.errors import Act3dError

# Some TFDS releases ask a Google bucket about every new dataset, and there is no public switch.
gcs_utils._is_gcs_disabled = True

_SPLIT = "train"
_FEATURE = "json"


class Act3dRecords(tfds.core.ShardBasedBuilder, skip_registration=True):
    """One JSON text a record: TFDS's cost is per feature, and it would narrow floats to 32 bits."""

    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, texts: Sequence[bytes], directory: Path) -> None:
        self._texts = texts
        super().__init__(data_dir=directory / _digest(texts), file_format="array_record")

    def _info(self) -> tfds.core.DatasetInfo:
        return tfds.core.DatasetInfo(
            builder=self,
            description="Questions about 3D rooms, or teacher trajectories that answer them.",
            features=tfds.features.FeaturesDict({_FEATURE: tfds.features.Text()}),
            disable_shuffling=True,
        )

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, list[Callable[[], Iterator[Any]]]]:
        return {_SPLIT: [lambda: enumerate({_FEATURE: text} for text in self._texts)]}

    def _log_download_bytes(self) -> None:
        """TFDS prints here, whatever the log level."""

    _log_download_done = _log_download_bytes


def build_dataset[Record: (Question, Trajectory)](
    records: Sequence[Record], directory: str | os.PathLike[str]
) -> grain.MapDataset[Record]:
    """The same records in the same order, read from local files that are written once for each content."""
    if not records:
        raise Act3dError("There are no records to build a dataset from.")
    directory = Path(directory).expanduser()
    mesh_folder, texts = _encode(records)
    try:
        Act3dRecords(texts, directory).download_and_prepare()
    except OSError as error:
        # Of several hosts that share the directory, only the first can move its files into place.
        if not Act3dRecords(texts, directory).is_prepared():
            raise Act3dError(f"Cannot write the dataset under {directory}: {error}") from None
    source = Act3dRecords(texts, directory).as_data_source(_SPLIT)
    texts.clear()  # TFDS keeps every builder alive.
    return grain.MapDataset.source(source).map(partial(_decode, type(records[0]), mesh_folder))


def fingerprint(records: Sequence[Question] | Sequence[Trajectory]) -> str:
    """Changes with the records and their order, but not when all their meshes move together."""
    return _digest(_encode(records)[1])


def _digest(texts: Sequence[bytes]) -> str:
    return hashlib.sha256(b"\n".join(texts)).hexdigest()[:32]


def _encode(records: Sequence[Question | Trajectory]) -> tuple[str, list[bytes]]:
    """The folder that holds every mesh, and each record's JSON with its mesh path relative to that."""
    questions = (record.question if isinstance(record, Trajectory) else record for record in records)
    shared = os.path.commonprefix([question.mesh_path for question in questions])  # noqa: RUF071
    folder = shared[: shared.rfind(os.sep) + 1]
    relative = (_change_mesh_path(record, lambda path: path.removeprefix(folder)) for record in records)
    return folder, [_adapter(type(record)).dump_json(record) for record in relative]


def _decode[Record: (Question, Trajectory)](kind: type[Record], mesh_folder: str, example: Any) -> Record:
    record = _adapter(kind).validate_json(example[_FEATURE])
    return _change_mesh_path(record, lambda path: mesh_folder + path)


def _change_mesh_path(record: Any, change: Callable[[str], str]) -> Any:
    if isinstance(record, Trajectory):
        return replace(record, question=_change_mesh_path(record.question, change))
    return replace(record, mesh_path=change(record.mesh_path))


_adapter = cache(TypeAdapter)
