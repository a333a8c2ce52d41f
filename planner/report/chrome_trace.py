"""A step in Chrome's trace event format: a process for each pipeline rank, and a thread for each stream."""

from __future__ import annotations

import json
from typing import Any

from planner.plan.describe import CAUSE_NAMES
from planner.report.terminal.plan import title_text
from planner.workflows.explain.explain import Explained
from planner.workflows.explain.timeline import COMPUTE, FOLDED, Activity, Slice, activity_of

WANTED_PASSES = 20_000  # over all ranks


def chrome_trace(explained: Explained) -> str:
    plan, step, _ = explained
    activity = activity_of(step, WANTED_PASSES // plan.layout.pp)
    streams = list(dict.fromkeys([COMPUTE, *(each.stream for each in activity.slices)]))
    threads = {(each.rank, each.stream): 0 for each in activity.slices}
    events: list[dict[str, Any]] = []
    for rank, stage in enumerate(plan.stages):
        events.append(_metadata("process_name", rank, 0, name=f"stage {rank} ({stage.device})"))
        events.append(_metadata("process_sort_index", rank, 0, sort_index=rank))
    for rank, stream in threads:  # a thread's id is unique in the file and no process's, as in a real system
        thread = threads[rank, stream] = len(plan.stages) + 1 + rank * len(streams) + streams.index(stream)
        events.append(_metadata("thread_name", rank, thread, name=CAUSE_NAMES.get(stream, stream)))
    slices = sorted(activity.slices, key=lambda each: each.start_s)
    events += (_event(each, threads[each.rank, each.stream], activity) for each in slices)
    about = {"plan": title_text(plan), "step_time_s": round(step.time_s, 9)}
    return (
        json.dumps({"traceEvents": events, "displayTimeUnit": "ms", "otherData": about}, separators=(",", ":")) + "\n"
    )


def _metadata(kind: str, rank: int, thread: int, **args: Any) -> dict[str, Any]:
    return {"name": kind, "ph": "M", "pid": rank + 1, "tid": thread, "args": args}


def _event(each: Slice, thread: int, activity: Activity) -> dict[str, Any]:
    """Both ends are rounded to whole microseconds, so that neighbours never overlap."""
    start_us, end_us = (round(round(time_s * 1e6, 3)) for time_s in (each.start_s, each.end_s))
    name = f"{activity.folded:,} more micro-batches" if each.kind == FOLDED else CAUSE_NAMES.get(each.kind, each.kind)
    args = {} if each.chunk is None else {"args": {"micro_batch": each.micro_batch, "chunk": each.chunk}}
    category = COMPUTE if each.stream == COMPUTE else "communication"
    where = {"pid": each.rank + 1, "tid": thread, "ts": start_us, "dur": end_us - start_us}
    return {"name": name, "cat": category, "ph": "X", **where, **args}
