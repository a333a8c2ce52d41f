"""The self-contained page of `sweep --html`: a chart for each figure, with a line for each value of the other keys."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

from planner.report.html.charts import SERIES_COLOURS, Scale, Tick, linear_scale, log_scale, render, short
from planner.report.terminal import sweep as words
from planner.workflows.sweep.summary import SIZE_KEYS, Point, Sweep

Reading = tuple[float, float, float]  # the expected value, and the ends of its range


class Mark(NamedTuple):
    x: float
    y: float
    low: float
    high: float
    tip: str


def sweep_page(sweep: Sweep) -> str:
    key = _across(sweep)
    places, ticks = _places([point.at[key] for point in sweep.points])
    groups: dict[str, list[Point]] = defaultdict(list)
    for point in sorted(sweep.points, key=lambda each: places[each.at[key]]):
        groups[words.place_text({name: value for name, value in point.at.items() if name != key})].append(point)
    lines = dict(list(groups.items())[:SERIES_COLOURS])
    figures: dict[str, Callable[[Point], Reading | None]] = {
        f"Throughput, {words.rate_name(sweep)}": _rate,
        "MFU, %": lambda p: _with_range(p, 100 * p.prediction.mfu) if p.prediction else None,
        "Days": lambda p: (p.budget.days, *p.budget.days_range) if p.budget else None,
        "Cost": lambda p: (
            (p.budget.cost, *p.budget.cost_range) if p.budget and p.budget.cost and p.budget.cost_range else None
        ),
    }
    charts = [
        _chart(name, [[(places[p.at[key]], p, read(p)) for p in line] for line in lines.values()], sweep.deadline_days)
        for name, read in figures.items()
        if any(read(point) for line in lines.values() for point in line)
    ]
    return render(
        "sweep.html.j2",
        title=words.sweep_title(sweep),
        sweep=sweep,
        answers=list(words.answers(sweep)),
        notes=words.notes(sweep),
        table=words.sweep_table(sweep),
        marked=[each.fastest if sweep.cheapest is None else each.cheapest for each in sweep.comparable],
        charts=charts,
        across=ticks,
        across_name=words.key_text(key),
        joined=all(_is_number(value) for value in places),
        legend={f"s{index}": name for index, name in enumerate(lines) if name},
        left_out=len(groups) - len(lines),
    )


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _across(sweep: Sweep) -> str:
    """The cluster's size, or else the key with the most values."""
    counts = {key: len({point.at[key] for point in sweep.points}) for key in sweep.over}
    return max(counts, key=lambda key: (key in SIZE_KEYS and counts[key] > 1, counts[key]))


def _places(values: list[Any]) -> tuple[dict[Any, float], list[Tick]]:
    """Numbers lie on a scale, and names evenly in the order given."""
    distinct = list(dict.fromkeys(values))
    if len(distinct) > 1 and all(map(_is_number, distinct)):
        distinct.sort()
        scale = (log_scale if distinct[0] > 0 else linear_scale)(distinct[0], distinct[-1])
        places = {value: scale.at(value) for value in distinct}
    else:
        places = {value: round(100 * (index + 0.5) / len(distinct), 2) for index, value in enumerate(distinct)}
    ticks: list[Tick] = []
    for value, at in places.items():
        label = words.cell_text(value)
        if not ticks or at - ticks[-1].at >= 2 + 0.7 * (len(label) + len(ticks[-1].label)):
            ticks.append(Tick(at, label))
    return places, ticks


def _rate(point: Point) -> Reading | None:
    prediction = point.prediction
    return _with_range(point, prediction.tokens_per_s or prediction.samples_per_s) if prediction else None


def _with_range(point: Point, rate: float) -> Reading:
    assert point.prediction
    low_s, high_s = point.prediction.step_time_range_s
    return rate, rate * point.prediction.step_time_s / high_s, rate * point.prediction.step_time_s / low_s


def _chart(name: str, lines: list[list[tuple[float, Point, Reading | None]]], deadline: float | None) -> dict[str, Any]:
    limits = [deadline] if deadline and name == "Days" else []
    values = [*limits, *(value for line in lines for *_, reading in line for value in reading or ())]
    scale = log_scale(min(values), max(values)) if max(values) > 8 * min(values) else linear_scale(0, max(values))
    series = []
    for index, line in enumerate(lines):
        shift = 1.4 * (index - (len(lines) - 1) / 2)  # so that the ranges do not hide each other
        marks = [reading and _mark(x + shift, point, reading, scale) for x, point, reading in line]
        missing = [(round(x + shift, 2), point) for x, point, _ in line if not point.prediction]
        segments = [(one, other) for one, other in pairwise(marks) if one and other]
        series.append({"marks": list(filter(None, marks)), "segments": segments, "missing": missing})
    return {"name": name, "series": series, "up": scale.ticks(short), "limits": [100 - scale.at(v) for v in limits]}


def _mark(x: float, point: Point, reading: Reading, scale: Scale) -> Mark:
    y, low, high = (round(100 - scale.at(value), 2) for value in reading)
    return Mark(round(x, 2), y, low, high, f"{words.place_text(point.at)}: {short(reading[0])}")
