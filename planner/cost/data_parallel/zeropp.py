"""ZeRO++'s quantised traffic for one layer and micro-batch, as DeepSpeed issues it."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from planner.cost.data_parallel.gradient_tensors import shapes_of
from planner.cost.layer.kinds import Unit
from planner.cost.network.process_groups import Call, Group
from planner.cost.pricing import Pricing
from planner.plan.layout import Layout

WEIGHT_BYTES, GRADIENT_BYTES = 1, 0.5  # per element
SCALED_ELEMENTS = 8000  # weights that share one fp32 scale


def gathers(layout: Layout, group: Group, elements: float) -> list[Call]:
    sizes_bytes = (elements * WEIGHT_BYTES, 4 * elements / SCALED_ELEMENTS)
    return [Call("weights", "all_gather", group, size_bytes, layout.all_gather) for size_bytes in sizes_bytes]


def reductions(pricing: Pricing, unit: Unit, layout: Layout, everyone: Group) -> list[Call]:
    """A matrix and its scales go all-to-all within the node, and their sums all-to-all between the nodes.

    A vector, or a matrix that does not divide among twice the ranks, is reduce-scattered as it is.
    """
    local = pricing.cluster.devices_per_node
    inside, across, _ = pricing.sites(replace(layout, shard_size=local))[0].dense
    shapes = Counter(shape for op in unit.body.ops for shape in shapes_of(op, unit, pricing.job.adapter_rank))
    calls = []
    for (rows, columns), count in shapes.items():
        if rows == 1 or rows * columns % (2 * everyone.ranks):
            size_bytes = rows * columns * pricing.element_bytes
            calls.append(Call("gradients", "reduce_scatter", everyone, size_bytes, layout.reduce_scatter, count))
            continue
        for size_bytes in (rows * columns * GRADIENT_BYTES, 4 * max(rows, columns, everyone.ranks)):
            calls.append(Call("gradients", "all_to_all", inside, size_bytes, times=count))
            calls.append(Call("gradients", "all_to_all", across, size_bytes / local, times=count))
    return calls
