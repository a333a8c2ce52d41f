"""The gradients of a whole, unsplit model, tensor by tensor in the order that the backward pass finishes them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from planner.cost.layer.kinds import Unit, adapter_parameters
from planner.cost.pricing import Pricing
from planner.model.graph import Op
from planner.plan.lossy import POWERSGD_RANK

POWERSGD_LEAST_SAVING = 2  # a matrix that would shrink by less is sent whole, as in PyTorch's hook


class Tensor(NamedTuple):
    elements: float
    low_rank: float  # the values that PowerSGD sends for it
    unit: int  # the index of its layer
    before: float  # the share of that layer's work that lies before it in the forward pass


def low_rank_values(rows: float, columns: float) -> float:
    factors = POWERSGD_RANK * (rows + columns)
    return factors if factors * POWERSGD_LEAST_SAVING < rows * columns else rows * columns


def tensors_of(pricing: Pricing) -> Sequence[Tensor]:
    """A tied weight is finished by the layer that owns it, which is the earlier one."""
    tensors: list[Tensor] | None = pricing.memo.get(("tensors",))
    if tensors is None:
        own = {unit: list(_of_unit(pricing, unit)) for unit in pricing.unit_counts}
        forward = [each._replace(unit=index) for index, unit in enumerate(pricing.units) for each in own[unit]]
        tensors = pricing.memo["tensors",] = forward[::-1]
    return tensors


def _of_unit(pricing: Pricing, unit: Unit) -> Iterator[Tensor]:
    ops = unit.body.ops
    work = [op.rows.at(pricing.seq_len) * op.width_in * op.width_out * (op.kind in ("matmul", "conv")) for op in ops]
    total, done = sum(work) or 1, 0.0
    for op, own in zip(ops, work, strict=True):
        for rows, columns in shapes_of(op, unit, pricing.job.adapter_rank):
            yield Tensor(rows * columns, low_rank_values(rows, columns), 0, done / total)
        done += own


def shapes_of(op: Op, unit: Unit, adapter_rank: int) -> list[tuple[float, float]]:
    """Each part has a matrix, and a bias if there are parameters left. A layer's experts are stacked in one."""
    if unit.training == "adapted" and adapter_parameters(op, adapter_rank):
        return [(adapter_rank, op.width_in), (op.width_out / op.parts, adapter_rank)] * op.parts
    if unit.training != "trained" or not op.parameters:
        return []
    rows = op.width_out * max(1, op.experts)
    if op.kind in ("matmul", "conv", "embedding") and op.parameters >= rows * op.width_in:
        bias = (op.parameters - rows * op.width_in) / op.parts
        return [(rows / op.parts, op.width_in), *[(1, bias)] * (bias > 0)] * op.parts
    vectors = 2 if op.parameters == 2 * op.width_out else 1  # a norm's scale and shift
    return [(1, op.parameters / vectors)] * vectors
