"""The gradients of a whole, unsplit model, tensor by tensor in the order that the backward pass finishes them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from planner.cost.layer.layer_types import LayerType
from planner.cost.layer.operators import kind_of
from planner.cost.layer.tuning import adapted_widths, training_of
from planner.cost.workload import Workload, cached
from planner.model.graph import Op
from planner.plan.lossy import POWERSGD_RANK

POWERSGD_LEAST_SAVING = 2  # a matrix that would shrink by less is sent whole, as in PyTorch's hook


class Tensor(NamedTuple):
    elements: float
    low_rank: float  # the values that PowerSGD sends for it
    layer: int  # its index
    before: float  # the share of that layer's work that lies before it in the forward pass


def low_rank_values(rows: float, columns: float) -> float:
    factors = POWERSGD_RANK * (rows + columns)
    return factors if factors * POWERSGD_LEAST_SAVING < rows * columns else rows * columns


@cached
def tensors_of(workload: Workload) -> Sequence[Tensor]:
    """The model's gradients, last layer first. A tied weight is finished by the layer that owns it, the earlier one."""
    own = {layer_type: list(_of_layer(workload, layer_type)) for layer_type in workload.type_counts}
    layers = enumerate(workload.layer_types)
    return [tensor._replace(layer=index) for index, layer_type in layers for tensor in own[layer_type]][::-1]


def _of_layer(workload: Workload, layer_type: LayerType) -> Iterator[Tensor]:
    ops = layer_type.body.ops
    flops = [kind_of(op).forward_flops(op, workload.job) * kind_of(op).has_weight_matrix for op in ops]
    total = sum(flops) or 1
    done = 0.0
    for op, own in zip(ops, flops, strict=True):
        for rows, columns in shapes_of(op, layer_type, workload.job.adapter_rank):
            yield Tensor(rows * columns, low_rank_values(rows, columns), 0, done / total)
        done += own


def shapes_of(op: Op, layer_type: LayerType, adapter_rank: int) -> list[tuple[float, float]]:
    """The shapes of an operator's trained tensors: a matrix for each part, all experts stacked, and any biases."""
    if widths := adapted_widths(op, layer_type.training):
        return [shape for width in widths for shape in ((adapter_rank, op.width_in), (width, adapter_rank))]
    if training_of(op, layer_type.training) != "trained" or not op.parameters:
        return []
    rows = op.width_out * max(1, op.experts)
    if (kind_of(op).has_weight_matrix or op.kind == "embedding") and op.parameters >= rows * op.width_in:
        bias = (op.parameters - rows * op.width_in) / op.parts
        return [(rows / op.parts, op.width_in), *[(1, bias)] * (bias > 0)] * op.parts
    vectors = 2 if op.parameters == 2 * op.width_out else 1  # a norm's scale and shift
    return [(1, op.parameters / vectors)] * vectors
