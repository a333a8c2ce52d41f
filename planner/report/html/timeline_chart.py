"""The page's timeline: a row for each stage, with its passes above a thin lane for each kind of traffic."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from planner.cost.step import Step
from planner.plan.describe import CAUSE_NAMES
from planner.report import text
from planner.report.html.charts import Tick, round_values, strip_path
from planner.report.terminal.explain import stage_name
from planner.workflows.explain.timeline import COMPUTE, FOLDED, Activity, Slice, activity_of
from planner.workflows.planning.to_plan import TRAFFIC

WANTED_PASSES, MOST_PASSES = 40, 600  # on one rank
LANE, ROW_GAP = 4, 6  # pixels
FOLD_WIDTH = 0.035  # of the chart
DIGIT = 0.006  # of the chart: the width of one in a micro-batch's number


class Stroke(NamedTuple):
    kind: str
    thickness: float
    path: str


class Label(NamedTuple):
    x: float
    y: float
    text: str


class Timeline(NamedTuple):
    height: int
    rows: list[Label]
    strokes: list[Stroke]
    numbers: list[Label]
    ticks: list[Tick]
    fold: tuple[float, float] | None  # its left edge and its width
    legend: dict[str, str]
    activity: Activity


def timeline_of(step: Step, ranks: Sequence[int]) -> Timeline:
    activity = activity_of(step, WANTED_PASSES if step.layout.pp > 1 else 16, MOST_PASSES, ranks)
    slices = [_unfolded(each, activity) for each in activity.slices if each.kind != FOLDED]
    kinds = {each.kind for each in slices if each.stream != COMPUTE}
    lanes = [kind for kind in TRAFFIC if kind in kinds]
    tall = 34 if len(ranks) == 1 else 24 if len(ranks) <= 8 else 15
    pitch = tall + LANE * len(lanes) + ROW_GAP
    tops = {rank: row * pitch for row, rank in enumerate(ranks)}
    left, width = _fold(activity)
    spans: dict[tuple[int, bool, str], list[tuple[float, float]]] = defaultdict(list)
    passes = []
    for each in slices:
        pieces = list(_placed(each, activity))
        spans[each.rank, each.stream == COMPUTE, each.kind] += pieces
        if each.stream == COMPUTE and each.micro_batch is not None and pieces and pieces[0][0] < left:
            passes.append((*pieces[0], tops[each.rank] + tall / 2, str(each.micro_batch + 1)))
    numbers = [
        Label(round(50 * (start + end), 2), y, number)
        for start, end, y, number in passes
        if end - start >= DIGIT * (len(number) + 0.4)
    ]
    strokes = []
    for (rank, computes, kind), own in spans.items():
        y = tops[rank] + (tall / 2 if computes else tall + LANE * (lanes.index(kind) + 0.5) + 0.5)
        path = strip_path(own, y, gap=3 * computes)
        strokes.append(Stroke(kind.replace(" ", "-"), tall if computes else LANE - 1, path))
    names = [*dict.fromkeys(each.kind for each in slices if each.stream == COMPUTE), *lanes]
    return Timeline(
        len(ranks) * pitch,
        [Label(0, top + tall / 2, stage_name(rank, step.layout)) for rank, top in tops.items()],
        strokes,
        numbers if 2 * len(numbers) > len(passes) else [],
        list(_ticks(activity)),
        (round(100 * left, 2), round(100 * width, 2)) if width else None,
        {kind.replace(" ", "-"): CAUSE_NAMES.get(kind, kind) for kind in names},
        activity,
    )


def _unfolded(each: Slice, activity: Activity) -> Slice:
    """With the folded time taken out. A rank's fold begins when the pass that it has begun by then ends."""
    at_s, fold_s = activity.fold_at_s, activity.fold_s
    if each.micro_batch is None:
        start_s, end_s = (min(t, max(at_s, t - fold_s)) for t in (each.start_s, each.end_s))
        return each._replace(start_s=start_s, end_s=end_s)
    shift_s = fold_s * (each.micro_batch >= activity.folded and each.start_s >= (at_s + fold_s) * (1 - 1e-9))
    return each._replace(start_s=each.start_s - shift_s, end_s=each.end_s - shift_s)


def _fold(activity: Activity) -> tuple[float, float]:
    """Where the break in the axis begins, and its width, as shares of the chart."""
    if not activity.fold_s:
        return 1, 0
    width = FOLD_WIDTH if activity.folded < activity.micro_batches else 0.8
    return (1 - width) * activity.fold_at_s / (activity.step_s - activity.fold_s), width


def _placed(each: Slice, activity: Activity) -> Iterator[tuple[float, float]]:
    """As shares of the chart; in two pieces if it straddles the break."""
    left, width = _fold(activity)
    start, end = ((1 - width) * t / (activity.step_s - activity.fold_s) for t in (each.start_s, each.end_s))
    if start < left:
        yield start, min(end, left)
    if end > left and width:
        yield max(start, left) + width, end + width


def _ticks(activity: Activity) -> Iterator[Tick]:
    left, width = _fold(activity)
    shown_s, after_s = activity.step_s - activity.fold_s, activity.fold_at_s + activity.fold_s
    unit, scale = ("s", 1.0) if activity.step_s >= 1 else ("ms", 1e-3)
    stretches = [(0.0, 0.0, left), (after_s, left + width, 1.0)] if width else [(0.0, 0.0, 1.0)]
    for start_s, first, last in stretches:
        length_s = (last - first) * shown_s / (1 - width)
        for time_s in (
            round_values(start_s, start_s + length_s, round(8 * (last - first))) if last > first + 0.2 else ()
        ):
            if (at := first + (last - first) * (time_s - start_s) / length_s) < last - 0.05 * (last == 1):
                yield Tick(round(100 * at, 2), f"{time_s / scale:,.8g} {unit}")
    yield Tick(100, text.seconds(activity.step_s))
