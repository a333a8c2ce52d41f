"""Recorded runs: predicted beside measured."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

from planner.report import text
from planner.workflows.measurements.runs import measured_number

MEMORY_KEYS = {"allocated": "peak_allocated_gib", "reserved": "peak_reserved_gib"}


def show_runs(rows: Sequence[Mapping[str, Any]], answers: Sequence[Mapping[str, Any]]) -> None:
    lines, errors = [], []
    for row, answer in zip(rows, answers, strict=True):
        if "error" in answer:
            continue
        measured = row["measured"] if isinstance(row.get("measured"), dict) else {}
        time_s, memory_gib = measured_number(row, "step_time_s"), measured_number(row, "peak_memory_gib")
        if time_s:
            errors.append(answer["step_time_s"] / time_s - 1)
        predicted_gib = answer[MEMORY_KEYS.get(str(measured.get("memory_kind")), "peak_memory_gib")]
        lines.append(
            [
                str(answer["id"]),
                text.seconds(answer["step_time_s"]),
                text.seconds(time_s) if time_s else "",
                f"{errors[-1]:+.1%}" if time_s else "",
                f"{predicted_gib:.1f} GiB",
                f"{memory_gib:.1f} GiB" if memory_gib else "out of memory" if measured.get("oom") else "",
                "yes" if answer["fits"] else "no",
            ]
        )
    text.table(["run", "step", "measured", "error", "memory", "measured", "fits"], lines, right=range(1, 6))
    if errors:
        text.heading(f"Median step-time error {median(map(abs, errors)):.1%} over {len(errors)} runs.")
    for answer in answers:
        if "error" in answer:
            text.paragraph(f"{answer['id']} was not priced: {answer['error']}")
