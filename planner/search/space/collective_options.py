"""The collective settings that could beat NCCL's own choices for a layout."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from planner.cost.network.collectives import in_network_available
from planner.cost.network.process_groups import FORCED_OPS, Call
from planner.plan.keys import choices
from planner.search.partition.objective import Surrogate
from planner.search.space.layouts import Keys, Space
from planner.targets.target import PartialLayout

WORTH_FORCING = 0.02  # an algorithm must shorten some call by this share


def collective_settings(space: Space, partial: PartialLayout, surrogate: Surrogate) -> Iterator[Keys]:
    """NCCL takes one algorithm per operation, which every group of the process must then be able to run."""
    calls = list(_calls(surrogate))
    options: dict[str, Sequence[Any]] = {op: algorithms_worth_trying(space, op, calls) for op in FORCED_OPS}
    options["in_network"] = [kind for kind in space.named("in_network") if _switches_reduce(surrogate, kind)]
    for values in product(*options.values()):
        keys = dict(zip(options, values, strict=True))
        if keys["in_network"] == "none" or space.decided(partial, keys):
            yield keys


def _calls(surrogate: Surrogate) -> Iterator[Call]:
    for placement in dict.fromkeys(surrogate.placements):
        traffic = surrogate.reference(placement).traffic
        costs = (surrogate.cost(placement, each, surrogate.ends) for each in surrogate.pricing.type_counts)
        calls = (*traffic.reductions, *traffic.gathers, *(call for cost in costs for call in cost.calls))
        yield from (call for call in calls if call.group.ranks > 1 and call.size_bytes)


def algorithms_worth_trying(space: Space, op: str, calls: Sequence[Call]) -> list[str]:
    """The default, and the algorithms that all these calls can run and that shorten one of them."""
    sizes = dict.fromkeys((call.group, call.size_bytes) for call in calls if call.op == op)
    offered = [group.algorithms(op) for group, _ in sizes] or [("default",)]
    shared = [name for name in offered[0] if name != "in-network" and all(name in each for each in offered)]
    if (pins := choices(space.fix, op)) is not None:
        return [str(name) for name in pins if name in shared or not sizes]
    return [
        name
        for name in shared
        if name == "default"
        or any(group.time_s(op, n, name) < (1 - WORTH_FORCING) * group.time_s(op, n) for group, n in sizes)
    ]


def _switches_reduce(surrogate: Surrogate, kind: str) -> bool:
    if kind == "none":
        return True
    if not surrogate.pricing.cluster.in_network_groups:
        return False
    sharings = (each for placement in surrogate.placements for each in (placement.dense, placement.routed))
    groups = {each.shards if kind == "shards" else each.copies for each in sharings}
    spans = [group.span for group in groups if group.ranks > 1]
    return bool(spans) and all(map(in_network_available, spans))
