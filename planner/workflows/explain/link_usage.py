"""What a step puts on each tier of the fabric."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from pydantic import Field

from planner.cost.network.link_load import Load, link_loads
from planner.cost.network.process_groups import Call
from planner.cost.step import Step
from planner.files import Record

TIERS = ("device", "node", "leaf", "pod", "site")


class Link(Record):
    """The links out of one device, node, leaf, pod or site, under the stage that keeps them busiest."""

    tier: str = Field(description="device: its link to the others in its node or NVLink domain")
    sent_bytes: float = Field(description="in a step")
    busy_s: dict[str, float] = Field(description="at the line rate, by kind of traffic")
    utilisation: float = Field(description="that time over the step's")


def links_of(step: Step) -> list[Link]:
    busiest: dict[str, Link] = {}
    for stage in step.stages:
        sent_bytes, busy_s = defaultdict[str, float](float), {tier: dict[str, float]() for tier in TIERS}
        for call in step.calls(stage):
            for tier, size_bytes, time_s in _loads(call):
                sent_bytes[tier] += call.times * size_bytes
                busy_s[tier][call.traffic] = busy_s[tier].get(call.traffic, 0) + call.times * time_s
        for tier, size_bytes in sent_bytes.items():
            share = sum(busy_s[tier].values()) / step.time_s
            if share > (busiest[tier].utilisation if tier in busiest else 0):
                busiest[tier] = Link(tier=tier, sent_bytes=size_bytes, busy_s=busy_s[tier], utilisation=share)
    return [busiest[tier] for tier in TIERS if tier in busiest]


def _loads(call: Call) -> Iterator[Load]:
    """Inside a node a member sends what it would in a ring, or its part for each neighbour in an all-to-all."""
    span = call.group.span
    yield from link_loads(span, call.op, call.size_bytes, call.algorithm)
    if span.local > 1:
        ring = (span.local - 1) / span.local
        shares = {"all_reduce": 2 * ring, "all_to_all": (span.local - 1) / span.ranks, "send_recv": 1}
        sent_bytes = call.size_bytes * shares.get(call.op, ring)
        yield Load("device", sent_bytes, sent_bytes / span.intra_bytes_s)
