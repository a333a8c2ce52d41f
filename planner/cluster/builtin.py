"""The built-in clusters, and clouds' own names for their instances."""

from __future__ import annotations

from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from planner.cluster.device import plain_name, profile_files
from planner.files import read_document

_PREFIXES = ("ml.", "standard-")  # of SageMaker's and of Azure's names


def builtin_clusters() -> list[str]:
    return list(profile_files("clusters"))


@cache
def instances() -> dict[str, dict[str, Any]]:
    """The keys of each cloud instance, by its name."""
    return read_document(Path(str(files("planner.profiles") / "instances.toml")))


def builtin_keys(typed: str) -> dict[str, Any] | None:
    """The keys of the built-in cluster or the cloud instance of this name; None if there is none."""
    name = plain_name(typed)
    if name in builtin_clusters():
        return {"name": name} | read_document(profile_files("clusters")[name])
    for prefix in _PREFIXES:
        name = name.removeprefix(prefix)
    if name not in instances():
        return None
    keys = dict(instances()[name])
    base = read_document(profile_files("clusters")[keys.pop("base")]) if "base" in keys else {}
    return base | keys | {"name": name}
