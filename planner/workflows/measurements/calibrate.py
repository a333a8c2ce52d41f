"""`planner calibrate`: a cluster's link scales from collective timings, then the rest from training runs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any, Literal, NamedTuple

from pydantic import ConfigDict, Field

from planner.cluster.load import changed
from planner.cluster.local import device_for
from planner.cluster.nccl_tests import read_tables
from planner.cluster.nvidia_smi import read_node, without_colours
from planner.cluster.slurm import read_switches
from planner.cluster.spec import Calibration, Cluster
from planner.cost.network.collectives import bus_factor
from planner.cost.network.span import Span, calibrated
from planner.errors import PlannerError
from planner.files import Record, read_text, validate
from planner.plan.document import Plan
from planner.targets.megatron.read.log import argument_tables
from planner.workflows.existing_job.price import price_job
from planner.workflows.inputs.resolve import saved_plan
from planner.workflows.measurements.cluster_import import sweep_of
from planner.workflows.measurements.collective_runs import SizeSweep, predict_us, read_sweep, spread_span
from planner.workflows.measurements.fit import fit_scales
from planner.workflows.measurements.fit_runs import TimedRun, fit_runs, implausible, run_of_trial
from planner.workflows.measurements.logs.read import is_log
from planner.workflows.measurements.logs.trials import read_trials
from planner.workflows.measurements.rows import read_rows
from planner.workflows.measurements.runs import doubts, run_of

# How far a cluster's scale usually lies from the model's, and a measurement from a calibrated model: in logarithms.
LINK_SPREADS = {
    "intra_node_scale": 0.3, "intra_node_latency_scale": 0.5, "network_scale": 0.5, "network_latency_scale": 0.5,
}  # fmt: skip
SWEEP_NOISE = 0.05
LARGE_BYTES = 2**24  # from here on a time says more about bandwidth than about latency
SUSPECT = 1.5  # a link that is so many times slower or faster than its specification gets a warning
UNEXPLAINED = 0.2  # a run that is still so far off gets a warning


class _Measured(Record):
    model_config = ConfigDict(extra="ignore")

    step_time_s: float | None = Field(None, ge=1e-6, le=1e6)
    oom: bool | None = None
    peak_memory_gib: float | None = Field(None, gt=0)
    memory_kind: Literal["allocated", "reserved", "device"] | None = None


class TimedSweep(NamedTuple):
    where: str
    span: Span
    sweep: SizeSweep

    def ratios(self, scales: Calibration) -> list[float]:
        """Predicted over measured."""
        span = calibrated(self.span, scales)
        return [ours / real for ours, real in zip(predict_us(span, self.sweep), self.sweep.measured_us, strict=True)]


@dataclass
class Measurements:
    sweeps: list[TimedSweep] = field(default_factory=list)
    runs: list[TimedRun] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Fit:
    """The median error of one sweep or run."""

    where: str
    kind: Literal["collective", "run"]
    what: str
    error_before: float
    error_after: float


@dataclass(frozen=True)
class Calibrated:
    cluster: Cluster
    before: Calibration
    fits: list[Fit]
    warnings: list[str]

    def errors(self, kind: str = "") -> tuple[float, float] | tuple[None, None]:
        """The median before and after, over the fits of one kind or of both; None if nothing was timed."""
        if not (fits := [fit for fit in self.fits if fit.kind == kind or not kind]):
            return None, None
        return median(fit.error_before for fit in fits), median(fit.error_after for fit in fits)


def read_measurements(paths: Sequence[Path], cluster: Cluster) -> Measurements:
    found = Measurements()
    logs: list[tuple[Plan | None, list[Path]]] = [(None, [])]  # each plan, with the logs that follow it
    for path in dict.fromkeys(paths):
        text = without_colours(read_text(path))
        if '"planner_version"' in text and (plan := saved_plan(path)):
            logs.append((plan, []))
            continue
        if path.suffix.lower() not in (".csv", ".tsv", ".jsonl") and is_log(text):
            logs[-1][1].append(path)
            continue
        tables = read_tables(text, str(path))
        if not tables and (read_node(text, str(path)) or read_switches(text, str(path), [])):
            found.warnings.append(f"{path}: not used, as it holds no times. `planner cluster import` reads it.")
            continue
        for table in tables:
            if table.product and _family(device_for(table.product) or "") not in _families(cluster):
                found.warnings.append(f"{table.where}: the log is of {table.product}, not {cluster.device.name}.")
            if sweep := sweep_of(table, cluster, found.warnings):
                _add_sweep(found, table.where, cluster, sweep)
        for where, row in () if tables else read_rows(path):
            _add_row(found, where, cluster, row)
    for plan, own in logs:
        if own:
            _add_logs(found, cluster, plan, own)
    if not (found.sweeps or found.runs):
        message = " ".join(["There is no measurement to fit.", *found.warnings[:3]])
        remedy = "Pass nccl-tests logs of two or more ranks, a plan and its logs, or runs with measured.step_time_s."
        raise PlannerError("no_measurements", message, remedy)
    return found


def _family(device: str) -> str:
    return device.partition("-sxm")[0]


def _families(cluster: Cluster) -> set[str]:
    return {_family(device.name) for device in cluster.device_kinds}


def _located(where: str, error: PlannerError) -> PlannerError:
    message = error.message if error.message.startswith(where) else f"{where}: {error.message}"
    return PlannerError(error.code, message, error.remedy)


def _add_sweep(found: Measurements, where: str, cluster: Cluster, sweep: SizeSweep) -> None:
    try:
        timed = TimedSweep(where, spread_span(cluster, sweep.ranks, sweep.nodes), sweep)
        timed.ratios(cluster.calibration)
    except PlannerError as error:
        raise _located(where, error) from None
    found.sweeps.append(timed)


def _add_row(found: Measurements, where: str, cluster: Cluster, row: Mapping[str, Any]) -> None:
    if "op" in row:
        sweep = read_sweep(row, where, cluster)[1]
        if sweep.measured_us and sweep.ranks > 1:
            return _add_sweep(found, where, cluster, sweep)
        return found.warnings.append(f"{where}: not used, as it times no link.")
    measured = validate(_Measured, row.get("measured") or {}, where)
    if not (measured.step_time_s or measured.oom):
        return found.warnings.append(f"{where}: not used, as it has no step time.")
    try:
        run = run_of(row, cluster)
    except PlannerError as error:
        raise _located(where, error) from None
    device = row["cluster"].get("device") if isinstance(row.get("cluster"), dict) else None
    if isinstance(device, str) and _family(device.lower()) not in _families(cluster):
        found.warnings.append(f"{where}: the run was on {device}, not {cluster.device.name}.")
    found.warnings.extend(f"{where}: {doubt}" for doubt in doubts(row))
    peak_gib = measured.peak_memory_gib if measured.memory_kind else None
    time_s = None if measured.oom else measured.step_time_s
    return found.runs.append(
        TimedRun(where, run, time_s, peak_gib, measured.memory_kind or "device", bool(measured.oom))
    )


def _add_logs(found: Measurements, cluster: Cluster, plan: Plan | None, paths: Sequence[Path]) -> None:
    """The runs in training logs. Without a plan, a log must itself describe its job, as Megatron's does."""
    if plan is None:
        for path in paths:
            _add_logs(found, cluster, _plan_in(path, cluster), [path])
        return
    if _family(plan.cluster.device.name) not in _families(cluster):
        found.warnings.append(f"{paths[0]}: the plan is for {plan.cluster.device.name}, not {cluster.device.name}.")
    sized = changed(cluster, nodes=plan.cluster.nodes, devices_per_node=plan.cluster.devices_per_node)
    for trial in read_trials(plan, paths):
        timed = run_of_trial(plan, trial)
        found.runs.append(timed._replace(run=replace(timed.run, cluster=sized)))
        found.warnings.extend(f"{trial.log}: {note}." for note in trial.notes)


