"""A user's own job beside the recommended plan."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path

from planner.cost.confidence import LEAST_COMPARISON_ERROR
from planner.plan.describe import layout_text
from planner.plan.document import Alternative, Change, Imported, Plan
from planner.report import text
from planner.report.terminal.plan import field, job_text, memory_text, show_plan, title_text
from planner.workflows.existing_job.price import flag_for

NOTICEABLE = 1.01  # a smaller gain is no reason to touch a running job


def show_imported(plan: Plan, output: Path | None, arguments: Sequence[str]) -> None:
    assert plan.imported
    imported = plan.imported
    if imported.doubts:
        _show_withheld(plan, imported, arguments)
        return
    if verdict := _verdict(plan, imported):
        condition = f"With {', '.join(imported.taken)}, which the file leaves open: " if imported.taken else ""
        text.paragraph(condition + verdict, bold=True)
    if imported.ignored:
        text.paragraph(f"Ignored, as you asked: {', '.join(imported.ignored)}.")
    if verdict or imported.ignored:
        text.line()
    show_plan(plan)
    if (best := imported.recommended) and _is_worth_it(plan, imported):
        _show_recommended(plan, best, imported)
        if not imported.within_file:
            text.line()
            text.line(f"Next: {_next_command(best.trainer, output, arguments)}")
    if imported.within_file and not (plan.job.task and plan.prediction.fits):
        text.line()
        text.line("Only changes of this file were considered. --target also considers those of the training code.")
        text.line(f"Next: {text.command('planner', *arguments, '--target', plan.trainer)}")


def _show_withheld(plan: Plan, imported: Imported, arguments: Sequence[str]) -> None:
    """What was not understood, and then what was, with no word on whether it fits."""
    count = text.counted(len(imported.doubts), "setting")
    text.paragraph(f"No verdict: {count} in {imported.file} could change the job's time or memory.", bold=True)
    for doubt in imported.doubts:
        remedy = f" Give {flag_for(doubt.key)}." if doubt.key else ""
        text.paragraph(f"{doubt.setting} {doubt.why}.{remedy}", "  ")
    text.heading("Without them")
    text.paragraph(title_text(plan), "  ")
    field("Layout", layout_text(plan.layout))
    field("Job", job_text(plan))
    field("Step", text.seconds(plan.prediction.step_time_s))
    field("Memory", f"{plan.prediction.peak_memory_gib:.1f} GiB at the peak")
    text.line()
    for note in plan.notes:
        text.paragraph(note, "Note: ")
    text.line("Supply them (also with --env and --script-args), or ask for a verdict without them.")
    ignored = ",".join(dict.fromkeys(doubt.setting.lstrip("-$") for doubt in imported.doubts))
    text.line(f"Next: {text.command('planner', *arguments, '--ignore', ignored)}")


def _show_recommended(plan: Plan, best: Alternative, imported: Imported) -> None:
    show_changes = _show_diff if plan.job.task else _show_changes
    if shortcut := imported.shortcut:
        text.heading(f"{shortcut.speedup:.2f}× faster with just")
        show_changes(shortcut.changes)
    text.heading("Recommended" if plan.job.task and imported.within_file else f"Recommended, with {best.trainer}")
    text.paragraph(layout_text(best.layout), "  Layout  ")
    text.paragraph(f"{text.seconds(best.prediction.step_time_s)}; MFU {best.prediction.mfu:.1%}", "  Step    ")
    text.paragraph(memory_text(best.prediction), "  Memory  ")
    if (imported.speedup or 0) >= NOTICEABLE:
        text.paragraph(f"your job spends more on {best.why}", "  Why     ")
    text.line()
    show_changes(imported.changes)


def _is_worth_it(plan: Plan, imported: Imported) -> bool:
    least = 1 + LEAST_COMPARISON_ERROR if plan.job.objective.fine_tunes else NOTICEABLE
    return bool(imported.changes) and ((imported.speedup or 0) >= least or not plan.prediction.fits)


def _verdict(plan: Plan, imported: Imported) -> str:
    if imported.speedup is None:
        return ""
    count = len(imported.changes)
    changes = f"the {count} changes below" if count > 1 else "the change below"
    if not plan.prediction.fits:
        return f"Your job is predicted to run out of memory. It fits with {changes}."
    if _is_worth_it(plan, imported):
        few = imported.shortcut
        shorter = f", or {few.speedup:.2f}× with just {len(few.changes)}" if few else ""
        return f"Your job would be {imported.speedup:.2f}× faster with {changes}{shorter}."
    if plan.job.objective.fine_tunes:
        return "Your job fits, and no change makes it faster by more than our error."
    if imported.within_file:
        return "Your job fits, and no change of this file makes it faster."
    return "Your job is as fast as the recommended plan."


def _show_changes(changes: Sequence[Change]) -> None:
    for change in changes:
        text.line(f"  {_change_text(change)}")


def _show_diff(changes: Sequence[Change]) -> None:
    """Lines of the user's own config or command, to take out and to put in."""
    for change in changes:
        for sign, value in (("-", change.yours), ("+", change.recommended)):
            if value is not None:
                is_flag = change.setting.startswith("--")
                text.line(f"  {sign} {change.setting}{' ' + shlex.quote(value) if is_flag else ': ' + value}")


def _change_text(change: Change) -> str:
    if change.recommended is None:
        return f"remove  {change.setting} {change.yours}".rstrip()
    if change.yours is None:
        return f"add     {change.setting} {change.recommended}".rstrip()
    return f"change  {change.setting} {change.recommended}  (now {change.yours})"


def _next_command(trainer: str, output: Path | None, arguments: Sequence[str]) -> str:
    def free(stem: str) -> str:
        names = (f"{stem}{f'-{number}' if number > 1 else ''}.json" for number in range(1, 10_000))
        return next((name for name in names if not Path(name).exists()), f"{stem}.json")

    now = output or Path(free("current"))
    best = free("recommended")
    commands: list[list[str | Path]] = [] if output else [[*arguments, "-o", now]]
    commands += [["recommend", now, "--target", trainer, "-o", best], ["export", best]]
    return " && ".join(text.command("planner", *words) for words in commands)
