"""Fits a calibration to training runs: a scale for each cause of time and of memory, and what is still uncertain."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import NamedTuple

import numpy as np

from planner.cluster.spec import Calibration
from planner.cost.software import software_named
from planner.plan.document import Plan, Trial
from planner.plan.split import implied_assignment
from planner.plan.store import assignment_of
from planner.targets.registry import target_named
from planner.workflows.inputs.resolve import inputs_of
from planner.workflows.measurements.fit import STEP, Array, fit_scales
from planner.workflows.measurements.fit_memory import Seen, fitted_memory
from planner.workflows.measurements.runs import Run
from planner.workflows.planning.estimate import priced
from planner.workflows.planning.to_plan import prediction_of

RUN_SPREADS = {"compute_scale": 0.15, "host_scale": 0.2, "intra_node_scale": 0.1, "network_scale": 0.2}
LAYOUT_NOISE = 0.03
LUCK = 0.2  # a run that beats the model by this much counts double
MOST_RUNS = 40  # more add little to a few scales, and each is priced dozens of times


class TimedRun(NamedTuple):
    where: str
    run: Run
    step_time_s: float | None
    peak_memory_gib: float | None = None
    memory_kind: str = "device"
    oom: bool = False
    memory_is_bound: bool = False  # whether the peak was at least that

    def under(self, scales: Calibration) -> Run:
        return replace(self.run, cluster=self.run.cluster.model_copy(update={"calibration": scales}))

    def ratios(self, scales: Calibration) -> list[float]:
        """Predicted over measured; nothing for a run that has no time."""
        return [self.under(scales).step().time_s / self.step_time_s] if self.step_time_s else []


@dataclass(frozen=True)
class RunFit:
    calibration: Calibration
    keys: tuple[str, ...]  # the scales of time that were free
    covariance: Array  # of their logarithms

    def slopes(self, run: TimedRun) -> Array:
        """The share of the run's step that each scale governs."""
        return _slopes(self.calibration, self.keys, run)


def _slopes(scales: Calibration, keys: Sequence[str], run: TimedRun) -> Array:
    moved = (scales.model_copy(update={key: getattr(scales, key) * math.exp(STEP)}) for key in keys)
    now_s = run.under(scales).step().time_s
    return np.array([math.log(run.under(each).step().time_s / now_s) / STEP for each in moved])


def run_of_trial(plan: Plan, trial: Trial) -> TimedRun:
    """The trial as a run of the plan's job."""
    inputs, target = inputs_of(plan), target_named(plan.trainer)
    if trial.stages:
        assignment = assignment_of(plan.model_copy(update={"layout": trial.layout, "stages": trial.stages}))
    else:
        assignment = implied_assignment(inputs.model, trial.layout)
    pricing = priced(inputs, target, assignment).pricing
    job = inputs.job.model_copy(update={"bucket_views": pricing.job.bucket_views})
    run = Run(inputs.model, inputs.cluster, job, software_named(target.software_for(inputs.job)), assignment)
    memory = (trial.peak_memory_gib, trial.memory_kind or "device", trial.oom, trial.memory_is_bound)
    return TimedRun(trial.log or "a trial", run, trial.step_time_s, *memory)


def _run_score(ratio: float) -> float:
    """A fault can slow a run but never speed it, so a run that beats the model by far is the one to believe."""
    error = math.log(ratio)
    return error * (1 + max(0, error) / LUCK) / LAYOUT_NOISE


def fit_runs(start: Calibration, runs: Sequence[TimedRun], known: Collection[str] = ()) -> RunFit:
    """The calibration that the runs make most likely. The `known` scales stay as they are."""
    runs = runs[:: math.ceil(len(runs) / MOST_RUNS) or 1]
    timed = [run for run in runs if run.step_time_s]
    spreads = {key: spread for key, spread in RUN_SPREADS.items() if key not in known}
    scales = start
    if timed:
        scales = fit_scales(start, spreads, lambda trial: [_run_score(run.ratios(trial)[0]) for run in timed])
    slopes = np.array([_slopes(scales, list(spreads), run) for run in timed]).reshape(-1, len(spreads))
    precision = np.diag([spread**-2 for spread in spreads.values()]) + slopes.T @ slopes / LAYOUT_NOISE**2
    return RunFit(_with_memory(scales, runs), tuple(spreads), np.linalg.inv(precision))


def _with_memory(start: Calibration, runs: Sequence[TimedRun]) -> Calibration:
    """The scales of memory, and then the offset that nvidia-smi's figures still ask for."""
    seen = [
        Seen(run.under(start).step(), run.oom, run.peak_memory_gib, run.memory_kind, run.memory_is_bound or run.oom)
        for run in runs
    ]
    scales = fitted_memory(start, seen)
    gaps_gib = [
        run.peak_memory_gib - prediction_of(run.under(scales).step()).peak_memory_gib
        for run in runs
        if run.peak_memory_gib and run.memory_kind == "device" and not run.oom
    ]
    offset_gib = scales.memory_offset_gib + (median(gaps_gib) if gaps_gib else 0)
    return scales.model_copy(update={"memory_offset_gib": round(min(64, max(-64, offset_gib)), 2)})
