"""Question and trajectory files, in the release's layout or ours. `docs/data.md` has the formats."""

import json
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path

from pydantic import ValidationError

from act3d_jax.data.files import Row, read_rows
from act3d_jax.data.meshes import absolute, locate_mesh, require_meshes
from act3d_jax.data.mmscan import MMScan
from act3d_jax.data.released import from_rl_row, from_sft_row, is_rl_row, is_sft_row
from act3d_jax.data.rows import QuestionRow, TrajectoryRow, describe_problems, to_row
from act3d_jax.episode.records import Question, Trajectory
from act3d_jax.errors import Act3dError

__all__ = ["read_questions", "read_trajectories", "require_meshes", "write_jsonl"]


def read_questions(path: Path, root: Path | None = None, source: str = "") -> list[Question]:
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


def read_trajectories(path: Path, root: Path | None = None, source: str = "") -> list[Trajectory]:
    """Several trajectories may share a qid."""
    file = _DataFile(path, root, source)

    def convert(row: Row) -> Trajectory:
        if is_sft_row(row):
            row = from_sft_row(row, file.mmscan)
            return TrajectoryRow.model_validate(row).to_trajectory(file.locate_released)
        return TrajectoryRow.model_validate(row).to_trajectory(file.locate)

    return file.convert_rows(convert)


def write_jsonl(path: Path, records: Iterable[Question | Trajectory]) -> None:
    """Meshes under the file's folder get relative paths, so that the folder can move."""
    path = absolute(path)

    @cache
    def shorten(mesh_path: str) -> str:
        mesh = Path(mesh_path)
        return mesh.relative_to(path.parent).as_posix() if mesh.is_relative_to(path.parent) else mesh_path

    path.parent.mkdir(parents=True, exist_ok=True)
    # An interrupted write must not leave a shorter file that still reads.
    unfinished = path.with_name(f"{path.name}.partial")
    with unfinished.open("w", encoding="utf-8") as file:
        for row in map(to_row, records):
            row["mesh_path"] = shorten(row["mesh_path"])
            file.write(json.dumps(row, ensure_ascii=False, allow_nan=False) + "\n")
    unfinished.replace(path)


def _source(row: Row) -> str:
    return str(row.get("data_source") or row.get("src") or row.get("source", ""))


class _DataFile:
    """A file's rows, and the places where what they refer to is looked up."""

    def __init__(self, path: Path, root: Path | None, source: str) -> None:
        self.path = absolute(path)
        rows = read_rows(self.path)
        # Chosen before they are converted, because other sources' rows may need files that the user lacks.
        self.rows = {place: row for place, row in rows.items() if source.lower() in _source(row).lower()}
        if not self.rows:
            found = sorted(set(map(_source, rows.values())))
            raise Act3dError(f"No source in {self.path} contains data.source={source!r}. It has {found}.")
        folder = self.path.parent
        root = folder if root is None else absolute(root)
        self.mmscan = MMScan(root)
        self.locate = cache(partial(locate_mesh, folders=(root, folder), default=folder))
        # The release's paths are relative to the root, so that is where a missing mesh is reported.
        self.locate_released = cache(partial(locate_mesh, folders=(root, folder), default=root))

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
