"""`planner collectives`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from planner.errors import PlannerError

from . import flags, options

_OP_HELP = "all_reduce (default), reduce_scatter, all_gather, all_to_all, broadcast, send_recv or all."


def command(
    cluster: options.Cluster = None,
    nodes: options.Nodes = None,
    devices_per_node: options.DevicesPerNode = None,
    op: Annotated[list[str] | None, Option("--op", metavar="OP", help=_OP_HELP)] = None,
    size: Annotated[list[str] | None, Option("--size", metavar="B", help="The whole buffer, as 256MiB.")] = None,
    ranks: Annotated[int | None, Option("--ranks", metavar="N", help="Ranks in a group; by default, all.")] = None,
    stride: Annotated[int, Option("--stride", metavar="S", help="Distance between a group's ranks.")] = 1,
    runs: Annotated[Path | None, Option("--runs", metavar="FILE", help="Predict each row of this file.")] = None,
    set_: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Time and bus bandwidth of a collective, by algorithm and size."""
    from planner.cluster.load import assumptions, load_cluster
    from planner.cost.network.collectives import OPS
    from planner.report.terminal.collectives import show_answers, show_surveys
    from planner.workflows.measurements.collective_runs import answer_rows, op_named
    from planner.workflows.measurements.collectives import SIZES_BYTES, bytes_from, group_span, survey

    keys = flags.cluster_settings(set_, nodes, devices_per_node)
    if not cluster and (keys or not runs):
        raise PlannerError("bad_usage", "There is no cluster.", "Add one, as in --cluster dgx-h100 --nodes 2.")
    hardware = load_cluster(cluster, **keys) if cluster else None
    if runs:
        if op or size or ranks or stride != 1:
            raise PlannerError(
                "bad_usage", "The rows of --runs name their own calls.", "Drop --op, --size and --ranks."
            )
        answers = answer_rows(runs, hardware)
        if as_json:
            rows = [
                {"id": a.id, "times_us": a.times_us} if a.sweep else {"id": a.id, "error": a.error} for a in answers
            ]
            flags.print_json(rows)
        else:
            show_answers(answers)
    elif hardware:
        names = [name.strip().lower() for each in op or ["all_reduce"] for name in each.split(",")]
        sizes = [bytes_from(each) for each in size] if size else SIZES_BYTES
        ops = OPS if "all" in names else map(op_named, names)
        surveys = [survey(group_span(hardware, each, ranks, stride), each, sizes) for each in ops]
        if as_json:
            flags.print_json({"collectives": list(map(asdict, surveys)), "notes": assumptions(hardware)})
        else:
            show_surveys(surveys, assumptions(hardware))