def _plan_in(path: Path, cluster: Cluster) -> Plan:
    if not any("micro_batch_size" in table for _, table in argument_tables(read_text(path))):
        message = f"{path} is a training log, and does not say what job it ran."
        raise PlannerError("missing_key", message, "Name the job's plan before it: planner calibrate PLAN LOG.")
    return price_job(path, None, cluster, {})[0]


def fitted_scales(start: Calibration, sweeps: Sequence[TimedSweep], runs: Sequence[TimedRun]) -> Calibration:
    """A link that was timed alone keeps that scale; the runs may move only the others."""
    timed = {"network" if each.span.crosses_network else "intra_node" for each in sweeps}
    links = {key: spread for key, spread in LINK_SPREADS.items() if key.startswith(tuple(timed))}

    def sweep_scores(scales: Calibration) -> list[float]:
        """Training sends large messages, and a harness's overhead spoils the small ones."""
        points = (pair for each in sweeps for pair in zip(each.sweep.sizes_bytes, each.ratios(scales), strict=True))
        return [math.log(ratio) / SWEEP_NOISE / (1 if size >= LARGE_BYTES else 4) for size, ratio in points]

    scales = fit_scales(start, links, sweep_scores) if sweeps else start
    return fit_runs(scales, runs, known=links).calibration if runs else scales


