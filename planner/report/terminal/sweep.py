"""A sweep as a table with its answers, and as CSV."""

from __future__ import annotations

import csv
import io
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from planner.plan.describe import layout_text, value_text
from planner.report import text
from planner.report.terminal.budget import cost_text, days_text, rough, time_unit
from planner.report.terminal.plan import caveat_notes
from planner.workflows.sweep.summary import LEAST_EFFICIENCY, Point, Series, Sweep

STATUS_NAMES = {"nothing_fits": "nothing fits", "illegal": "illegal"}
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def show_sweep(sweep: Sweep) -> None:
    text.paragraph(sweep_title(sweep), bold=True)
    header, rows = sweep_table(sweep)
    text.table(header[:-1], [row[:-1] for row in rows], right=range(len(sweep.over), len(header) - 2))
    places = {place_text(point.at): point.layout for point in sweep.points if point.layout}
    if places:
        text.heading("Layouts")
    for place, layout in places.items():
        text.paragraph(layout_text(layout, brief=True), f"  {place:<{max(map(len, places))}}  ")
    for title, sentences in (("Answers", list(answers(sweep))), ("Notes", notes(sweep))):
        if sentences:
            text.heading(title)
        for sentence in sentences:
            text.paragraph(sentence, "  - ")


def sweep_title(sweep: Sweep) -> str:
    on_cluster = f" on {sweep.cluster}" if sweep.cluster else ""
    return f"{sweep.model}{on_cluster} over {' and '.join(map(key_text, sweep.over))}"


def key_text(key: str) -> str:
    return key.partition(".")[2] or key


def cell_text(value: object) -> str:
    return value if isinstance(value, str) else value_text(value)


def place_text(at: Mapping[str, Any]) -> str:
    return " ".join(f"{key_text(key)}={cell_text(value)}" for key, value in at.items())


def rate_name(sweep: Sweep) -> str:
    return "tokens/s" if any(p.prediction and p.prediction.tokens_per_s for p in sweep.points) else "samples/s"


def sweep_table(sweep: Sweep) -> tuple[list[str], list[list[str]]]:
    """The swept keys, the figures that some point has, and the plan."""
    longest_days = max((point.budget.days for point in sweep.points if point.budget), default=0)
    cells = [_figures(point, rate_name(sweep), longest_days) for point in sweep.points]
    hidden = {
        name for name, key in (("devices", "cluster.devices"), ("batch", "job.global_batch")) if key in sweep.over
    }
    names = dict.fromkeys(name for each in sorted(cells, key=len, reverse=True) for name in each if name not in hidden)
    rows = [
        [*map(cell_text, point.at.values()), *(figures.get(name, "") for name in names), *_plan_cells(point)]
        for point, figures in zip(sweep.points, cells, strict=True)
    ]
    return [*map(key_text, sweep.over), *names, "trainer", "layout"], rows


def _figures(point: Point, rate: str, longest_days: float) -> dict[str, str]:
    cells = {"devices": f"{point.devices:,}", "batch": f"{point.global_batch:,}"} if point.devices else {}
    if prediction := point.prediction:
        cells["step"] = text.seconds(prediction.step_time_s)
        cells[rate] = text.figure(prediction.tokens_per_s or prediction.samples_per_s)
        cells |= {"16-bit MFU": f"{prediction.mfu:.1%}", "GiB": f"{prediction.peak_memory_gib:.1f}"}
    if point.scaling_efficiency:
        cells["scaling"] = f"{point.scaling_efficiency:.0%}"
    if budget := point.budget:
        unit, scale = time_unit(longest_days)
        cells[unit] = "–".join(text.figure(days * scale) for days in budget.days_range)
        cells |= {"cost": "–".join(map(rough, budget.cost_range))} if budget.cost_range else {}
    return cells


def _plan_cells(point: Point) -> tuple[str, str]:
    return point.trainer or STATUS_NAMES[point.status], layout_text(point.layout, brief=True) if point.layout else ""


def answers(sweep: Sweep) -> Iterator[str]:
    """Of the points that were tried."""
    if key := sweep.largest_key:
        for point in sweep.points:
            others = {name: value for name, value in point.at.items() if name != key}
            found = f"is {point.at[key]:,}" if point.prediction else f"was not found: {point.at[key]:,} has no plan"
            yield f"The largest {key_text(key)} that fits {found}" + f" with {place_text(others)}" * bool(others) + "."
        return
    for series in sweep.series:
        prefix = f"With {place_text(series.at)}. " if series.at else ""
        yield prefix + _scaling_text(sweep, series)
    for among in sweep.comparable:
        yield from _best_texts(sweep, among)


