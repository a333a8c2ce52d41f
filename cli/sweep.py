"""`planner sweep`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from . import flags, options


def command(
    model: options.Model,
    over: Annotated[
        list[str] | None,
        Option("--over", metavar="KEY=V1,V2,…", help="cluster, devices, or any input or layout key. It repeats."),
    ] = None,
    largest: Annotated[
        str | None, Option("--largest", metavar="KEY", help="Find the largest seq_len or micro_batch that fits.")
    ] = None,
    cluster: options.Cluster = None,
    nodes: options.Nodes = None,
    devices_per_node: options.DevicesPerNode = None,
    hosts: options.Hosts = None,
    seq_len: options.SeqLen = None,
    global_batch: options.GlobalBatch = None,
    batch_tokens: options.BatchTokens = None,
    precision: options.Precision = None,
    task: options.Task = None,
    target: options.Target = None,
    set_: options.Set = None,
    fix: options.Fix = None,
    allow: options.Allow = None,
    tokens: options.Tokens = None,
    deadline: Annotated[
        str | None, Option("--deadline", metavar="TIME", help="For the run of --tokens, as 30d, 36h or 6w.")
    ] = None,
    csv: Annotated[
        Path | None,
        Option("--csv", metavar="FILE", parser=options.output_file, help="Save the table for a spreadsheet."),
    ] = None,
    html: options.Html = None,
    as_json: options.Json = False,
) -> None:
    """Plan again over any keys: the fewest nodes, the cheapest cluster, and where scaling stops paying."""
    from planner.files import check_outputs, write_text
    from planner.report import text
    from planner.report.html.sweep_page import sweep_page
    from planner.report.terminal.sweep import show_sweep, sweep_csv
    from planner.workflows.sweep.sweep import sweep, values_in

    settings = flags.settings_from(
        set_, fix, nodes=nodes, devices_per_node=devices_per_node, hosts=hosts, seq_len=seq_len, tokens=tokens,
        global_batch=global_batch, batch_tokens=batch_tokens, precision=precision, target=target, allow=allow,
        task=task,
    )  # fmt: skip
    axes = list(flags.each_pair("--over", over))
    swept = [value for _, listed in axes for value in values_in(listed)]  # clusters may be files
    check_outputs([csv, html], flags.input_files(model, cluster, *swept))
    with text.progress("Planning") as report:
        result = sweep(model, cluster, settings, axes, deadline, report, largest)
    outputs = {path: render(result) for path, render in ((csv, sweep_csv), (html, sweep_page)) if path}
    for path, content in outputs.items():
        write_text(path, content)
    if as_json:
        flags.print_json(result.model_dump(mode="json"))
    else:
        show_sweep(result)
        text.saved(outputs)
