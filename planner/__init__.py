"""An auto-planner for distributed training.

The names in `__all__`, here and in `planner.runtime`, are the public API. They load on first use, so that
`planner --help` stays quick.
"""

from __future__ import annotations

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from planner.cluster.load import load_cluster
    from planner.errors import PlannerError
    from planner.model.load import load_model
    from planner.plan.document import Plan
    from planner.plan.job import Job
    from planner.plan.layout import Layout
    from planner.plan.store import load_plan
    from planner.workflows.api import estimate, export, recommend

__version__ = "0.2.0"
__all__ = [
    "Job",
    "Layout",
    "Plan",
    "PlannerError",
    "estimate",
    "export",
    "load_cluster",
    "load_model",
    "load_plan",
    "recommend",
]

_HOMES = {
    "Job": "plan.job",
    "Layout": "plan.layout",
    "Plan": "plan.document",
    "PlannerError": "errors",
    "estimate": "workflows.api",
    "export": "workflows.api",
    "load_cluster": "cluster.load",
    "load_model": "model.load",
    "load_plan": "plan.store",
    "recommend": "workflows.api",
}

# In a checkout, `cli/` and `profiles/` lie beside this package; in a wheel they lie inside it.
if not (Path(__file__).parent / "cli").is_dir():
    __path__.append(str(Path(__file__).parent.parent))


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'planner' has no attribute {name!r}")
    return getattr(import_module(f"planner.{_HOMES[name]}"), name)