def _best_texts(sweep: Sweep, among: Series | Sweep) -> Iterator[str]:
    """The fastest and the cheapest of these points."""
    points = sweep.points if isinstance(among, Sweep) else [sweep.points[index] for index in among.points]
    if among.fastest is not None:
        yield f"Fastest: {place_text(sweep.points[among.fastest].at)}."
    limit = sweep.deadline_days
    count, unit = (limit, "day") if limit and limit >= 1 else (24 * (limit or 0), "hour")
    within = f" within {count:.4g} {unit}{'s' * (count != 1)}" if limit else ""
    budgets = [(point.budget, point) for point in points if point.budget]
    if among.cheapest is not None and (budget := (point := sweep.points[among.cheapest]).budget):
        price = f"cost {cost_text(budget)}" if budget.cost_range else f"{rough(budget.device_hours)} device-hours"
        risk = " The slow end of that range misses the deadline." if limit and budget.days_range[1] > limit else ""
        yield f"Cheapest{within}: {place_text(point.at)}, with {days_text(budget)} and {price}.{risk}"
    elif limit and (timely := [place_text(point.at) for budget, point in budgets if budget.days <= limit]):
        yield f"Expected to end{within}: {', '.join(timely)}."
    elif limit and budgets:
        budget, point = min(budgets, key=lambda pair: pair[0].days)
        yield f"No point ends{within}. The quickest, {place_text(point.at)}, takes {days_text(budget)}."


def _size_text(point: Point) -> str:
    return f"{text.counted(point.nodes or 0, 'node')} ({text.counted(point.devices or 0, 'device')})"


def _scaling_text(sweep: Sweep, series: Series) -> str:
    if series.smallest is None or series.scales_to is None:
        return "No size has a plan."
    least = " Nothing smaller was tried." if series.smallest == series.points[0] else ""
    fewest = f"Fewest that fit: {_size_text(sweep.points[series.smallest])}.{least}"
    fitting = [index for index in series.points if sweep.points[index].prediction]
    last = _size_text(sweep.points[series.scales_to])
    if series.scales_to == fitting[-1]:
        return f"{fewest} Scaling still pays at {last}." if len(fitting) > 1 else fewest
    why = f"past it a device does under {LEAST_EFFICIENCY:.0%} of its best"
    return f"{fewest} Scaling stops paying after {last}: {why}."


def notes(sweep: Sweep) -> list[str]:
    """Each sentence once, with the points that it is about."""
    planned = [point for point in sweep.points if point.prediction]
    holders: dict[str, list[Point]] = defaultdict(list)
    for point in sorted(sweep.points, key=lambda each: each.status == "fits"):
        for sentence in _remarks(point):
            holders[sentence].append(point)
    found = []
    for sentence, own in holders.items():
        more = f" and {len(own) - 3} more" if len(own) > 3 else ""
        where = ", ".join(place_text(each.at) for each in own[:3]) + more
        found.append(sentence if own == planned else f"{where}: {sentence}")
    batch_keys = {"job.global_batch", "job.batch_tokens", "job.seq_len"}
    if len({point.global_batch for point in planned}) > 1 and not batch_keys & set(sweep.over):
        found.append("The default batch differs between these points. Give --global-batch to hold it still.")
    if False in (priced := {point.budget.cost is not None for point in planned if point.budget}):
        mixed = " Points without one rank after those that have one." if True in priced else ""
        found.append(f"For a cost, set cluster.price_per_device_hour.{mixed}")
    return found


def _remarks(point: Point) -> list[str]:
    if not point.prediction:
        return [" ".join((point.reason or "").split())]
    lossy = [f"LOSSY, {point.lossy.method}: {point.lossy.change}."] if point.lossy else []
    return [*lossy, *point.notes, *caveat_notes(point.prediction)]


def sweep_csv(sweep: Sweep) -> str:
    """With a byte order mark, without which Excel reads UTF-8 as its local code page."""
    file = io.StringIO()
    rows = [{**point.at, **_record(point)} for point in sweep.points]
    csv.writer(file).writerows([map(_csv_cell, row) for row in (rows[0], *(each.values() for each in rows))])
    return f"\ufeff{file.getvalue()}"


def _record(point: Point) -> dict[str, Any]:
    def take(part: object, *names: str) -> dict[str, Any]:
        return {name: getattr(part, name, None) for name in names}

    def ranged(part: object, name: str, key: str, label: Callable[[str], str]) -> dict[str, Any]:
        low, high = getattr(part, key, None) or (None, None)
        return take(part, name) | {label("low"): low, label("high"): high}

    return {
        **take(point, "status", "nodes", "devices", "global_batch", "trainer"),
        "layout": point.layout and layout_text(point.layout),
        **ranged(point.prediction, "step_time_s", "step_time_range_s", "step_time_{}_s".format),
        **take(point.prediction, "samples_per_s", "tokens_per_s", "mfu", "peak_memory_gib"),
        **ranged(point.budget, "days", "days_range", "days_{}".format),
        **ranged(point.budget, "cost", "cost_range", "cost_{}".format),
        **take(point.budget, "device_hours", "goodput"),
        "lossy": point.lossy and point.lossy.method,
        **take(point, "scaling_efficiency", "reason"),
    }


def _csv_cell(value: object) -> str:
    """A spreadsheet would run text that starts as a formula does; after an apostrophe it stays text."""
    if isinstance(value, str):
        return f"'{value}" if value.lstrip(" ").startswith(_FORMULA_STARTS) else value
    return "" if value is None else f"{value:.9g}" if isinstance(value, float) else value_text(value)
