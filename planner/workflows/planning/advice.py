"""When the counts are awkward: whether fewer nodes, or a nearby batch, is clearly faster."""

from __future__ import annotations

from collections.abc import Iterator
from math import gcd, inf
from typing import NamedTuple

from planner.cluster.load import changed, without_group
from planner.cluster.spec import Cluster
from planner.cost.step import Step
from planner.errors import PlannerError
from planner.plan.document import Advice
from planner.plan.rules import nearest_batches
from planner.search.branch_and_bound import ROUGH, Goal
from planner.search.trainers import TrainerSearch
from planner.workflows.inputs.resolve import Inputs
from planner.workflows.planning.to_plan import prediction_of

CLEARLY = 0.05  # more samples per second
STARVED_MFU = 0.05
MOST_GROUPS = 4  # of nodes, that are each tried left out


class JobResizing(NamedTuple):
    text: str
    settings: dict[str, int]
    cluster: Cluster
    global_batch: int


def advice_for(inputs: Inputs, search: TrainerSearch, step: Step | None) -> list[Advice]:
    """The best change of each kind, the fastest first. Without a `step` to beat, whatever fits."""
    rate = inputs.global_batch / step.time_s if step else 0
    found = []
    for changes in (_fewer_nodes(inputs, step), _other_batches(inputs), _without_groups(inputs)):
        best, wanted = None, rate * (1 + CLEARLY)
        for change in changes:
            goal = Goal(search.margin, ROUGH, change.global_batch / wanted if wanted else inf)
            if entry := search.moved(change.cluster, change.global_batch).fastest(goal):
                wanted = change.global_batch / entry.step.time_s
                gain = f" trains {wanted / rate:.2f}× as fast" if rate else " fits"
                best = Advice(text=change.text.format(gain), settings=change.settings, samples_per_s=wanted)
        found += [best] if best else []
    return sorted(found, key=lambda advice: -advice.samples_per_s)


def _is_awkward(inputs: Inputs) -> bool:
    """Whether the batch leaves a factor of the devices that only the model's own axes can take up."""
    left = (devices := inputs.cluster.devices) // gcd(devices, inputs.global_batch)
    return bool(left & (left - 1))


def _fewer_nodes(inputs: Inputs, step: Step | None) -> Iterator[JobResizing]:
    """Rounder counts; and if a small batch starves the devices, as many as can each take a share of it."""
    cluster, batch = inputs.cluster, inputs.global_batch
    key, count = ("nodes", cluster.nodes) if cluster.nodes > 1 else ("devices_per_node", cluster.devices_per_node)
    counts = set()
    if _is_awkward(inputs):
        counts = {_doubled_below(odd, count) for odd in (1, 3, 5) if odd < count}
    if step and batch % cluster.devices and prediction_of(step).mfu < STARVED_MFU:
        counts |= {max(1, gcd(cluster.devices, batch) * count // cluster.devices)} - {count}
    for fewer in () if cluster.hosts else sorted(counts, reverse=True):
        try:
            smaller = changed(cluster, **{key: fewer})
        except PlannerError:
            continue
        flag = f"--{key.replace('_', '-')} {fewer}"
        yield JobResizing(
            f"With {flag}, which leaves {count - fewer} idle, it{{}}.", {f"cluster.{key}": fewer}, smaller, batch
        )


def _doubled_below(start: int, limit: int) -> int:
    """The largest doubling of `start` that stays below the limit."""
    while 2 * start < limit:
        start *= 2
    return start


def _other_batches(inputs: Inputs) -> Iterator[JobResizing]:
    cluster, batch = inputs.cluster, inputs.global_batch
    if not _is_awkward(inputs):
        return
    multiple = cluster.devices
    while multiple % 2 == 0 and 4 * multiple > batch:
        multiple //= 2
    for other in nearest_batches(batch, multiple):
        share = "share evenly" if multiple == cluster.devices else "share better"
        text = f"With --global-batch {other}, which {cluster.devices} devices {share}, it{{}}."
        yield JobResizing(text, {"job.global_batch": other}, cluster, other)


def _without_groups(inputs: Inputs) -> Iterator[JobResizing]:
    cluster = inputs.cluster
    for index, group in enumerate(cluster.groups if 1 < len(cluster.groups) <= MOST_GROUPS else ()):
        try:
            smaller = without_group(cluster, index)
        except PlannerError:
            continue
        is_last = index == len(cluster.groups) - 1
        name = f"group '{group.name or index + 1}'".replace("{", "{{").replace("}", "}}")
        how = f"--nodes {smaller.nodes}" if is_last else "take it out of the cluster file"
        settings = {"cluster.nodes": smaller.nodes} if is_last else {}
        yield JobResizing(f"Without the nodes of {name} ({how}), it{{}}.", settings, smaller, inputs.global_batch)
