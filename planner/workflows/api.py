"""The commands that programs call, with Python's types in place of flags."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from planner.cluster.spec import Cluster
from planner.errors import PlannerError
from planner.model.config import model_from_config
from planner.model.graph import Model
from planner.plan.document import Plan
from planner.plan.job import Job
from planner.plan.layout import Layout
from planner.workflows.inputs.resolve import Inputs, gather_inputs, with_settings
from planner.workflows.planning.estimate import estimate_plan
from planner.workflows.planning.recommend import TOP, recommend_plan

ModelLike = str | Path | Mapping[str, Any] | Model | Plan  # a mapping is a Hugging Face config


def recommend(
    model: ModelLike,
    cluster: str | Path | Cluster | None = None,
    job: Job | None = None,
    *,
    top: int = TOP,
    **keys: Any,
) -> Plan:
    """The fastest plan that fits. `keys` are those of `--set`, as in `nodes=16, seq_len=8192, fix={"tp": 8}`."""
    if not isinstance(top, int) or top < 0:
        raise PlannerError("bad_value", f"top is {top!r}.", "Use 0 or more.")
    return recommend_plan(_inputs(model, cluster, job, keys), top)


def estimate(
    model: ModelLike,
    cluster: str | Path | Cluster | None = None,
    job: Job | None = None,
    layout: Layout | Mapping[str, Any] | None = None,
    **keys: Any,
) -> Plan:
    """The price of one layout. Keys that `layout` leaves out, or at their defaults, are filled in."""
    inputs = _inputs(model, cluster, job, keys)
    if isinstance(layout, Layout):
        if inputs.plan and layout == inputs.plan.layout:
            return estimate_plan(inputs)
        if inputs.plan:  # a whole layout replaces the saved one, and its pins
            fix = {key: value for key, value in inputs.job.fix.items() if inputs.plan.job.fix.get(key) != value}
            inputs = replace(inputs, plan=None, job=inputs.job.model_copy(update={"fix": fix}))
        layout = {key: value for key, value in vars(layout).items() if value != getattr(Layout, key)}
    return estimate_plan(with_settings(inputs, {"fix": layout}))


def export(plan: Plan | str | Path, folder: str | Path, to: str | None = None, *, slurm: bool = False) -> list[Path]:
    """Writes the files that launch the plan, as `planner export` does, and returns them. Its warnings are Python's."""
    from planner.workflows.planning.export import export_plan, exported

    if isinstance(plan, Plan):
        done = exported(plan, Path("plan.json"), to, Path(folder), slurm=slurm)
    else:
        done = export_plan(Path(plan), to, Path(folder), slurm=slurm)
    for warning in (*done.warnings, *done.differences):
        warnings.warn(warning, stacklevel=2)
    return [done.folder / name for name in done.written.files]


def _inputs(model: ModelLike, cluster: str | Path | Cluster | None, job: Job | None, keys: Mapping[str, Any]) -> Inputs:
    given = (
        ("model", model, (str, Path, Mapping, Model, Plan)),
        ("cluster", cluster, (str, Path, Cluster)),
        ("job", job, (Job,)),
    )
    for name, value, kinds in given:
        if value is not None and not isinstance(value, kinds):
            remedy = f"Pass a {' or a '.join(kind.__name__ for kind in kinds)}."
            raise PlannerError("bad_value", f"{name} is a {type(value).__name__}.", remedy)
    settings = job.model_dump(exclude_unset=True) if job else {}
    pins = {f"job.fix.{key}": value for key, value in settings.pop("fix", {}).items()}  # `fix=` adds to the job's
    if isinstance(model, Mapping):
        name = str(model.get("_name_or_path") or model.get("model_type") or "model")
        model = model_from_config(dict(model), name, "the config")
    return gather_inputs(model, cluster, settings | pins | dict(keys))
