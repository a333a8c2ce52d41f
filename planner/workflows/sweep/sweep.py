"""Plans a job again at every combination of some keys' values."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from math import prod
from typing import Any, NamedTuple

from planner.cluster.load import load_cluster
from planner.cluster.spec import Cluster
from planner.errors import PlannerError, suggest
from planner.files import validate
from planner.model.graph import Model
from planner.plan.document import Plan
from planner.plan.job import Job
from planner.plan.keys import LAYOUT_KEYS, count_of, pinned
from planner.pool import run_all
from planner.workflows.inputs.resolve import COUNTS, Inputs, Settings, gather_inputs, model_or_plan, split_key
from planner.workflows.planning.budget import budget_of
from planner.workflows.planning.replan import Replanner
from planner.workflows.sweep.largest import KEYS, largest_at
from planner.workflows.sweep.summary import Point, Sweep, answered

MAX_POINTS = 1000
_SIZES = {"cluster.nodes", "cluster.devices"}  # either one decides the other
_BUDGET_KEYS = (
    "job.tokens",
    "job.checkpoint_s",
    "job.restart_s",
    ".price_per_device_hour",
    ".failures_per_device_year",
)
_DEADLINE = re.compile(r"(\d{1,9}(?:\.\d*)?|\.\d+)\s*(h|hours?|d|days?|w|weeks?|)", re.IGNORECASE)
_DAYS = {"h": 1 / 24, "d": 1, "": 1, "w": 7}


class Axis(NamedTuple):
    key: str  # cluster, or a part and a name: job.seq_len, layout.tp
    values: dict[Any, Any]  # for each value as it is shown, the setting


def sweep(
    model: str,
    cluster: str | None,
    settings: Settings,
    over: Sequence[tuple[str, str]],
    deadline: str | None,
    report: Callable[[float], None],
    largest: str | None = None,
) -> Sweep:
    """`over` holds keys with their comma-separated values. The last key varies fastest.

    Each point is planned at the most of the key `largest` that fits there.
    """
    axes = axes_of(over) if over or not largest else []
    largest = largest and _largest_key(largest, axes)
    deadline_days = None if deadline is None else days_of(deadline)
    keys, source = [axis.key for axis in axes], model_or_plan(model)
    if cluster is None and "cluster" not in keys and isinstance(source, Model):
        raise PlannerError("missing_cluster", "No cluster was given.", "Add --cluster C, or --over cluster=A,B.")
    replaced = {*keys, largest, *(_SIZES if _SIZES & set(keys) else ())}
    settings = {key: value for key, value in settings.items() if _full_key(key) not in replaced}
    base = load_cluster(cluster) if cluster else None
    places = [dict(zip(keys, values, strict=True)) for values in product(*(axis.values for axis in axes))]
    changes = [{axis.key: axis.values[at[axis.key]] for axis in axes} for at in places]

    def inputs_at(change: dict[str, Any], more: dict[str, Any]) -> Inputs | PlannerError:
        return _inputs(source, base, settings, change | more)

    if largest:
        keys.append(largest)
        for at, change in zip(places, changes, strict=True):
            change |= largest_at(largest, partial(inputs_at, change))
            at[largest] = change[largest]
    jobs = [inputs_at(change, {}) for change in changes]
    if not (legal := [each for each in jobs if isinstance(each, Inputs)]):
        raise next(each for each in jobs if isinstance(each, PlannerError))
    if deadline_days and not legal[0].job.tokens:
        raise PlannerError("bad_usage", "--deadline needs the length of the run.", "Add --tokens, as in --tokens 2T.")
    points = _planned(places, jobs, report)
    if all(point.status == "illegal" for point in points):
        reasons = "".join(f"\n  {reason}" for reason in dict.fromkeys(point.reason for point in points))
        raise PlannerError("illegal_layout", f"No point of the sweep is legal.{reasons}", "Give other values.")
    result = answered(legal[0].model.name, keys, points, deadline_days)
    if not {"cluster", "cluster.device"} & set(keys):
        result = result.model_copy(update={"cluster": legal[0].cluster.name or legal[0].cluster.device.name})
    if not largest:
        return result
    most = max((point.at[largest] for point in points if point.prediction), default=None)
    return result.model_copy(update={"largest": most, "largest_key": largest, "series": []})


def _largest_key(typed: str, axes: Sequence[Axis]) -> str:
    key = next((key for key in KEYS if typed.strip().lower().replace("-", "_") in (key, key.partition(".")[2])), None)
    if key is None:
        raise PlannerError("bad_value", f"--largest is '{typed}'.", "Use seq_len or micro_batch.")
    if any(axis.key == key for axis in axes):
        raise PlannerError("bad_usage", f"--over and --largest both name {typed}.", "Keep one of them.")
    return key


def axes_of(over: Sequence[tuple[str, str]]) -> list[Axis]:
    if not over:
        raise PlannerError("bad_usage", "There is nothing to sweep over.", "Add --over nodes=1,2,4,8 or another key.")
    listed: dict[str, list[str]] = {}
    for typed, text in over:
        values = values_in(text)
        if (key := _full_key(typed)) in listed:
            raise PlannerError("bad_usage", f"--over names {key} twice.", "Give all its values in one list.")
        if not values:
            raise PlannerError("bad_usage", f"--over gives {typed} no value.", f"Write --over {typed}=V1,V2.")
        if any(re.fullmatch(r"0\d\d", value) for value in values):
            message = f"--over {typed}={text} has a comma inside a number."
            raise PlannerError("bad_value", message, "Commas part the values: write 4096 or 4k.")
        listed[key] = list(dict.fromkeys(values))
    if set(listed) >= _SIZES:
        raise PlannerError("bad_usage", "--over names both nodes and devices.", "Keep one of them.")
    if (count := prod(map(len, listed.values()))) > MAX_POINTS:
        message = f"The sweep has {count:,} points, over the limit of {MAX_POINTS:,}."
        raise PlannerError("over_limit", message, "Give fewer values, or split it into several sweeps.")
    return [Axis(key, dict(_checked(key, value) for value in values)) for key, values in listed.items()]


def values_in(text: str) -> list[str]:
    return [value.strip() for value in text.strip("[] ").split(",") if value.strip()]


def days_of(deadline: str) -> float:
    match = _DEADLINE.fullmatch(deadline.strip())
    if not (match and float(match[1])):
        raise PlannerError("bad_value", f"--deadline is '{deadline}'.", "Write a time above 0, as 30d, 36h or 6w.")
    return float(match[1]) * _DAYS[match[2][:1].lower()]


def _full_key(typed: str) -> str:
    key = typed.strip().lower().replace("-", "_")
    name = key.removeprefix("job.").removeprefix("fix.").removeprefix("layout.")
    if name in LAYOUT_KEYS:
        return f"layout.{name}"
    if key == "model":
        remedy = "Sweep each in turn, or vary its config with --over model.KEY=V1,V2."
        raise PlannerError("unknown_key", "A sweep is of one model.", remedy)
    if key.startswith("layout."):
        raise PlannerError("unknown_key", f"--over: there is no layout key '{typed}'.", suggest(name, LAYOUT_KEYS))
    return key if key == "cluster" else ".".join(split_key(key))


def _checked(key: str, text: str) -> tuple[Any, Any]:
    """A value as it is shown and as it is set. One that is wrong whatever the other keys are is refused now."""
    part, _, name = key.partition(".")
    value: Any = text
    if key == "cluster":
        return text, load_cluster(text)
    if part == "layout":
        value = "any" if text.lower() == "any" else pinned({name: text})[name]
    elif key == "cluster.devices" or (part == "job" and name in COUNTS):
        value = count_of(text, name, COUNTS.get(name, 1024))
    elif part == "job":
        value = getattr(validate(Job, {name: text}, "--over"), name)
    elif part == "cluster" and "." not in name:
        value = getattr(validate(Cluster, {"device": "h100-sxm", "devices_per_node": 1, name: text}, "--over"), name)
    value = value if isinstance(value, int | float | str) else text
    return value, value


def _inputs(
    source: Model | Plan, cluster: Cluster | None, settings: Settings, at: Mapping[str, Any]
) -> Inputs | PlannerError:
    """Those of `recommend` with the point's values as its last flags. A misspelt name stops the sweep."""
    pins = {key.removeprefix("layout."): value for key, value in at.items() if key.startswith("layout.")}
    keys = {key: value for key, value in at.items() if key != "cluster" and not key.startswith("layout.")}
    try:
        given = {**settings, **keys, "fix": {**settings.get("fix", {}), **pins}}
        return gather_inputs(source, at.get("cluster", cluster), given)
    except PlannerError as error:
        if error.code.startswith("unknown_"):
            raise
        return error


