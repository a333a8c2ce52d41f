"""The lists of what is built in."""

from __future__ import annotations

from collections.abc import Mapping

from planner.plan.describe import value_text
from planner.report import text
from planner.workflows.catalogue import Row


def show_rows(rows: list[Row]) -> None:
    numbers = [index for index, key in enumerate(rows[0]) if all(isinstance(row[key], int | float) for row in rows)]
    text.table(list(rows[0]), [[_cell(value) for value in row.values()] for row in rows], right=numbers)


def show_names(listed: Mapping[str, list[Row]]) -> None:
    for kind, rows in listed.items():
        text.paragraph(", ".join(row["name"] for row in rows), f"{kind:<10}")
        text.line()
    text.line("For the details of one kind: planner list models")


def _cell(value: object) -> str:
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    return "" if value is None else value if isinstance(value, str) else value_text(value)
