"""The log of the `train.py` that an export to pytorch writes."""

from __future__ import annotations

import re

from planner.plan.keys import LAYOUT_KEYS, pinned
from planner.workflows.measurements.logs.log import NUMBER, Log, LogFormat, Size, intervals_of, number

_START = re.compile(r"planned job: (.*)")
_STEP = re.compile(rf"step (\d{{1,9}}): loss \S+ in ({NUMBER}) s(?:, ({NUMBER}) GiB reserved)?")
_JOB_KEYS = ("parameters", "devices", "global_batch", "seq_len")


def _read(text: str, size: Size) -> Log:
    lines = _STEP.findall(text)
    log = Log(intervals=intervals_of((int(step), number(time_s)) for step, time_s, _ in lines))
    if start := _START.search(text):
        keys = dict(re.findall(r"(\w+)=(\S*)", start[1]))
        log.job = {key: int(keys[key]) for key in _JOB_KEYS if re.fullmatch(r"\d{1,18}", keys.get(key, ""))}
        log.layout = pinned({key: value for key, value in keys.items() if key in LAYOUT_KEYS})
    if peaks := [number(peak) for _, _, peak in lines[1:] if peak]:
        log.peak_memory_gib = max(peaks)
        log.memory_kind = "reserved"
    return log


TRAIN_SCRIPT = LogFormat("train.py", ("pytorch",), _START, _STEP, _read)
