"""The exchange that a stage makes once a step: its gradients before the optimizer, and its weights after it."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from planner.cost.layers import contention_of
from planner.cost.pricing import Pricing
from planner.cost.sharding import copies_reduction, shards_reduction
from planner.cost.sites import Call, Site
from planner.cost.state import gathers_each_pass, gradient_bytes, reduces_each_pass
from planner.plan.layout import Layout

DEFAULT_BUCKET_PER_RANK = 1e6  # elements: Megatron grows its buckets so that each rank's share stays large


class Load(NamedTuple):
    """What a stage sends once a step, whenever it does."""

    reductions: tuple[Call, ...]
    gathers: tuple[Call, ...]

    @property
    def reduce_s(self) -> float:
        return sum([call.time_s for call in self.reductions])

    @property
    def gather_s(self) -> float:
        return sum([call.time_s for call in self.gathers])


class Ready(NamedTuple):
    """A layer's share of the load, and the compute that can run beside its transfer."""

    share: float
    cover_s: float


class Task(NamedTuple):
    """A stretch on the communication stream, in seconds from the end of the stage's last backward pass."""

    name: str
    start_s: float
    end_s: float


def load_of(pricing: Pricing, site: Site, layout: Layout, dense: float, routed: float) -> Load:
    """For so many trained parameters of each kind."""
    software, reductions, gathers = pricing.software, [], []
    reduced_bytes = gradient_bytes(software, pricing.job, layout)
    each_pass = reduces_each_pass(software, layout)
    for elements, sharing in ((dense, site.dense), (routed, site.routed)):
        if not elements or (each_pass and software.sharding == "fsdp"):
            continue
        buckets = ceil(elements / bucket_elements(pricing, layout))
        size, calls = elements / buckets, []
        if not each_pass:
            calls.append(shards_reduction(pricing, layout, sharing.shards, size * reduced_bytes))
        calls.append(copies_reduction(layout, sharing.copies, size * reduced_bytes / sharing.shards.ranks))
        reductions += [call._replace(times=buckets) for call in calls if call.group.ranks > 1]
        if sharing.shards.ranks > 1 and not gathers_each_pass(software, layout):
            size_bytes = size * pricing.element_bytes
            gathers.append(Call("weights", "all_gather", sharing.shards, size_bytes, layout.all_gather, buckets))
    return Load(tuple(reductions), tuple(gathers))


def bucket_elements(pricing: Pricing, layout: Layout) -> float:
    software = pricing.software
    if layout.bucket_mib:
        return layout.bucket_mib * 2**20 / gradient_bytes(software, pricing.job, layout)
    if software.sharding == "fsdp" and layout.zero:  # one block at a time
        blocks = (unit for unit in pricing.unit_counts if unit.role == "block")
        return max(1, *(counts.trained for unit in blocks for counts in pricing.parameters(unit, layout)))
    if software.gradient_buffer and not layout.overlap_grads and not software.bucket_copies:
        return float(2**40)  # the whole buffer at once
    return max(software.bucket_elements, DEFAULT_BUCKET_PER_RANK * layout.replicas * software.overlap_gather)


def overlaps_gather(pricing: Pricing, layout: Layout) -> bool:
    return layout.overlap_grads and (pricing.software.overlap_gather or pricing.software.sharding == "fsdp")


def exposed_s(
    pricing: Pricing, layout: Layout, calls: Sequence[Call], layers: Sequence[Ready], network_share: float
) -> float:
    """What the calls add to a stage's time, when they queue on one stream as `layers` release them.

    The layers come from the model's start, with the compute that is left when each is ready. A gather before the
    forward pass is the same queue with time reversed. `network_share` of that compute is itself traffic between
    nodes, which leaves less of the link to the queue and, unless it has priority, is slowed by it.
    """
    total_s = sum([call.time_s for call in calls])
    if not total_s or not layers:
        return total_s
    shared = network_share * any(call.group.span.crosses_network for call in calls)
    overhang_s = behind_s = 0.0
    for share, cover_s in layers:
        behind_s += share * total_s
        overhang_s = max(overhang_s, behind_s - cover_s * (1 - shared))
    last_bucket_s = sum(call.time_s / call.times for call in calls)
    overhang_s = min(total_s, max(overhang_s, last_bucket_s))
    contention = contention_of(pricing, calls[0].group) + (0 if layout.priority else shared / 2)
    return overhang_s + min(1, contention) * (total_s - overhang_s)


def tasks_of(load: Load, exposed_reduce_s: float) -> list[Task]:
    """The reductions as the timeline shows them, ending when the stage has waited them out."""
    tasks, start_s = [], exposed_reduce_s - load.reduce_s
    for call in load.reductions:
        tasks.append(Task(call.op, start_s, start_s + call.time_s))
        start_s += call.time_s
    return tasks
