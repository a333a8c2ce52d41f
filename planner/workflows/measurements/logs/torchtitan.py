"""torchtitan's log."""

from __future__ import annotations

import re
from typing import Any

from planner.workflows.measurements.logs.log import (
    NUMBER,
    Log,
    LogFormat,
    Size,
    by_step,
    intervals_of,
    last_number,
    number,
    stated,
)

_STEP = re.compile(
    rf"(?<!validate )step: *(\d{{1,9}}) +loss:.{{0,80}}?memory: *({NUMBER})GiB.{{0,20}}? [tw]ps: *({NUMBER})"
)
_START = re.compile(r"Starting job: |Building (?:\d-D )?device mesh with")
_LISTED_MESH = re.compile(r"device mesh with [\[(]([\w', ]{0,200})[\])], [\[(]([\d, ]{0,100})[\])]")
_NAMED_MESH = re.compile(r"device mesh with parallelism: ((?:\w{1,30}=\d{1,9}(?:, )?){1,12})")


def _mesh(text: str) -> dict[str, int] | None:
    if named := _NAMED_MESH.search(text):
        return {name: int(size) for name, size in re.findall(r"(\w+)=(\d+)", named[1])}
    if listed := _LISTED_MESH.search(text):
        return dict(zip(re.findall(r"\w+", listed[1]), map(int, re.findall(r"\d+", listed[2])), strict=False))
    return None


def _degrees(mesh: dict[str, int]) -> dict[str, Any]:
    shards = 1
    for name in ("dp", "dp_shard", "dp_shard_mod_ep", "dp_shard_in_ep"):
        shards *= mesh.get(name, 1)
    degrees = {name: mesh.get(name, 1) for name in ("tp", "pp", "cp")} | {"dp": shards * mesh.get("dp_replicate", 1)}
    return degrees | stated(ep=mesh.get("ep"), shard_size=shards * degrees["cp"] if shards > 1 else None)


def _read(text: str, size: Size) -> Log:
    log = Log()
    if (mesh := _mesh(text)) is not None:
        log.layout = _degrees(mesh)
        log.job["devices"] = log.layout["dp"] * log.layout["tp"] * log.layout["pp"] * log.layout["cp"]
    if log.layout.get("pp") == 1:  # a pipeline cuts the local batch further
        log.layout |= stated(micro_batch=last_number("local batch size ", text))
    if applied := re.search("Applied (selective|full) activation checkpointing", text):
        log.layout["recompute"] = applied[1]
    device = re.search(r"capacity: (.{1,80}?) with [\d.]+GiB", text)
    log.job |= stated(
        global_batch=last_number("global batch size ", text),
        seq_len=last_number("sequence length |maximum context length ", text),
        batch_tokens=next((number(each) for each in re.findall(rf"({NUMBER}) tokens per train step", text)), None),
        parameters=last_number(r"Model .{1,80}? size: ", text),
        device=device and device[1],
    )
    lines = [(int(step), number(memory), number(rate)) for step, memory, rate in _STEP.findall(text)]
    device_tokens = size.global_batch * size.seq_len / size.devices
    log.intervals = intervals_of((step, device_tokens / rate) for step, _, rate in lines if rate)
    steps = by_step((step, memory) for step, memory, _ in lines)
    if len(steps) > 1 and (peak_gib := max(list(steps.values())[1:])):
        log.peak_memory_gib = peak_gib
        log.memory_kind = "reserved"
    if "memory allocation retries" in text:
        log.notes.append("the allocator had to retry, so the run is at the edge of memory, and its time is suspect")
    return log


TORCHTITAN = LogFormat("torchtitan", ("torchtitan",), _START, _STEP, _read)
