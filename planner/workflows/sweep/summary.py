"""A sweep's points, and what they say: the fewest nodes, the end of scaling, and the cheapest run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import Field

from planner.files import Record
from planner.plan.document import Budget, Lossy, Prediction
from planner.plan.layout import Layout

SIZE_KEYS = ("cluster.nodes", "cluster.devices", "cluster.devices_per_node")
LEAST_EFFICIENCY = 0.8  # of the best throughput per device: below it, more devices are not worth their price


class Point(Record):
    at: dict[str, Any] = Field(description="the value of each swept key")
    status: Literal["fits", "nothing_fits", "illegal"]
    reason: str | None = Field(None, description="why there is no plan")
    nodes: int | None = None
    devices: int | None = None
    global_batch: int | None = None
    trainer: str | None = None
    layout: Layout | None = None
    prediction: Prediction | None = None
    budget: Budget | None = None
    lossy: Lossy | None = None
    scaling_efficiency: float | None = Field(None, description="throughput per device over the best of its series")
    notes: list[str] = Field([], description="assumptions and warnings, as sentences")

    @property
    def throughput(self) -> float:
        """Tokens or else samples per second, less what checkpoints and failures take; 0 without a plan."""
        if not self.prediction:
            return 0
        rate = self.prediction.tokens_per_s or self.prediction.samples_per_s
        return rate * (self.budget.goodput if self.budget else 1)


class Series(Record):
    """The points that differ only in the cluster's size. Points are named by their index."""

    at: dict[str, Any] = Field(description="the other keys' values")
    points: list[int] = Field(description="the smallest first")
    smallest: int | None = Field(description="the smallest point that fits")
    scales_to: int | None = Field(description="the largest point with a scaling efficiency of 0.8 or more")
    fastest: int | None = Field(None, description="as the sweep's, among these points")
    cheapest: int | None = Field(None, description="the same")


class Sweep(Record):
    format: Literal[1] = 1
    model: str
    cluster: str | None = Field(None, description="its name, unless it is swept")
    over: list[str]
    points: list[Point]
    series: list[Series] = Field(description="empty unless the cluster's size is swept")
    fastest: int | None = Field(description="the point with the most throughput")
    deadline_days: float | None
    cheapest: int | None = Field(
        description="of those within the deadline; without prices, by hours of one kind of device"
    )
    largest_key: str | None = Field(None, description="of --largest: each point is at the most of it that fits")
    largest: int | None = Field(None, description="the most of that key at any point; null if nothing fits")

    @property
    def comparable(self) -> Sequence[Series | Sweep]:
        """The sets of points that train the same thing: each series if the job or the model differs, or else all."""
        differs = any(key.startswith(("job.", "model")) for series in self.series for key in series.at)
        return self.series if differs and len(self.series) > 1 else [self]


def answered(model: str, keys: list[str], points: Sequence[Point], deadline_days: float | None) -> Sweep:
    points, series = list(points), []
    for others, members in _by_other_keys(keys, points).items():
        fitting = [index for index in members if points[index].prediction]
        rates = {index: points[index].throughput / (points[index].devices or 1) for index in fitting}
        shares = {index: rate / max(rates.values()) for index, rate in rates.items()}
        for index, share in shares.items():
            points[index] = points[index].model_copy(update={"scaling_efficiency": share})
        scales_to = next((index for index in reversed(fitting) if shares[index] >= LEAST_EFFICIENCY), None)
        smallest = next(iter(fitting), None)
        best = {
            "fastest": max(fitting, key=lambda index: points[index].throughput, default=None),
            "cheapest": _cheapest(keys, {index: points[index] for index in members}, deadline_days),
        }
        series.append(Series(at=dict(others), points=members, smallest=smallest, scales_to=scales_to, **best))
    planned = [index for index, point in enumerate(points) if point.prediction]
    return Sweep(
        model=model,
        over=keys,
        points=points,
        series=series,
        fastest=max(planned, key=lambda index: points[index].throughput, default=None),
        deadline_days=deadline_days,
        cheapest=_cheapest(keys, dict(enumerate(points)), deadline_days),
    )


def _by_other_keys(keys: list[str], points: Sequence[Point]) -> dict[tuple[tuple[str, Any], ...], list[int]]:
    groups = defaultdict(list)
    if size := next((key for key in SIZE_KEYS if key in keys), None):
        for index, point in enumerate(points):
            groups[tuple(item for item in point.at.items() if item[0] != size)].append(index)
    return {others: sorted(members, key=lambda i: points[i].at[size or ""]) for others, members in groups.items()}


def _may_differ_in_device(keys: list[str], points: Sequence[Point]) -> bool:
    hardware = [key for key in keys if key == "cluster" or key.split(".")[1] in ("device", "groups")]
    return any(point.at[key] != points[0].at[key] for key in hardware for point in points)


def _cheapest(keys: list[str], points: Mapping[int, Point], deadline_days: float | None) -> int | None:
    budgets = {index: point.budget for index, point in points.items() if point.budget}
    budgets = {index: each for index, each in budgets.items() if not deadline_days or each.days <= deadline_days}
    costs = {index: (each.cost, each.days) for index, each in budgets.items() if each.cost is not None}
    if not costs and not _may_differ_in_device(
        keys, [*points.values()]
    ):  # an hour of one device says nothing of another's
        costs = {index: (each.device_hours, each.days) for index, each in budgets.items()}
    return min(costs, key=costs.__getitem__, default=None)
