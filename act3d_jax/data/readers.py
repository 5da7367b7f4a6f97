"""Question and trajectory files, in the release's layout or ours. `docs/data.md` has the formats."""

import json
import posixpath
from collections.abc import Callable, Iterable
from functools import cache

from pydantic import ValidationError

from act3d_jax.data.files import Row, read_rows
from act3d_jax.data.meshes import find_holders, locate_mesh, require_meshes
from act3d_jax.data.mmscan import MMScan
from act3d_jax.data.released import from_rl_row, from_sft_row, is_rl_row, is_sft_row
from act3d_jax.data.rows import QuestionRow, TrajectoryRow, describe_problems, to_row
from act3d_jax.episode.records import Question, Trajectory
from act3d_jax.errors import Act3dError
from act3d_jax.runtime.files import AnyPath, is_absolute, locate, write_atomically

__all__ = ["read_questions", "read_trajectories", "require_meshes", "write_jsonl"]


def read_questions(path: AnyPath, root: AnyPath | None = None, source: str = "") -> list[Question]:
    """With `source`, only the rows whose source contains it."""
    file = _DataFile(path, root, source)
    # The release mixes several sources, and may number each from zero.
    indices = [str(row["index"]) for row in file.rows.values() if is_rl_row(row)]
    source_in_qid = len(set(indices)) < len(indices)

    def convert(row: Row) -> Question:
        if is_rl_row(row):
            row = from_rl_row(row, file.mmscan, source_in_qid=source_in_qid)
            return QuestionRow.model_validate(row).to_question(file.locate_released)
        return QuestionRow.model_validate(row).to_question(file.locate)

    questions = file.convert_rows(convert)
    first_places: dict[str, str] = {}
    for place, question in zip(file.rows, questions, strict=True):
        if (first := first_places.setdefault(question.qid, place)) != place:
            raise Act3dError(f"{file.path}, {place}: qid {question.qid!r} is already used by {first}.")
    return questions


def read_trajectories(path: AnyPath, root: AnyPath | None = None, source: str = "") -> list[Trajectory]:
    """Several trajectories may share a qid."""
    file = _DataFile(path, root, source)

    def convert(row: Row) -> Trajectory:
        if is_sft_row(row):
            row = from_sft_row(row, file.mmscan)
            return TrajectoryRow.model_validate(row).to_trajectory(file.locate_released)
        return TrajectoryRow.model_validate(row).to_trajectory(file.locate)

    return file.convert_rows(convert)


def write_jsonl(path: AnyPath, records: Iterable[Question | Trajectory]) -> None:
    """Meshes under the file's folder get relative paths, so that the folder can move."""
    path = locate(path)
    folder = posixpath.join(posixpath.dirname(path), "")
    rows = (row | {"mesh_path": row["mesh_path"].removeprefix(folder)} for row in map(to_row, records))
    write_atomically(
        path, "".join(json.dumps(row, ensure_ascii=False, allow_nan=False) + "\n" for row in rows)
    )


def _source(row: Row) -> str:
    return str(row.get("data_source") or row.get("src") or row.get("source", ""))


class _DataFile:
    """A file's rows, and the places where what they refer to is looked up."""

    def __init__(self, path: AnyPath, root: AnyPath | None, source: str) -> None:
        self.path = locate(path)
        rows = read_rows(self.path)
        # Chosen before they are converted, because other sources' rows may need files that the user lacks.
        self.rows = {place: row for place, row in rows.items() if source.lower() in _source(row).lower()}
        if not self.rows:
            found = sorted(set(map(_source, rows.values())))
            raise Act3dError(f"No source in {self.path} contains data.source={source!r}. It has {found}.")
        folder = posixpath.dirname(self.path)
        root = folder if root is None else locate(root)
        self.mmscan = MMScan(root)
        holders = find_holders(self._mesh_paths(), (root, folder)) if root != folder else {}
        self.locate = cache(lambda mesh: locate_mesh(mesh, holders.get(mesh, folder)))
        # The release's paths are relative to the root, so that is where a missing mesh is reported.
        self.locate_released = cache(lambda mesh: locate_mesh(mesh, holders.get(mesh, root)))

    def _mesh_paths(self) -> set[str]:
        """The relative ones. Faults are left for `convert_rows`, which names their rows."""
        written = {str(row.get("mesh_path", "")).strip() for row in self.rows.values()}
        return {path for path in written if path and not is_absolute(path)}

    def convert_rows[Record](self, convert: Callable[[Row], Record]) -> list[Record]:
        records = []
        for place, row in self.rows.items():
            try:
                records.append(convert(row))
            except ValidationError as error:
                raise Act3dError(f"{self.path}, {place}: {describe_problems(error)}.") from None
            except Act3dError as error:
                raise Act3dError(f"{self.path}, {place}: {error}") from None
        return records
