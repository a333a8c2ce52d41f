"""Megatron-LM's log, and those of its forks."""

from __future__ import annotations

import re

from planner.targets.megatron.read.log import argument_tables, given_arguments
from planner.workflows.measurements.logs.log import (
    NUMBER,
    Log,
    LogFormat,
    Size,
    intervals_of,
    last_number,
    number,
    stated,
)

_STEP = re.compile(
    rf"iteration[ =]+(\d{{1,9}})/ *\d+ \|.{{0,200}}?elapsed[ _]time[ _]per[ _]iteration(?: \(ms\): *|_ms= *)({NUMBER})"
    r"(?:(?:(?!iteration).){0,300}?global[ _]batch[ _]size[:=] *(\d{1,9}))?"
)
_MEMORY = re.compile(
    rf"\[Rank (\d{{1,9}})\] \(after (\d{{1,9}}) iterations\) memory \(MB\).{{0,100}}?max allocated: ({NUMBER})"
    rf".{{0,100}}?max reserved: ({NUMBER})"
)
_COUNTS = ("global_batch_size", "seq_length", "world_size", "num_layers", "hidden_size")


def _read(text: str, size: Size) -> Log:
    table = next((table for _, table in reversed(argument_tables(text)) if "micro_batch_size" in table), {})
    counts = {name: int(table[name]) for name in _COUNTS if re.fullmatch(r"\d{1,12}", table.get(name, ""))}
    lines = [(int(step), number(time_ms) / 1e3, int(batch or 0)) for step, time_ms, batch in _STEP.findall(text)]
    batch = counts.get("global_batch_size") or (lines[-1][2] if lines else 0)
    unset = {name: None for name, value in table.items() if value == "None"}  # which a cut table would not say
    log = Log(arguments=unset | given_arguments(table))
    log.intervals = intervals_of((step, time_s) for step, time_s, own in lines if own in (0, batch))  # it can ramp
    log.job = stated(
        global_batch=batch,
        seq_len=counts.get("seq_length"),
        devices=counts.get("world_size") or last_number("using world size: ", text),
        blocks=counts.get("num_layers"),
        hidden_size=counts.get("hidden_size"),
        parameters=1e9 * (last_number("Total number of parameters in billions: *", text) or 0),
    )
    log.layout = stated(
        tp=last_number("tensor-model-parallel size: ", text),
        pp=last_number("pipeline-model-parallel size: ", text),
        cp=last_number("context-parallel size: ", text),
    )
    if reports := _MEMORY.findall(text):
        later = [report for report in reports if int(report[1]) > 1]
        log.peak_memory_gib = max(number(report[3]) for report in later or reports) / 1024
        log.memory_kind = "reserved"
        # Adam's state arrives at the end of the first step, so that step's figure is no rank's peak.
        log.memory_ranks = len({report[0] for report in later})
    return log


MEGATRON = LogFormat("Megatron", ("megatron",), re.compile("using world size: |- arguments -"), _STEP, _read)
