"""`planner export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from . import options

_TO_HELP = "A --target, such as megatron, accelerate, trl, axolotl or llamafactory; or nccl. By default, the plan's."


def command(
    plan: options.PlanFile,
    to: Annotated[str | None, Option("--to", metavar="T", help=_TO_HELP)] = None,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="DIR", help="The folder to write. By default, PLAN-T.")
    ] = None,
    slurm: Annotated[bool, Option("--slurm", help="Also write a Slurm job script.")] = False,
    hosts: options.Hosts = None,
    as_json: options.Json = False,
) -> None:
    """Write the files that launch a plan."""
    from planner.report.terminal.export import show_export
    from planner.workflows.planning.export import export_plan

    show_export(export_plan(plan, to, output, slurm=slurm, hosts=hosts), as_json)
