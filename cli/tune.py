"""`planner tune`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument

from planner.errors import PlannerError

from . import flags, options


def command(
    plan: options.PlanFile,
    logs: Annotated[list[Path] | None, Argument(metavar="LOG", help="What runs of the plan's job printed.")] = None,
    output: options.Output = None,
    as_json: options.Json = False,
) -> None:
    """Correct a plan by real runs, and say what to run next."""
    from planner.plan.store import load_plan, plan_json, save_plan
    from planner.report.terminal.tune import show_tuned
    from planner.workflows.measurements.logs.trials import read_trials
    from planner.workflows.planning.estimate import refuse_doubted
    from planner.workflows.tune.tune import tuned_plan

    saved = load_plan(plan)
    refuse_doubted(saved)
    if not logs:
        raise PlannerError("bad_usage", "There is no run to learn from.", "Pass a log of the plan's job.")
    flags.guard_output(output, str(plan), *logs)
    tuned = tuned_plan(saved, read_trials(saved, logs))
    if output:
        save_plan(tuned, output)
    if as_json:
        print(plan_json(tuned, output.parent if output else Path()), end="")
    else:
        show_tuned(tuned, output)
