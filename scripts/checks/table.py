"""The rows that checks report, and their table."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple


class Row(NamedTuple):
    name: str
    verdict: Literal["pass", "FAIL", "measured", "projected", "skipped"]
    figure: str
    text: str = ""  # Too long for the table, and printed before it.


def bounded(name: str, measure: str, value: float, limit: float) -> Row:
    # Written this way round, a NaN fails.
    return Row(name, "pass" if value <= limit else "FAIL", f"{measure} {value:.2g} (limit {limit:g})")


def attempt(name: str, check: Callable[..., Row | list[Row]], *arguments: Any) -> list[Row]:
    """The check's rows, or one that says how it broke, so that it does not hide the others."""
    try:
        rows = check(*arguments)
    except Exception as error:
        traceback.print_exc()
        reason = str(error).strip().partition("\n")[0]
        return [Row(name, "FAIL", f"{type(error).__name__}: {reason}"[:200])]
    return [rows] if isinstance(rows, Row) else rows


def as_table(rows: Sequence[Row]) -> str:
    cells = [("Check", "Result", "Figure"), *(row[:3] for row in rows)]
    width = max(len(name) for name, _, _ in cells)
    return "\n".join(f"{name:<{width}}  {verdict:<9}  {figure}" for name, verdict, figure in cells)
