"""What one run's log says, in the same terms for every trainer."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import Any, Literal, NamedTuple

NUMBER = r"\d[\d,]{0,24}(?:\.\d{1,24})?(?:e[+-]?\d{1,2})?"
WARM = 1.25  # an early interval that is so many times the later ones is still warming up
STEADY_WITHIN = 0.25  # of the median, for at least half of the intervals

MemoryKind = Literal["allocated", "reserved", "device"]


class Size(NamedTuple):
    """What turns a printed rate into the time of a step."""

    global_batch: int
    seq_len: int
    devices: int


class Interval(NamedTuple):
    steps: int
    step_time_s: float  # the mean over them


@dataclass
class Log:
    """A fact that the log leaves out is absent."""

    job: dict[str, Any] = field(default_factory=dict)  # keys of a job, and `devices`, `device` and the model's shape
    layout: dict[str, Any] = field(default_factory=dict)
    arguments: Mapping[str, str | None] = field(default_factory=dict)  # Megatron's table
    intervals: list[Interval] = field(default_factory=list)  # in order, without the first, which holds the start-up
    peak_memory_gib: float | None = None
    memory_kind: MemoryKind | None = None
    memory_ranks: int = 1  # ranks that printed it
    notes: list[str] = field(default_factory=list)


class LogFormat(NamedTuple):
    name: str
    trainers: tuple[str, ...]  # those that print it
    start: re.Pattern[str]  # printed as a run starts
    step: re.Pattern[str]  # printed as it trains
    read: Callable[[str, Size], Log]


def number(text: str) -> float:
    return float(text.replace(",", ""))


def last_number(pattern: str, text: str) -> float | None:
    """The number that follows the last match of the pattern."""
    found = re.findall(f"(?:{pattern})({NUMBER})", text)
    return number(found[-1]) if found else None


def stated(**facts: Any) -> dict[str, Any]:
    """The facts that were found, with counts as integers."""
    return {key: round(value) if isinstance(value, float) else value for key, value in facts.items() if value}


def by_step(lines: Iterable[tuple[int, float]]) -> dict[int, float]:
    """One figure for each step of the last run. Every rank may print a step, and a restart counts up again."""
    figures: dict[int, float] = {}
    for step, figure in lines:
        if len(figures) > 1 and step <= next(iter(figures)):
            figures = {}
        figures[step] = figure
    return dict(sorted(figures.items()))


def intervals_of(lines: Iterable[tuple[int, float]]) -> list[Interval]:
    """From lines that each give their step and the mean step time since the line before."""
    times_s = by_step(line for line in lines if 1e-6 < line[1] < 1e6)
    return [Interval(step - before, times_s[step]) for before, step in pairwise(times_s)]


def steady(intervals: Sequence[Interval]) -> list[Interval]:
    """The intervals after the warm-up that agree with each other; none if they are too few."""
    if not intervals:
        return []
    late_s = median(each.step_time_s for each in intervals[len(intervals) // 2 :])
    first = next(index for index, each in enumerate(intervals) if each.step_time_s <= WARM * late_s)
    middle_s = median(each.step_time_s for each in intervals[first:])
    kept = [each for each in intervals[first:] if abs(each.step_time_s / middle_s - 1) <= STEADY_WITHIN]
    agree = 2 * len(kept) >= len(intervals) - first and len(kept) >= min(2, len(intervals) - 1)
    return kept if agree and sum(each.steps for each in kept) >= 2 else []
