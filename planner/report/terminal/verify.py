"""The terminal view of a verified plan."""

from __future__ import annotations

from planner.report import text
from planner.workflows.planning.verify import Issued, Rehearsal, Trial, Verified


def show(verified: Verified) -> None:
    passed = "Passed: PyTorch runs the plan as predicted."
    text.paragraph("Failed." if verified.failures else passed, bold=True)
    for failure in verified.failures:
        text.paragraph(failure, "  - ")
    if verified.trial:
        _show_trial(verified.trial)
    if verified.rehearsal:
        _show_rehearsal(verified.rehearsal)
    if verified.notes:
        text.line()
    for note in verified.notes:
        text.paragraph(note)


def _show_changes(changes: list[str]) -> None:
    if changes:
        text.paragraph(f"With {'; '.join(changes)}.", "  ")


def _numbers(values: list[float | None], style: str) -> str:
    return ", ".join("not finite" if value is None else format(value, style) for value in values)


def _show_trial(trial: Trial) -> None:
    text.heading(f"{text.counted(trial.ranks, 'real rank')} on {trial.backend}, in {trial.precision}")
    _show_changes(trial.changes)
    losses, single = _numbers(trial.losses, ".6g"), _numbers(trial.single_process_losses, ".6g")
    text.paragraph(f"Loss by step: {losses}. In a single process: {single}.", "  ")
    place = f", in {trial.worst_parameter}" if trial.gradient_error != 0 else ""
    text.paragraph(f"Largest relative error of a gradient: {_numbers([trial.gradient_error], '.2g')}{place}.", "  ")
    _show_collectives(trial.collectives)


def _show_rehearsal(rehearsal: Rehearsal) -> None:
    text.heading(f"One rank of {rehearsal.ranks:,} at full scale, on fake tensors")
    _show_changes(rehearsal.changes)
    peak, predicted = (
        text.size(2**30 * x) for x in (rehearsal.peak_allocated_gib, rehearsal.predicted_peak_allocated_gib)
    )
    text.paragraph(f"Tensors peak at {peak} on stage {rehearsal.stage}, the fullest; predicted {predicted}.", "  ")
    _show_collectives(rehearsal.collectives)


def _show_collectives(collectives: list[Issued]) -> None:
    rows = [
        [
            *(str(each.stage), each.op, f"{each.ranks:,}", f"{each.calls:,.0f}", f"{each.predicted_calls:,.0f}"),
            *(text.size(each.bytes), text.size(each.predicted_bytes)),
            f"{each.bytes / each.predicted_bytes - 1:+.1%}" if each.predicted_bytes else "unpriced",
        ]
        for each in collectives
    ]
    if rows:
        header = ["stage", "collective", "ranks", "calls", "predicted", "bytes a step", "predicted", "difference"]
        text.table(header, rows, right=(0, *range(2, 8)))
