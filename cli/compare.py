"""`planner compare`."""

from __future__ import annotations

from typing import Annotated

from typer import Option

from planner.errors import PlannerError

from . import flags, options

_JITTER_HELP = "Deviation of one device's step time, as 5% or 0.05. By default the cost model's own."


def command(
    model: options.Model,
    cluster: options.Cluster = None,
    nodes: options.Nodes = None,
    devices_per_node: options.DevicesPerNode = None,
    hosts: options.Hosts = None,
    seq_len: options.SeqLen = None,
    global_batch: options.GlobalBatch = None,
    batch_tokens: options.BatchTokens = None,
    precision: options.Precision = None,
    target: options.Target = None,
    set_: options.Set = None,
    fix: options.Fix = None,
    servers: Annotated[
        int | None,
        Option(
            "--servers", metavar="K", min=1, max=2**20, help="Machines for parameter servers; by default one a node."
        ),
    ] = None,
    jitter: Annotated[str | None, Option("--jitter", metavar="SHARE", help=_JITTER_HELP)] = None,
    as_json: options.Json = False,
) -> None:
    """Rank the ways to exchange gradients in data-parallel training."""
    from dataclasses import asdict

    from planner.report.terminal.compare import show_comparison
    from planner.workflows.compare.compare import compare

    deviation = None if jitter is None else flags.share_of(jitter, "--jitter")
    if deviation and deviation > 1:
        raise PlannerError("bad_value", f"--jitter is '{jitter}'.", "Use 100% or less.")
    inputs = flags.inputs_from(
        model, cluster, set_, fix, nodes=nodes, devices_per_node=devices_per_node, hosts=hosts, seq_len=seq_len,
        global_batch=global_batch, batch_tokens=batch_tokens, precision=precision, target=target,
        allow=["all"],  # it prices every method, and so asks for no consent
    )  # fmt: skip
    comparison = compare(inputs, servers, deviation)
    if as_json:
        flags.print_json(asdict(comparison))
    else:
        show_comparison(comparison, inputs)
