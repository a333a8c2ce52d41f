"""Arguments and flags that several commands share."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from planner.errors import PlannerError

from . import completion


def output_file(typed: str) -> Path:
    """The path of a file to write. `Path` alone would drop the slash that marks a folder."""
    if typed.endswith(("/", "/.", os.sep)):
        raise PlannerError("unwritable_file", f"Cannot write {typed}: it names a folder.", "Add a file's name.")
    return Path(typed)


_MODEL_HELP = "A config.json or its folder, a profile, a plan, file.py:factory, a built-in name or a Hugging Face id."

Model = Annotated[
    str, Argument(metavar="MODEL", help=_MODEL_HELP, show_default=False, autocompletion=completion.models)
]
OptionalModel = Annotated[
    str | None, Argument(metavar="MODEL", help=_MODEL_HELP, show_default=False, autocompletion=completion.models)
]
PlanFile = Annotated[Path, Argument(metavar="PLAN", help="A saved plan.", show_default=False)]
Cluster = Annotated[
    str | None,
    Option(
        "--cluster",
        metavar="C",
        help="A built-in name, a count and a device, 'local', or a file.",
        autocompletion=completion.clusters,
    ),
]
Nodes = Annotated[int | None, Option("--nodes", metavar="N", help="Number of nodes.")]
DevicesPerNode = Annotated[int | None, Option("--devices-per-node", metavar="D", help="Devices used in each node.")]
Hosts = Annotated[
    str | None, Option("--hosts", metavar="LIST", help="The allotted hosts, as a Slurm host list: gpu[01-16].")
]
SeqLen = Annotated[str | None, Option("--seq-len", metavar="S", help="Tokens per sequence, as 8192 or 8k.")]
GlobalBatch = Annotated[str | None, Option("--global-batch", metavar="B", help="Sequences or samples per step.")]
BatchTokens = Annotated[str | None, Option("--batch-tokens", metavar="N", help="Tokens per step, as 4M (4 × 2^20).")]
Precision = Annotated[
    str | None,
    Option(
        "--precision",
        metavar="P",
        help="fp32, fp16, bf16 (default), fp8, fp8-blockwise, mxfp8 or nvfp4.",
        autocompletion=completion.precisions,
    ),
]
Task = Annotated[
    str | None, Option("--task", metavar="TASK", help="pretrain, sft, dpo or distill. With an adapter, sft by default.")
]
Target = Annotated[
    str | None,
    Option(
        "--target",
        metavar="T",
        help="megatron, deepspeed, torchtitan, accelerate, pytorch, trl, axolotl, llamafactory or any (default).",
        autocompletion=completion.targets,
    ),
]
Set = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="An input; see `planner list keys`.", autocompletion=completion.inputs),
]
Fix = Annotated[
    list[str] | None,
    Option(
        "--fix", metavar="KEY=VALUE", help="Pin a layout key to a value or a list.", autocompletion=completion.decisions
    ),
]
Allow = Annotated[list[str] | None, Option("--allow", metavar="NAME", help="Permit a lossy or stale method.")]
Tokens = Annotated[str | None, Option("--tokens", metavar="N", help="Tokens in the whole run, as 2T: days and cost.")]
Output = Annotated[Path | None, Option("-o", "--output", metavar="FILE", parser=output_file, help="Save the result.")]
Html = Annotated[
    Path | None, Option("--html", metavar="FILE", parser=output_file, help="Save a page of charts that works offline.")
]
Json = Annotated[bool, Option("--json", help="Print only JSON on stdout.")]
