"""`planner colocate`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument

from . import flags, options


def command(
    files: Annotated[list[Path], Argument(metavar="PLAN", help="Saved plans, one for each job.")],
    cluster: options.Cluster = None,
    nodes: options.Nodes = None,
    hosts: options.Hosts = None,
    set_: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Place several jobs on one fabric, and stagger their traffic."""
    from planner.plan.store import load_plan
    from planner.report.terminal.colocate import show_colocation
    from planner.workflows.colocate.colocate import colocate
    from planner.workflows.colocate.host_assignment import shared_fabric

    plans, names = [load_plan(path) for path in files], [str(path) for path in files]
    keys = flags.cluster_settings(set_, nodes, None)
    result = colocate(plans, names, shared_fabric([plan.cluster for plan in plans], names, cluster, keys, hosts))
    if as_json:
        flags.print_json(asdict(result))
    else:
        show_colocation(result)
