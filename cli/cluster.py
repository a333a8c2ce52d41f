"""`planner cluster`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument

from . import flags, options

command = typer.Typer(help="Describe a cluster.", rich_markup_mode=None)


@command.command()
def show(
    cluster: Annotated[str, Argument(metavar="C", help="A built-in name, a count and a device, 'local', or a file.")],
    nodes: options.Nodes = None,
    devices_per_node: options.DevicesPerNode = None,
    hosts: options.Hosts = None,
    set_: options.Set = None,
    output: options.Output = None,
    as_json: options.Json = False,
) -> None:
    """Print a cluster as the planner sees it, or save it as a file to edit."""
    from planner.cluster.hosts import with_hosts
    from planner.cluster.load import load_cluster
    from planner.cluster.save import save_cluster
    from planner.report.terminal.cluster import show_cluster

    flags.guard_cluster_output(output, cluster)
    loaded = load_cluster(cluster, **flags.cluster_settings(set_, nodes, devices_per_node))
    if hosts is not None:
        loaded = with_hosts(loaded, hosts)
    if output:
        save_cluster(loaded, output)
    if as_json:
        flags.print_json(loaded.model_dump(mode="json"))
    else:
        show_cluster(loaded)


@command.command("import")
def import_files(
    files: Annotated[
        list[Path], Argument(metavar="FILE", help="nvidia-smi's output, Slurm's topology.conf, nccl-tests logs.")
    ],
    nodes: options.Nodes = None,
    devices_per_node: options.DevicesPerNode = None,
    set_: options.Set = None,
    output: options.Output = None,
    as_json: options.Json = False,
) -> None:
    """Build a cluster file from what your own tools print."""
    from planner.cluster.load import assumptions
    from planner.cluster.save import save_cluster
    from planner.files import check_outputs
    from planner.report import text
    from planner.report.terminal.cluster import show_cluster, show_evidence
    from planner.workflows.measurements.cluster_import import import_cluster, read_evidence

    check_outputs([output], files)
    found = read_evidence(files)
    name = output.stem if output else "imported"
    cluster = import_cluster(found, name, flags.cluster_settings(set_, nodes, devices_per_node))
    if output:
        save_cluster(cluster, output)
    for warning in found.warnings + (assumptions(cluster) if as_json else []):
        text.warn(warning)
    if as_json:
        flags.print_json(cluster.model_dump(mode="json"))
        return
    show_cluster(cluster)
    show_evidence(found)
    text.line()
    if not output:
        text.paragraph("Add -o cluster.toml to save it.")
    elif found.logs:
        text.paragraph(f"Saved {output}. Correct what was assumed, then fit it to the logs:")
        text.line(text.command("planner", "calibrate", *map(Path, found.logs), "--cluster", output, "-o", output))
    else:
        text.paragraph(f"Saved {output}. Correct what was assumed.")


@command.command()
def probe(set_: options.Set = None, output: options.Output = None, as_json: options.Json = False) -> None:
    """Measure devices and links. For several nodes: torchrun … -m planner cluster probe -o FILE."""
    from planner.cluster.save import save_cluster
    from planner.report import text
    from planner.report.terminal.cluster import show_cluster
    from planner.report.terminal.probe import show_timings
    from planner.workflows.measurements.probe import probe as measure

    flags.guard_cluster_output(output, None)
    probed = measure(output.stem if output else "probed", flags.cluster_settings(set_, None, None))
    if probed is None:
        return
    if output:
        save_cluster(probed.cluster, output)
    if as_json:
        flags.print_json(probed.cluster.model_dump(mode="json"))
        return
    show_cluster(probed.cluster)
    show_timings(probed)
    text.line()
    text.paragraph(f"Saved {output}." if output else "Add -o cluster.toml to save it.")
