"""`planner check`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from planner.errors import CHECK_FAILED, PlannerError

from . import flags, options


def command(
    plans: Annotated[list[Path], Argument(metavar="PLAN", help="Saved plans.", show_default=False)],
    tolerance: Annotated[str, Option("--tolerance", metavar="SHARE", help="As 1% or 0.01.")] = "1%",
    exact: Annotated[bool, Option("--exact", help="Also fail on any changed decision.")] = False,
    fit_only: Annotated[
        bool, Option("--fit-only", help="For a layout that you chose: only that it launches and fits. No search.")
    ] = False,
    update: Annotated[bool, Option("--update", help="Replace each plan that fails with a fresh one.")] = False,
    as_json: options.Json = False,
) -> None:
    """Check that saved plans still launch, fit and win, as in CI."""
    from planner.plan.store import load_plan, save_plan
    from planner.report import text
    from planner.workflows.planning.check import check_fit, check_plan

    if fit_only and exact:
        raise PlannerError("bad_usage", "--exact compares with a search, which --fit-only skips.", "Keep one of them.")
    share, results = flags.share_of(tolerance, "--tolerance"), []
    for path in plans:  # a bad file is refused before any is searched or replaced
        load_plan(path)
    for path in plans:
        findings, fresh = check_fit(path) if fit_only else check_plan(path, share, exact=exact)
        updated = bool(update and findings and fresh)
        if updated and fresh:
            save_plan(fresh, path)
        found = [finding._asdict() for finding in findings]
        results.append({"path": str(path), "passed": not findings, "updated": updated, "findings": found})
        if not as_json:
            text.line(f"{'updated' if updated else 'FAILED ' if findings else 'ok     '} {path}", bold=bool(findings))
            for finding in findings:
                text.paragraph(finding.message, " " * 10)
    passed = all(result["passed"] or result["updated"] for result in results)
    if as_json:
        flags.print_json({"passed": passed, "plans": results})
    elif not passed and not update and not fit_only:
        text.line("If the change is intended, run the same command with --update.")
    raise Exit(0 if passed else CHECK_FAILED)
