"""ZeRO++'s quantised traffic for one layer and micro-batch, as DeepSpeed issues it."""

from __future__ import annotations

from collections import Counter

from planner.cost.data_parallel.gradient_tensors import shapes_of
from planner.cost.layer.layer_types import LayerType
from planner.cost.memory.model_state import Sharding
from planner.cost.network.process_groups import Call, Group, Placement
from planner.cost.workload import Workload

WEIGHT_BYTES = 1  # per element
GRADIENT_BYTES = 0.5
SCALED_ELEMENTS = 8000  # weights that share one fp32 scale


def gathers(group: Group, elements: float, algorithm: str) -> list[Call]:
    """The calls that gather so many weights in 8 bits, and their scales."""
    sizes_bytes = (elements * WEIGHT_BYTES, 4 * elements / SCALED_ELEMENTS)
    return [Call("weights", "all_gather", group, size_bytes, algorithm) for size_bytes in sizes_bytes]


def reductions(workload: Workload, layer_type: LayerType, placement: Placement, sharding: Sharding) -> list[Call]:
    """A matrix and its scales go all-to-all within the node, and their sums all-to-all between the nodes.

    A vector, or a matrix that does not divide among twice the ranks, is reduce-scattered as it is.
    """
    everyone = placement.dense.shards
    inside, across, _ = placement.by_node
    rank = workload.job.adapter_rank
    shapes = Counter(shape for op in layer_type.body.ops for shape in shapes_of(op, layer_type, rank))
    algorithm = sharding.algorithms.reduce_scatter
    calls = []
    for (rows, columns), count in shapes.items():
        if rows == 1 or rows * columns % (2 * everyone.ranks):
            size_bytes = rows * columns * workload.element_bytes
            calls.append(Call("gradients", "reduce_scatter", everyone, size_bytes, algorithm, count))
            continue
        for size_bytes in (rows * columns * GRADIENT_BYTES, 4 * max(rows, columns, everyone.ranks)):
            calls.append(Call("gradients", "all_to_all", inside, size_bytes, times=count))
            calls.append(Call("gradients", "all_to_all", across, size_bytes / inside.ranks, times=count))
    return calls
