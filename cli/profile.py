"""`planner profile`."""

from __future__ import annotations

from typing import Annotated

from typer import Option

from . import flags, options


def command(
    model: options.Model,
    from_code: Annotated[bool, Option("--from-code", help="Trace transformers' own code for the config.")] = False,
    measure: Annotated[bool, Option("--measure", help="Trace it, and time each distinct layer here.")] = False,
    seq_len: options.SeqLen = None,
    output: options.Output = None,
    as_json: options.Json = False,
) -> None:
    """Show a model's layer graph, and save it as a profile."""
    from planner.files import to_json, write_text
    from planner.plan.keys import count_of
    from planner.report import text
    from planner.report.terminal.profile import show
    from planner.workflows.inputs.profile import profile

    if output:
        flags.guard_json_output(output, model)
    length = None if seq_len is None else count_of(seq_len, "--seq-len", 1024)
    with text.progress("Measuring layers" if measure else "Reading the model") as progress:
        profiled = profile(model, seq_len=length, from_code=from_code, measure=measure, progress=progress)
    for warning in profiled.warnings:
        text.warn(warning)
    if output:
        write_text(output, to_json(profiled.document()))
    if as_json:
        flags.print_json(profiled.document())
        return
    show(profiled)
    if output:
        text.heading("Next")
        text.line("  " + text.command("planner", "recommend", output, "--cluster", "dgx-h100"))
