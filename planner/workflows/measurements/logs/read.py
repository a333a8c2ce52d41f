"""Finds out which trainer wrote a log, and reads its last run."""

from __future__ import annotations

import re
from typing import NamedTuple

from planner.workflows.measurements.logs.huggingface import PROGRESS_BAR, TRAINER
from planner.workflows.measurements.logs.log import Log, LogFormat, Size
from planner.workflows.measurements.logs.megatron import MEGATRON
from planner.workflows.measurements.logs.out_of_memory import MESSAGE, OutOfMemory, out_of_memory
from planner.workflows.measurements.logs.torchtitan import TORCHTITAN
from planner.workflows.measurements.logs.train_script import TRAIN_SCRIPT

FORMATS = (MEGATRON, TORCHTITAN, TRAIN_SCRIPT, TRAINER)  # the others can print DeepSpeed's lines too
_COLOUR = re.compile(r"(?:\x1b|\^\[)\[[\d;]{0,20}[A-Za-z]")


class Printed(NamedTuple):
    where: str
    format: LogFormat | None  # None if it holds nothing but the failure
    log: Log
    failure: OutOfMemory | None


def _plain(text: str) -> str:
    return _COLOUR.sub("", text).replace("\r", "\n").replace("\xa0", " ")


def _format_of(text: str) -> LogFormat | None:
    known = (each for each in FORMATS if each.step.search(text) or each.start.search(text))
    return next(known, TRAINER if PROGRESS_BAR.search(text) else None)


def _last_run(text: str, form: LogFormat) -> str:
    """The text without the runs that ended before the last one started."""
    start = max((found.start() for found in form.start.finditer(text)), default=0)
    ends = [found.end() for pattern in (form.step, MESSAGE) for found in pattern.finditer(text, 0, start)]
    if ends:
        text = text[min(start, text.find("\n", max(ends)) % (len(text) + 1)) :]
    failed = max((found.end() for found in MESSAGE.finditer(text)), default=0)
    has_gone_on = len({found[0] for found in form.step.finditer(text, failed)}) > 2
    return text[failed:] if has_gone_on else text


def read_log(text: str, where: str, size: Size) -> Printed | None:
    """What the last run in the text printed; None if it is no training log."""
    text = _plain(text)
    if not (form := _format_of(text)):
        return Printed(where, None, Log(), failure) if (failure := out_of_memory(text)) else None
    run = _last_run(text, form)
    return Printed(where, form, form.read(run, size), out_of_memory(run))


def is_log(text: str) -> bool:
    return bool(_format_of(_plain(text)) or MESSAGE.search(text))
