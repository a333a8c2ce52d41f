"""Files of measurements: a JSON object to a line, a JSON array, or a spreadsheet's table saved as CSV."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from planner.cluster.spec import Cluster
from planner.errors import PlannerError, suggest
from planner.files import read_text
from planner.plan.job import Job
from planner.plan.layout import Layout

Row = tuple[str, dict[str, Any]]  # where it stands, and its keys

# A CSV column is a row's key, with or without its block: `layout.tp` or `tp`.
_COLUMNS = (
    {key: f"cluster.{key}" for key in Cluster.model_fields if key not in ("name", "source", "format", "assumed")}
    | {key: f"job.{key}" for key in (*Job.model_fields, "framework", "year")}
    | {field.name: f"layout.{field.name}" for field in fields(Layout)}
    | {key: f"measured.{key}" for key in ("step_time_s", "oom", "peak_memory_gib", "memory_kind")}
    | {key: key for key in ("id", "model", "group", "source", "note", "notes", "comment", "date")}
)
REMARKS = ("source", "note", "notes", "comment", "date")
_TEXT = ("id", "model", "group", "layout.split")
_FLAGS = {"true": True, "yes": True, "false": False, "no": False}
_GROUPED = re.compile(r"[1-9]\d{0,2}([,. \u00a0\u202f']\d{3})+")


def read_rows(path: Path) -> list[Row]:
    text = read_text(path)
    json_like = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or text.lstrip()[:1] in ("{", "[")
    if not (rows := list(_json_rows(text, path) if json_like else _table_rows(text, path))):
        raise PlannerError("malformed_file", f"{path} holds no rows.", "Write one measurement to a line.")
    return rows


def _json_rows(text: str, path: Path) -> Iterator[Row]:
    decoder, between = json.JSONDecoder(), re.compile(r"(?:[\s,\[\]]|#.*|//.*)*")
    position, counted, line = 0, 0, 1
    while (gap := between.match(text, position)) and (position := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        try:
            row, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            message = f"{path}, line {line}: this row is not valid JSON: {getattr(error, 'msg', error)}."
            raise PlannerError("malformed_file", message, "Mend that row, or remove it.") from None
        if not isinstance(row, dict):
            raise PlannerError("malformed_file", f"{path}, line {line}: this is not a JSON object.", "Remove it.")
        yield f"{path}, line {line}", row


def _column(heading: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "_", heading.lower()).strip("_")


def _is_known(column: str) -> bool:
    return column in _COLUMNS or column in _COLUMNS.values() or column.startswith("model.")


def _header(lines: list[str], path: Path) -> tuple[int, str]:
    """The first line that names two columns, below any title, and its separator."""
    for index, line in enumerate(lines[:100]):
        for separator in ",;\t|":
            if sum(_is_known(_column(cell)) for cell in line.split(separator)) > 1:
                return index, separator
    message = f"{path}, line 1: this is neither JSON nor a table with a header."
    raise PlannerError("malformed_file", message, "Name the columns, as in model,nodes,global_batch,tp,pp,step_time_s.")


def _table_rows(text: str, path: Path) -> Iterator[Row]:
    lines = text.split("\n")
    start, separator = _header(lines, path)
    reader = csv.reader((line + "\n" for line in lines[start:]), delimiter=separator, skipinitialspace=True)
    try:
        columns = [_column(cell) for cell in next(reader)]
        _check_columns(columns, f"{path}, line {start + 1}")
        for cells in reader:
            where, cells = f"{path}, line {start + reader.line_num}", [cell.strip() for cell in cells]
            if not "".join(cells).strip("-: ") or cells[0].startswith("#") or list(map(_column, cells)) == columns:
                continue
            if any(cells[len(columns) :]):
                message = f"{where}: there are {len(cells)} cells under {len(columns)} columns."
                raise PlannerError("malformed_file", message, "Quote a cell that holds the separator.")
            yield where, _nested(dict(zip(columns, cells, strict=False)), where, separator)
    except csv.Error as error:
        message = f"{path}, line {start + reader.line_num}: {error}."
        raise PlannerError("malformed_file", message, "Mend that line.") from None


def _check_columns(columns: list[str], where: str) -> None:
    keys = [_COLUMNS.get(column, column) for column in columns]
    for column, key in zip(columns, keys, strict=True):
        if column and not _is_known(column):
            remedy = suggest(column, _COLUMNS, "Remove it, or name it 'note'.")
            raise PlannerError("unknown_key", f"{where}: unknown column '{column:.60}'.", remedy)
        if column and key not in REMARKS and keys.count(key) > 1:
            raise PlannerError("malformed_file", f"{where}: two columns are '{key}'.", "Keep one.")


def _nested(cells: dict[str, str], where: str, separator: str) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for column, cell in cells.items():
        key = _COLUMNS.get(column, column)
        if not column or key in REMARKS or cell.lower() in ("", "-", "n/a", "na", "null", "nan"):
            continue
        if key == "measured.step_time_s" and cell.lower() == "oom":
            key, cell = "measured.oom", "true"
        block, _, name = key.rpartition(".")
        target = row.setdefault(block, {}) if block else row
        if not isinstance(target, dict) or isinstance(target.get(name), dict):
            raise PlannerError("malformed_file", f"{where}: the model is both named and described.", "Keep one.")
        target[name] = cell if key in _TEXT else _value(key, cell, where, separator)
    return row


def _value(key: str, cell: str, where: str, separator: str) -> Any:
    """Times, sizes and shares have decimals, after a point or a comma; counts may have thousands separators."""
    fractional = key.endswith(("_s", "_gib", "_mib", "_gbps", "_margin", "_imbalance", "_eps", "oversubscription"))
    if not fractional and _GROUPED.fullmatch(cell):
        return int(re.sub(r"\D", "", cell))
    if re.fullmatch(r"\d+,\d+", cell):
        if separator == "," and _GROUPED.fullmatch(cell):
            message = f"{where}: '{cell}' could be a decimal or thousands."
            raise PlannerError("bad_value", message, "Write decimals after a point, with no other separator.")
        cell = cell.replace(",", ".")
    if re.fullmatch(r"[-+]?(\d{1,18}\.?\d*|\.\d+)(e[-+]?\d{1,2})?", cell.lower()):
        return int(number) if (number := float(cell)).is_integer() else number
    return _FLAGS.get(cell.lower(), cell.lower())
