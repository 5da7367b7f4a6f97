"""The rows of a Parquet or JSONL file, each with the place that an error should name."""

import io
import json
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from act3d_jax.errors import Act3dError
from act3d_jax.runtime.files import read_if_present

type Row = dict[str, Any]


def read_rows(path: str) -> dict[str, Row]:
    """Rows by place ("row 3" or "line 3", from 1), in file order. A null counts as an absent value."""
    try:
        if (data := read_if_present(path)) is None:
            raise Act3dError(f"{path} does not exist.")
        rows = _parquet_rows(data) if path.lower().endswith(".parquet") else _jsonl_rows(data, path)
    except UnicodeDecodeError as error:
        raise Act3dError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    except (OSError, pa.ArrowException) as error:
        raise Act3dError(f"{path} cannot be read: {error}") from None
    if not rows:
        raise Act3dError(f"{path} has no rows.")
    return {
        place: {name: value for name, value in row.items() if value is not None}
        for place, row in rows.items()
    }


def _parquet_rows(data: bytes) -> dict[str, Row]:
    rows = pq.ParquetFile(pa.BufferReader(data)).read().to_pylist()
    return {f"row {number}": row for number, row in enumerate(rows, 1)}


def _jsonl_rows(data: bytes, path: str) -> dict[str, Row]:
    rows = {}
    with io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if line.isspace():
                continue
            expected = f"{path}, line {number}: expected one JSON object a line"
            try:
                row = json.loads(line)
            except json.JSONDecodeError as error:
                raise Act3dError(f"{expected} ({error.msg}, column {error.pos + 1}).") from None
            if not isinstance(row, dict):
                raise Act3dError(f"{expected}, not a {type(row).__name__}.")
            rows[f"line {number}"] = row
    return rows
