"""`tune --run`: trial after trial, until no untried layout is likely to gain enough."""

from __future__ import annotations

import fcntl
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from planner.errors import PlannerError
from planner.plan.describe import layout_text
from planner.plan.document import Plan, Trial
from planner.plan.store import load_plan, save_plan
from planner.targets.launch.build import LAUNCH_FILE, SETTINGS_FILE, SLURM_FILE
from planner.targets.launch.folder import edited_files
from planner.workflows.inputs.resolve import inputs_of
from planner.workflows.planning.estimate import with_layout_keys
from planner.workflows.tune.launch import MOST_STEPS, STEADY_STEPS, run_trial
from planner.workflows.tune.tune import tuned_plan

TRIALS_FOLDER = "trials"
STATE_FILE = "tuned.json"
LOCK_FILE = ".lock"


def _check(plan: Plan, export: Path) -> None:
    if sys.platform != "linux":
        raise PlannerError("bad_usage", "--run needs Linux.", "Run the plan yourself, and pass its log.")
    if missing := [name for name in (SETTINGS_FILE, LAUNCH_FILE) if not (export / name).is_file()]:
        message = f"{export} is not the folder of an export: it has no {missing[0]}."
        raise PlannerError("unreadable_file", message, "Write one with `planner export`, and fill in its settings.sh.")
    if plan.cluster.nodes > 1 and not (export / SLURM_FILE).is_file():
        message = f"The plan is for {plan.cluster.nodes} nodes, and {export} has no {SLURM_FILE} to start them."
        raise PlannerError("bad_usage", message, "Export it with --slurm; or run it yourself, and pass its log.")
    if LAUNCH_FILE in edited_files(export):
        message = f"{export / LAUNCH_FILE} is not as it was exported, so a trial might write to your checkpoints."
        raise PlannerError("bad_usage", message, f"Move your changes to {SETTINGS_FILE}, and export again.")
    trials = export / TRIALS_FOLDER
    if trials.exists() and not (trials / LOCK_FILE).exists() and (trials.is_file() or any(trials.iterdir())):
        raise PlannerError("unwritable_file", f"{trials} was not made by `planner tune`.", "Move it away.")


@contextmanager
def _locked(trials: Path) -> Iterator[int]:
    trials.mkdir(exist_ok=True)
    with (trials / LOCK_FILE).open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            message = f"Another `planner tune` is running trials in {trials}, or is still stopping one."
            raise PlannerError("bad_usage", message, "Wait for it to end.") from None
        yield lock.fileno()


def _job_of(plan: Plan) -> tuple[object, ...]:
    """All that makes two plans' trials comparable."""
    job = inputs_of(plan).job.model_dump(exclude={"fix", "memory_margin", "target", "trainer_version"})
    cluster = plan.cluster.model_dump(exclude={"calibration", "source"})
    return plan.trainer, plan.model.parameters, plan.model.config, job, cluster


def _resumed(plan: Plan, state: Path) -> Plan:
    """The plan with the trials that an earlier command finished."""
    if not state.exists():
        return plan if plan.tuned else with_layout_keys(plan, {}).model_copy(update={"search": plan.search})
    saved = load_plan(state)
    if _job_of(saved) != _job_of(plan):
        raise PlannerError("other_job", f"{state.parent} holds the trials of another job.", "Move that folder away.")
    return tuned_plan(saved, _trials(plan), explore=True)


def _trials(plan: Plan) -> list[Trial]:
    return plan.tuned.trials if plan.tuned else []


def _budget_text(plan: Plan, left: int) -> str:
    hours = left * MOST_STEPS * plan.prediction.step_time_s * plan.cluster.devices / 3600
    done = f", after {len(_trials(plan))} that are done" if _trials(plan) else ""
    return (
        f"Budget: at most {left} trial{'s' * (left != 1)}{done}. Each stops after {STEADY_STEPS} steady steps, or "
        f"{MOST_STEPS} in all: up to {hours:.2g} device-hours at the predicted speed, plus start-up."
    )


def run_trials(plan: Plan, export: Path, most: int, say: Callable[[str], None]) -> Plan:
    """The best plan that ran, of at most so many trials in all. `say` hears the budget and the progress."""
    _check(plan, export)
    trials = export / TRIALS_FOLDER
    with _locked(trials) as lock:
        plan = _resumed(plan, trials / STATE_FILE)
        say(_budget_text(plan, max(0, most - len(_trials(plan)))))
        while len(_trials(plan)) < most and not (plan.tuned and plan.tuned.verdict == "keep"):
            number = len(_trials(plan)) + 1
            say(f"Trial {number}: {layout_text(plan.layout, brief=True)}")
            trial = run_trial(plan, export, trials / str(number), lock)
            if trial.error and not any(each.step_time_s for each in _trials(plan)):
                message = f"The trial gave no step time: {trial.error}"
                raise PlannerError("trial_failed", message, f"See {trials / str(number)}, mend it, and run this again.")
            plan = tuned_plan(plan, [trial], explore=True)
            save_plan(plan, trials / STATE_FILE)
    return tuned_plan(plan, [], settle=True) if plan.tuned and plan.tuned.verdict == "try" else plan
