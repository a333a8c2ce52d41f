"""`planner tune`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from planner.errors import PlannerError

from . import flags, options

TRIALS = 5


def command(
    plan: options.PlanFile,
    logs: Annotated[list[Path] | None, Argument(metavar="LOG", help="What runs of the plan's job printed.")] = None,
    run: Annotated[Path | None, Option("--run", metavar="DIR", help="Run trials with this export's settings.")] = None,
    trials: Annotated[
        int | None, Option("--trials", metavar="N", min=1, max=100, help=f"With --run: at most so many, or {TRIALS}.")
    ] = None,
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
    if not (logs or run):
        raise PlannerError("bad_usage", "There is no run to learn from.", "Pass a log of the job, or --run DIR.")
    if trials and not run:
        raise PlannerError("bad_usage", "--trials counts the trials of --run.", "Add --run DIR, or leave it out.")
    flags.guard_output(output, str(plan), *logs or ())
    tuned = tuned_plan(saved, read_trials(saved, logs), explore=bool(run)) if logs else saved
    if run:
        from planner.workflows.tune.loop import run_trials

        tuned = run_trials(tuned, run, trials or TRIALS, lambda line: echo(line, err=as_json))
    if output:
        save_plan(tuned, output)
    if as_json:
        print(plan_json(tuned, output.parent if output else Path()), end="")
    else:
        show_tuned(tuned, output)
