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
from planner.workflows.planning.contest import Contest
from planner.workflows.planning.to_plan import prediction_of

CLEARLY = 0.05  # more samples per second
STARVED_MFU = 0.05
MOST_GROUPS = 4  # of nodes, that are each tried left out


class Change(NamedTuple):
    text: str
    settings: dict[str, int]
    cluster: Cluster
    global_batch: int


def advice_for(contest: Contest, step: Step | None) -> list[Advice]:
    """The best change of each kind, the fastest first. Without a `step` to beat, whatever fits."""
    rate = contest.inputs.global_batch / step.time_s if step else 0
    found = []
    for changes in (_fewer_nodes(contest, step), _other_batches(contest), _without_groups(contest)):
        best, wanted = None, rate * (1 + CLEARLY)
        for change in changes:
            goal = Goal(contest.margin, ROUGH, change.global_batch / wanted if wanted else inf)
            if entry := contest.moved(change.cluster, change.global_batch).fastest(goal):
                wanted = change.global_batch / entry.step.time_s
                gain = f" trains {wanted / rate:.2f}× as fast" if rate else " fits"
                best = Advice(text=change.text.format(gain), settings=change.settings, samples_per_s=wanted)
        found += [best] if best else []
    return sorted(found, key=lambda advice: -advice.samples_per_s)


def _is_awkward(contest: Contest) -> bool:
    """Whether the batch leaves a factor of the devices that only the model's own axes can take up."""
    left = (devices := contest.inputs.cluster.devices) // gcd(devices, contest.inputs.global_batch)
    return bool(left & (left - 1))


def _fewer_nodes(contest: Contest, step: Step | None) -> Iterator[Change]:
    """Rounder counts; and if a small batch starves the devices, as many as can each take a share of it."""
    cluster, batch = contest.inputs.cluster, contest.inputs.global_batch
    key, count = ("nodes", cluster.nodes) if cluster.nodes > 1 else ("devices_per_node", cluster.devices_per_node)
    counts = set()
    if _is_awkward(contest):
        counts = {odd << ((count - 1) // odd).bit_length() - 1 for odd in (1, 3, 5) if count > odd}
    if step and batch % cluster.devices and prediction_of(step).mfu < STARVED_MFU:
        counts |= {max(1, gcd(cluster.devices, batch) * count // cluster.devices)} - {count}
    for fewer in () if cluster.hosts else sorted(counts, reverse=True):
        try:
            smaller = changed(cluster, **{key: fewer})
        except PlannerError:
            continue
        flag = f"--{key.replace('_', '-')} {fewer}"
        yield Change(
            f"With {flag}, which leaves {count - fewer} idle, it{{}}.", {f"cluster.{key}": fewer}, smaller, batch
        )


def _other_batches(contest: Contest) -> Iterator[Change]:
    cluster, batch = contest.inputs.cluster, contest.inputs.global_batch
    if not _is_awkward(contest):
        return
    multiple = cluster.devices
    while multiple % 2 == 0 and 4 * multiple > batch:
        multiple //= 2
    for other in nearest_batches(batch, multiple):
        share = "share evenly" if multiple == cluster.devices else "share better"
        text = f"With --global-batch {other}, which {cluster.devices} devices {share}, it{{}}."
        yield Change(text, {"job.global_batch": other}, cluster, other)


def _without_groups(contest: Contest) -> Iterator[Change]:
    cluster = contest.inputs.cluster
    for index, group in enumerate(cluster.groups if 1 < len(cluster.groups) <= MOST_GROUPS else ()):
        try:
            smaller = without_group(cluster, index)
        except PlannerError:
            continue
        is_last = index == len(cluster.groups) - 1
        name = f"group '{group.name or index + 1}'".replace("{", "{{").replace("}", "}}")
        how = f"--nodes {smaller.nodes}" if is_last else "take it out of the cluster file"
        settings = {"cluster.nodes": smaller.nodes} if is_last else {}
        yield Change(f"Without the nodes of {name} ({how}), it{{}}.", settings, smaller, contest.inputs.global_batch)