def _link_warning(timed: TimedSweep) -> str:
    """Compares the best large size with the uncalibrated model, which is the specification less NCCL's usual losses."""
    sweep, span = timed.sweep, timed.span
    points = zip(sweep.sizes_bytes, sweep.measured_us, timed.ratios(Calibration()), strict=True)
    large = [(size / time_us / 1e3, ratio) for size, time_us, ratio in points if size >= LARGE_BYTES]
    rate_gb_s, ratio = max(large, default=(0, 1))
    if 1 / SUSPECT <= ratio <= SUSPECT:
        return ""
    bus_gb_s = rate_gb_s * bus_factor(sweep.op, span.ranks)
    advice = "Check that NCCL uses every NIC, with GPUDirect RDMA." if span.crosses_network else "Check peer access."
    return (
        f"{timed.where}: {span.link} is far {'below' if ratio < 1 else 'above'} its specification: {sweep.op} reached "
        f"{bus_gb_s:.3g} GB/s where {bus_gb_s / ratio:.3g} is expected. "
        + (advice if ratio < 1 else "Check the cluster file's links.")
    )


def calibrate(cluster: Cluster, found: Measurements) -> Calibrated:
    before = cluster.calibration
    after = fitted_scales(before, found.sweeps, found.runs)

    def errors(each: TimedSweep | TimedRun) -> list[float]:
        return [median(abs(ratio - 1) for ratio in each.ratios(scales)) for scales in (before, after)]

    timed = [run for run in found.runs if run.step_time_s]
    fits = [Fit(s.where, "collective", f"{s.sweep.op} on {s.sweep.ranks} ranks", *errors(s)) for s in found.sweeps]
    fits += [Fit(r.where, "run", f"{r.run.model.name} on {r.run.cluster.devices}", *errors(r)) for r in timed]
    warnings = found.warnings + [warning for each in found.sweeps if (warning := _link_warning(each))]
    if odd := [fit for fit in fits if fit.kind == "run" and fit.error_after > UNEXPLAINED]:
        worst = max(odd, key=lambda fit: fit.error_after)
        warnings.append(
            f"{len(odd)} of {len(timed)} runs disagree with the rest ({worst.where} is still "
            f"{worst.error_after:.0%} off), so this fit may predict worse than none. Time them again, or drop them."
        )
    warnings += [
        f"{run.where} ran out of memory, yet the corrected model has it fit: the cause is not understood."
        for run in found.runs
        if run.oom and run.under(after).step().fits()
    ]
    warnings += implausible(before, after)
    if after.network_scale > 2 and not any(each.span.crosses_network for each in found.sweeps):
        warnings.append("The runs suggest a network far below its specification. Confirm it with nccl-tests.")
    return Calibrated(cluster.model_copy(update={"calibration": after}), before, fits, warnings)
