"""The two commands that programs call, with Python's types in place of flags."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from planner.cluster.spec import Cluster
from planner.errors import PlannerError
from planner.model.graph import Model
from planner.plan.document import Plan
from planner.plan.job import Job
from planner.plan.layout import Layout
from planner.workflows.estimate import estimate_plan
from planner.workflows.inputs import Inputs, gather_inputs
from planner.workflows.recommend import TOP, recommend_plan


def recommend(
    model: str | Path | Model | Plan,
    cluster: str | Path | Cluster | None = None,
    job: Job | None = None,
    *,
    top: int = TOP,
    **keys: Any,
) -> Plan:
    """The fastest plan that fits. `keys` are those of `--set`, as in `nodes=16, seq_len=8192, fix={"tp": 8}`."""
    if top < 0:
        raise PlannerError("bad_value", f"top is {top}.", "Use 0 or more.")
    return recommend_plan(_inputs(model, cluster, job, keys), top)


def estimate(
    model: str | Path | Model | Plan,
    cluster: str | Path | Cluster | None = None,
    job: Job | None = None,
    layout: Layout | Mapping[str, Any] | None = None,
    **keys: Any,
) -> Plan:
    """The price of one layout. Keys that `layout` leaves out, or at their defaults, are filled in."""
    if isinstance(layout, Layout):
        layout = {key: value for key, value in vars(layout).items() if value != getattr(Layout, key)}
    fix = {**(job.fix if job else {}), **keys.get("fix", {}), **(layout or {})}
    return estimate_plan(_inputs(model, cluster, job, keys | {"fix": fix}))


def _inputs(
    model: str | Path | Model | Plan, cluster: str | Path | Cluster | None, job: Job | None, keys: Mapping[str, Any]
) -> Inputs:
    return gather_inputs(model, cluster, {**(job.model_dump(exclude_unset=True) if job else {}), **keys})
