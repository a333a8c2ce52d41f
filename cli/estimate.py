"""`planner estimate`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from planner.errors import BAD_INPUT, PlannerError

from . import flags, options

if TYPE_CHECKING:
    from planner.targets.importing.source import Supplied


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
    task: options.Task = None,
    target: options.Target = None,
    set_: options.Set = None,
    fix: options.Fix = None,
    allow: options.Allow = None,
    tokens: options.Tokens = None,
    runs: Annotated[Path | None, Option("--runs", metavar="FILE", help="Price recorded runs, one per line.")] = None,
    from_: Annotated[
        Path | None,
        Option("--from", metavar="FILE", help="Your own launch script, log or trainer's config."),
    ] = None,
    script_args: Annotated[
        str | None, Option("--script-args", metavar="'A B'", help="With --from: the script's own arguments.")
    ] = None,
    env: Annotated[
        list[str] | None, Option("--env", metavar="NAME=VALUE", help="With --from: a variable of the script.")
    ] = None,
    ignore: Annotated[
        list[str] | None,
        Option("--ignore", metavar="NAMES", help="With --from: give a verdict without these settings, or all."),
    ] = None,
    output: options.Output = None,
    as_json: options.Json = False,
) -> None:
    """Price one layout, given by --fix, by a saved plan or by your own launch script or config."""
    named = {
        "nodes": nodes, "devices_per_node": devices_per_node, "hosts": hosts, "seq_len": seq_len,
        "global_batch": global_batch,
        "batch_tokens": batch_tokens, "precision": precision, "target": target, "allow": allow, "tokens": tokens,
        "task": task,
    }  # fmt: skip
    if not from_ and (script_args is not None or env or ignore):
        raise PlannerError("bad_usage", "--script-args, --env and --ignore describe a file.", "Add --from FILE.")
    if runs:
        if any((model, set_, fix, from_, output, *named.values())):
            raise PlannerError("bad_usage", "--runs takes its inputs from the file.", "Keep only --cluster and --json.")
        _price_runs(runs, cluster, as_json)
        return
    flags.guard_output(output, model, cluster, from_)
    if from_:
        from planner.workflows.existing_job.price import estimate_from

        settings = flags.settings_from(set_, fix, **named)
        flags.emit(estimate_from(from_, model, cluster, settings, _supplied(script_args, env, ignore)), output, as_json)
        return
    if model is None:
        raise PlannerError(
            "bad_usage", "No model was given.", "Name one, as in `planner estimate gpt2 --cluster dgx-h100`."
        )
    from planner.workflows.planning.estimate import estimate_plan

    flags.emit(estimate_plan(flags.inputs_from(model, cluster, set_, fix, **named)), output, as_json)


def _supplied(script_args: str | None, env: list[str] | None, ignore: list[str] | None) -> Supplied:
    from planner.targets.importing.source import Supplied

    try:
        arguments = None if script_args is None else shlex.split(script_args)
    except ValueError as error:
        raise PlannerError("bad_usage", f"--script-args: {error}.", "Quote them as for the shell.") from None
    variables = {}
    for pair in env or ():
        name, equals, value = pair.removeprefix("$").partition("=")
        if not (equals and name.isidentifier()):
            raise PlannerError("bad_usage", f"--env got '{pair}'.", "Write --env NAME=VALUE, once for each variable.")
        variables[name] = value
    return Supplied(arguments, variables, [name for names in ignore or () for name in names.split(",")])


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
    if all("error" in answer for answer in answers):
        raise Exit(BAD_INPUT)
