"""What PEFT's adapters add to a linear layer: their kernels, and the tensors that they save."""

from __future__ import annotations

from typing import NamedTuple

from planner.cost.layer.operators.kind import OpContext
from planner.cost.layer.tuning import adapted_widths
from planner.model.graph import Op

MASK_BYTES = 1  # of dropout, per element
DORA_WEIGHT_BYTES = 30  # moved per weight for its norm, in fp32: widened, made from the adapters, scaled, added, read
DORA_OUTPUT_STREAMS = 8  # both branches are scaled by the magnitudes and added, in fp32


class AdapterCost(NamedTuple):
    forward_s: float = 0
    backward_s: float = 0
    forward_launches: float = 0
    backward_launches: float = 0
    saved_bytes: float = 0  # beyond the one input that the layer's parts share
    working_bytes: float = 0


def adapter_cost(op: Op, context: OpContext) -> AdapterCost:
    """The sum over the operator's adapted parts. Code that fuses the parts has one adapter for them all."""
    widths = adapted_widths(op, context.training)
    if not widths:
        return AdapterCost()
    if context.software.fused_matmuls:
        widths = (sum(widths),)
    rows, depth, columns = context.shape(op)
    parts = [_part(rows, depth, columns * width / op.width_out, context) for width in widths]
    total = AdapterCost(*map(sum, zip(*parts, strict=True)))
    return total._replace(
        saved_bytes=total.saved_bytes + _own_inputs_bytes(rows * depth, len(widths), context),
        working_bytes=max(part.working_bytes for part in parts),
    )


def _part(rows: float, depth: float, columns: float, context: OpContext) -> AdapterCost:
    """LoRA's two thin matmuls, whose result is scaled and then added."""
    kernels = context.kernels
    rank = context.job.adapter_rank
    input_bytes = rows * depth * kernels.element_bytes
    output_bytes = rows * columns * kernels.element_bytes
    thin_s = kernels.matmul_s(rows, depth, rank) + kernels.matmul_s(rows, rank, columns)
    drops = context.job.adapter_dropout > 0
    dropout_s = kernels.stream_s(2.5 * input_bytes, 1) * drops
    lora = AdapterCost(
        forward_s=thin_s + kernels.stream_s(5 * output_bytes, 2) + dropout_s,
        backward_s=2 * thin_s + kernels.stream_s(2 * output_bytes + 3 * input_bytes, 2) + dropout_s,
        forward_launches=6 + drops,
        backward_launches=8 + drops,
    )
    if not context.job.dora:
        return lora
    # DoRA takes the norm of the merged weight in every pass. Under dropout the base layer also runs a second time.
    norm_s = kernels.matmul_s(columns, rank, depth) + kernels.stream_s(DORA_WEIGHT_BYTES * depth * columns, 5)
    scaling_s = kernels.stream_s(2 * DORA_OUTPUT_STREAMS * output_bytes, 4)
    base_s = kernels.matmul_s(rows, depth, columns) * drops
    return AdapterCost(
        forward_s=lora.forward_s + norm_s + scaling_s + base_s,
        backward_s=lora.backward_s + scaling_s + base_s,
        forward_launches=lora.forward_launches + 10,
        backward_launches=lora.backward_launches + 6,
        saved_bytes=2 * output_bytes + drops * depth * columns * kernels.element_bytes,  # both branches' outputs
        working_bytes=3 * 4 * depth * columns,  # the weight, the adapters' product and their sum, in fp32
    )


def _own_inputs_bytes(elements: float, adapters: int, context: OpContext) -> float:
    """Under dropout each adapter saves its own input, with the mask."""
    if not context.job.adapter_dropout:
        return 0
    return elements * (adapters * MASK_BYTES + (adapters - 1) * context.kernels.element_bytes)
