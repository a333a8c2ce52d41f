"""`planner calibrate`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument

from planner.errors import PlannerError

from . import flags, options


def command(
    files: Annotated[
        list[Path], Argument(metavar="FILE", help="nccl-tests logs, runs as JSON lines or CSV, or a plan and its logs.")
    ],
    cluster: options.Cluster = None,
    nodes: options.Nodes = None,
    devices_per_node: options.DevicesPerNode = None,
    set_: options.Set = None,
    output: options.Output = None,
    as_json: options.Json = False,
) -> None:
    """Fit a cluster file to your own measurements."""
    from planner.cluster.load import load_cluster
    from planner.cluster.save import save_cluster
    from planner.report import text
    from planner.report.terminal.calibrate import calibration_document, show_calibration
    from planner.workflows.measurements.calibrate import calibrate, read_measurements

    if not cluster:
        raise PlannerError("missing_cluster", "No cluster was given.", "Add the one that was measured, with --cluster.")
    flags.guard_cluster_output(output, cluster, *files)
    hardware = load_cluster(cluster, **flags.cluster_settings(set_, nodes, devices_per_node))
    result = calibrate(hardware, read_measurements(files, hardware))
    if output:
        save_cluster(result.cluster, output)
    for warning in result.warnings:
        text.warn(warning)
    if as_json:
        flags.print_json(calibration_document(result))
        return
    show_calibration(result)
    text.line()
    text.paragraph(f"Saved {output}; pass it as --cluster." if output else "Add -o cluster.toml to save it.")