def _planned(
    places: list[dict[str, Any]], jobs: list[Inputs | PlannerError], report: Callable[[float], None]
) -> list[Point]:
    points, searches = {}, defaultdict(list)
    for at, job in zip(places, jobs, strict=True):
        if isinstance(job, PlannerError):
            points[tuple(at.values())] = Point(at=at, status="illegal", reason=str(job))
        else:
            searches[tuple(value for key, value in at.items() if not key.endswith(_BUDGET_KEYS))].append((at, job))
    replanner = Replanner()
    for found in run_all([partial(_points, replanner, alike) for alike in searches.values()], report):
        points |= {tuple(point.at.values()): point for point in found}
    return [points[tuple(at.values())] for at in places]


def _points(replanner: Replanner, alike: Sequence[tuple[dict[str, Any], Inputs]]) -> list[Point]:
    """One search serves points that differ only in what the run's days and cost are worked out from."""
    first = alike[0][1]
    plan = replanner.plan(replace(first, job=first.job.model_copy(update={"tokens": None})))
    return [_point(at, inputs, plan) for at, inputs in alike]


def _point(at: dict[str, Any], inputs: Inputs, plan: Plan | PlannerError) -> Point:
    cluster, job = inputs.cluster, inputs.job
    size: dict[str, Any] = {"nodes": cluster.nodes, "devices": cluster.devices, "global_batch": inputs.global_batch}
    if isinstance(plan, PlannerError):
        if plan.code == "nothing_fits":
            return Point(at=at, status="nothing_fits", reason=plan.message, **size)
        return Point(at=at, status="illegal", reason=str(plan), **size)
    try:
        budget = budget_of(job, cluster, plan.prediction)
    except PlannerError as error:
        return _point(at, inputs, error)
    found = {key: getattr(plan, key) for key in ("trainer", "layout", "prediction", "lossy")}
    assumed = ", ".join(f"job.{key}={getattr(job, key)}" for key in inputs.assumed if key != "global_batch")
    notes = [f"Assumed {assumed}.", *plan.notes] if assumed else plan.notes
    return Point(at=at, status="fits", **size, **found, budget=budget, notes=notes)
