"""`planner estimate`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from planner.errors import PlannerError

from . import flags, options


def command(
    model: options.OptionalModel = None,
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
    allow: options.Allow = None,
    tokens: options.Tokens = None,
    runs: Annotated[Path | None, Option("--runs", metavar="FILE", help="Price recorded runs, one per line.")] = None,
    from_: Annotated[
        Path | None,
        Option("--from", metavar="FILE", help="Your Megatron script or log, DeepSpeed JSON or Accelerate YAML."),
    ] = None,
    output: options.Output = None,
    as_json: options.Json = False,
) -> None:
    """Price one layout, given by --fix, by a saved plan or by your own launch script or config."""
    named = {
        "nodes": nodes, "devices_per_node": devices_per_node, "hosts": hosts, "seq_len": seq_len,
        "global_batch": global_batch,
        "batch_tokens": batch_tokens, "precision": precision, "target": target, "allow": allow, "tokens": tokens,
    }  # fmt: skip
    if runs:
        if any((model, set_, fix, from_, output, *named.values())):
            raise PlannerError("bad_usage", "--runs takes its inputs from the file.", "Keep only --cluster and --json.")
        _price_runs(runs, cluster, as_json)
        return
    flags.guard_output(output, model, cluster, from_)
    if from_:
        _price_job(from_, model, cluster, flags.settings_from(set_, fix, **named), output, as_json)
        return
    if model is None:
        raise PlannerError(
            "bad_usage", "No model was given.", "Name one, as in `planner estimate gpt2 --cluster dgx-h100`."
        )
    from planner.workflows.planning.estimate import estimate_plan

    flags.emit(estimate_plan(flags.inputs_from(model, cluster, set_, fix, **named)), output, as_json)


def _price_job(
    path: Path, model: str | None, cluster: str | None, settings: dict[str, Any], output: Path | None, as_json: bool
) -> None:
    from planner.workflows.existing_job.price import estimate_from

    flags.emit(estimate_from(path, model, cluster, settings), output, as_json)


def _price_runs(path: Path, cluster: str | None, as_json: bool) -> None:
    from planner.cluster.load import load_cluster
    from planner.report.terminal.runs import show_runs
    from planner.report.text import warn
    from planner.workflows.measurements.runs import answer_to, doubts, read_rows

    rows, hardware = read_rows(path), load_cluster(cluster) if cluster else None
    for doubt, name in {doubt: row["id"] for row in reversed(rows) for doubt in doubts(row)}.items():
        warn(f"{path}, {name}: {doubt}")  # once, at the first row that has it
    answers = [answer_to(row, hardware) for row in rows]
    if as_json:
        flags.print_json(answers)
    else:
        show_runs(rows, answers)
