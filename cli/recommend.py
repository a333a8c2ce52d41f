"""`planner recommend`."""

from __future__ import annotations

import gc
from typing import Annotated

from typer import Option

from . import flags, options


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
    task: options.Task = None,
    target: options.Target = None,
    set_: options.Set = None,
    fix: options.Fix = None,
    allow: options.Allow = None,
    tokens: options.Tokens = None,
    top: Annotated[int, Option("--top", metavar="K", min=0, max=50, help="Runners-up of the chosen trainer.")] = 3,
    output: options.Output = None,
    as_json: options.Json = False,
) -> None:
    """Find the fastest plan that fits.

    To fine-tune with LoRA: planner recommend qwen3-8b --cluster 1xrtx-4090 --seq-len 2k --set adapter=lora --target trl
    """
    from planner.report.text import progress
    from planner.workflows.planning.recommend import recommend_plan, without_collections

    flags.guard_output(output, model, cluster)
    inputs = flags.inputs_from(
        model, cluster, set_, fix, nodes=nodes, devices_per_node=devices_per_node, hosts=hosts, seq_len=seq_len,
        global_batch=global_batch, batch_tokens=batch_tokens, precision=precision, target=target, allow=allow,
        task=task,
        tokens=tokens,
    )  # fmt: skip
    with progress("Searching") as report, without_collections():
        plan = recommend_plan(inputs, top, report, parallel=True)
        gc.freeze()  # the process ends before a walk over all that the search made could pay
    flags.emit(plan, output, as_json)
