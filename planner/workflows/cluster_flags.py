"""The cluster that a command's flags describe, for commands that take no model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from planner.errors import PlannerError


def cluster_settings(
    settings: Sequence[str] | None, nodes: int | None = None, devices_per_node: int | None = None
) -> dict[str, Any]:
    """`--set cluster.KEY=VALUE` and its two short forms, as keys for `changed`."""
    keys: dict[str, Any] = {"nodes": nodes, "devices_per_node": devices_per_node}
    for setting in settings or ():
        key, equals, value = (part.strip() for part in setting.partition("="))
        if not (equals and value):
            message = f"--set {setting:.60} has no value."
            raise PlannerError("bad_value", message, "Write KEY=VALUE, as in cluster.nic_gbps=200.")
        keys[key.lower().replace("-", "_").removeprefix("cluster.")] = value
    return {key: value for key, value in keys.items() if value is not None}
