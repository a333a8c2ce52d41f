"""All that needs PyTorch: tracing, measuring, applying a plan, verifying it and probing a cluster."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from planner.errors import PlannerError

if TYPE_CHECKING:
    from planner.runtime.apply.parallel import Parallel, parallelize
    from planner.runtime.apply.tuning import adapt
    from planner.runtime.examples import example

__all__ = ["Parallel", "adapt", "example", "parallelize"]
_HOMES = {"example": "examples", "adapt": "apply.tuning"}


def require(purpose: str, *packages: str) -> None:
    """Say how to install the extra, where an import would give a traceback."""
    for package in packages or ("torch",):
        if not find_spec(package):
            remedy = "Install the extra: pip install '.[torch]' in planner's checkout."
            raise PlannerError("missing_extra", f"{purpose} needs {package}, which is not installed.", remedy)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'planner.runtime' has no attribute {name!r}")
    require(f"planner.runtime.{name}")
    return getattr(import_module(f"planner.runtime.{_HOMES.get(name, 'apply.parallel')}"), name)
