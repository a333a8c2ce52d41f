"""One trial: the plan exported beside the user's own export, and run until its steps are steady."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from planner.errors import PlannerError
from planner.files import MAX_FILE_BYTES, write_text
from planner.plan.document import Plan, Trial
from planner.targets.launch.build import LAUNCH_FILE, SETTINGS_FILE, SLURM_FILE
from planner.targets.launch.folder import copy_export
from planner.targets.launch.parts import CHECKPOINT_STEPS, OUTPUT_DIR, TRAIN_STEPS
from planner.workflows.measurements.logs.log import steady
from planner.workflows.measurements.logs.read import Printed, read_log
from planner.workflows.measurements.logs.trials import size_of, trial_of, unmeasured
from planner.workflows.planning.export import PLAN_FILE, exported

MOST_STEPS = 50  # trainers that log every tenth step have then printed four steady lines
STEADY_STEPS = 6  # at which a trial is stopped, before it saves anything
SILENCE_S = 1800  # after which a run that prints nothing is taken to hang
POLL_S = 0.5
LOG_FILE = "log.txt"
JOB_LOG_FILE = "slurm.txt"
SCRATCH = "output"


def _settings(export: Path, folder: Path) -> str:
    """The user's settings, except that the run is short and has a folder of its own for checkpoints."""
    own = {TRAIN_STEPS: MOST_STEPS, CHECKPOINT_STEPS: 10**9, OUTPUT_DIR: folder / SCRATCH}
    yours = shlex.quote(str(export))
    lines = [
        "#!/usr/bin/env bash",
        f"here={yours} source {yours}/{SETTINGS_FILE}",
        *(f"export {setting.name}={shlex.quote(str(value))}" for setting, value in own.items()),
        f'export PYTHONUNBUFFERED=1 PYTHONPATH={yours}"${{PYTHONPATH:+:$PYTHONPATH}}"',
    ]
    return "\n".join(lines) + "\n"


def _export(plan: Plan, export: Path, folder: Path) -> None:
    """The user's edits, such as the data in train.py, carry over wherever the layout leaves the file alone."""
    if folder.exists():  # of a trial that was interrupted
        shutil.rmtree(folder)
    copy_export(export, folder, without=[PLAN_FILE])
    write_text(folder / SETTINGS_FILE, _settings(export.resolve(), folder.resolve()))
    try:
        exported(plan, folder, None, folder)
    except PlannerError as error:
        if error.code != "unwritable_file" or "your own work" not in error.message:
            raise
        message = f"Your edits in {export} cannot be carried over to the next trial. {error.message}"
        raise PlannerError(error.code, message, "Run the trials yourself, and pass their logs.") from None


def _output(folder: Path) -> str:
    texts = []
    for name in (LOG_FILE, JOB_LOG_FILE):
        with suppress(FileNotFoundError), (folder / name).open("rb") as file:
            texts.append(file.read(MAX_FILE_BYTES).decode(errors="replace"))
    return "\n".join(texts)


def _is_enough(printed: Printed | None) -> bool:
    intervals = steady(printed.log.intervals) if printed else []
    is_timed = len(intervals) > 1 and sum(each.steps for each in intervals) >= STEADY_STEPS
    return is_timed or bool(printed and printed.failure and printed.failure.needed_gib)


def _watch(plan: Plan, folder: Path, guard: subprocess.Popen[bytes], *, submits: bool) -> Printed | None:
    """What the run has printed when that is enough, when it ends, or when it hangs."""
    text, printed = "", None
    heard = time.monotonic()
    while not _is_enough(printed):
        with suppress(subprocess.TimeoutExpired):
            guard.wait(POLL_S)
        has_ended = guard.returncode is not None
        now = _output(folder)
        now = now if has_ended else now[: max(now.rfind("\n"), now.rfind("\r")) + 1]  # a line may be half written
        is_waiting = submits and not (folder / JOB_LOG_FILE).exists()
        if now != text or is_waiting:
            text, heard = now, time.monotonic()
            printed = read_log(text, str(folder / (JOB_LOG_FILE if submits else LOG_FILE)), size_of(plan))
        if has_ended or time.monotonic() - heard > SILENCE_S:
            break
    return printed


def _run(plan: Plan, folder: Path, lock: int) -> Printed | None:
    script = folder / (SLURM_FILE if (folder / SLURM_FILE).exists() else LAUNCH_FILE)
    submits = script.name == SLURM_FILE and not os.environ.get("SLURM_JOB_ID")
    command = [sys.executable, "-I", str(Path(__file__).with_name("guard.py")), "submit" if submits else "launch"]
    job_log = str((folder / JOB_LOG_FILE).resolve()).replace("%", "%%")
    with (
        (folder / LOG_FILE).open("wb") as log,
        subprocess.Popen(  # leaving the block closes the guard's input, and waits for it
            [*command, str(script.resolve())],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=os.environ | {"SBATCH_OUTPUT": job_log, "SBATCH_ERROR": job_log},
            pass_fds=[lock],
            start_new_session=True,
        ) as guard,
    ):
        try:
            return _watch(plan, folder, guard, submits=submits)
        except KeyboardInterrupt:  # on which Popen would not wait
            guard.communicate()
            raise


def run_trial(plan: Plan, export: Path, folder: Path, lock: int) -> Trial:
    """Runs the plan in `folder`. The descriptor `lock` stays open for as long as any of the run is left."""
    _export(plan, export, folder)
    try:
        printed = _run(plan, folder, lock)
    finally:
        shutil.rmtree(folder / SCRATCH, ignore_errors=True)
    if printed and (printed.failure or steady(printed.log.intervals)):
        return trial_of(plan, printed)
    lines = [line.strip() for line in _output(folder).splitlines() if line.strip()] or ["It printed nothing."]
    cause = next((line for line in lines if "Error" in line), lines[-1])
    if printed and len(printed.log.intervals) > STEADY_STEPS:
        cause = "Its step times did not settle."
    return unmeasured(plan).model_copy(update={"error": cause[:300], "log": str(folder / LOG_FILE)})
