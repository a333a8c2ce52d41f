"""Errors before and after a calibration."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from planner.cluster.spec import Calibration
from planner.report import text
from planner.workflows.measurements.calibrate import Calibrated

_MOST_ROWS = 20


def calibration_document(result: Calibrated) -> dict[str, Any]:
    before, after = result.errors()
    return {
        "error_before": before,
        "error_after": after,
        "calibration": result.cluster.calibration.model_dump(),
        "measurements": list(map(asdict, result.fits)),
        "notes": result.warnings,
    }


def show_calibration(result: Calibrated) -> None:
    if result.fits:
        _show_errors(result)
    show_scales(result.before, result.cluster.calibration)


def _show_errors(result: Calibrated) -> None:
    for kind, name in (("run", "Step time"), ("collective", "Collective time")):
        if count := sum(fit.kind == kind for fit in result.fits):
            before, after = result.errors(kind)
            text.paragraph(f"{name}, median error of {count}: {before:.1%} before, {after:.1%} after", bold=True)
    text.paragraph("These are the measurements that were fitted; expect somewhat more error on others.")
    text.line()
    worst = sorted(result.fits, key=lambda fit: -fit.error_after)[:_MOST_ROWS]
    rows = [
        [fit.where, fit.what, f"{fit.error_before:.1%}", f"{fit.error_after:.1%}"]
        for fit in result.fits
        if fit in worst
    ]
    text.table(["measurement", "", "before", "after"], rows, right=(2, 3))
    if hidden := len(result.fits) - len(worst):
        text.paragraph(f"and {hidden} more with smaller errors", "  ")


def show_scales(before: Calibration, after: Calibration) -> None:
    text.heading("Calibration (a scale above 1 is slower or larger than the model)")
    pairs = zip(before, after, strict=True)
    if moved := [[key, f"{new:.3g}", f"was {old:.3g}"] for (key, old), (_, new) in pairs if new != old]:
        text.table(["", "", ""], moved)
    else:
        text.paragraph("Nothing moved.", "  ")
