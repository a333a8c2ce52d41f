"""Operators whose time is that of reading and writing their tensors."""

from __future__ import annotations

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from planner.cost.layer.operators.kind import OpContext, OpCost, OperatorKind, Transfer
from planner.model.graph import Op
from planner.plan.job import Job

LOSS_CHUNKS = 8


class Streams(NamedTuple):
    """What an operator moves and keeps, in tensors of its output's size at the activations' precision."""

    forward: float  # read and written
    backward: float
    saved: float
    forward_kernels: int = 1
    backward_kernels: int = 1
    working: float = 2


class Elementwise(OperatorKind):
    """`fused` is its hand-written kernel, and `eager` the same in elementary PyTorch operators, where that differs."""

    def __init__(self, fused: Streams, eager: Streams | None = None) -> None:
        self.fused = fused
        self.eager = eager or fused

    def forward_flops(self, op: Op, job: Job) -> float:
        return 0

    def is_eager(self, op: Op, context: OpContext) -> bool:
        return op.kind in context.software.eager and not context.job.compile

    def streams(self, op: Op, context: OpContext) -> Streams:
        return self.eager if self.is_eager(op, context) else self.fused

    def tensor_bytes(self, op: Op, context: OpContext) -> float:
        shape = context.shape(op)
        return shape.rows * shape.width_out * context.kernels.element_bytes

    def cost(self, op: Op, context: OpContext) -> OpCost:
        streams = self.streams(op, context)
        if context.shard.fused_experts and op.split == "local":  # it runs in the epilogues of the matmuls beside it
            streams = streams._replace(forward=0, backward=streams.saved, forward_kernels=0, backward_kernels=0)
        tensor_bytes = self.tensor_bytes(op, context)
        return OpCost(
            forward_s=context.kernels.stream_s(streams.forward * tensor_bytes, streams.forward_kernels),
            backward_s=context.kernels.stream_s(streams.backward * tensor_bytes, streams.backward_kernels),
            forward_launches=streams.forward_kernels,
            backward_launches=streams.backward_kernels,
            saved_bytes=streams.saved * tensor_bytes,
            output_bytes=tensor_bytes,
            working_bytes=streams.working * tensor_bytes,
        )


class OnResidualStream(Elementwise):
    """Autocast leaves the residual stream in fp32, which doubles these operators' tensors."""

    def is_widened(self, op: Op, context: OpContext) -> bool:
        return context.shard.autocast and op.split == "none"

    def tensor_bytes(self, op: Op, context: OpContext) -> float:
        return super().tensor_bytes(op, context) * (2 if self.is_widened(op, context) else 1)


class LayerNorm(OnResidualStream):
    is_norm = True


class BatchNorm(Elementwise):
    is_norm = True


class RmsNorm(LayerNorm):
    """The eager form goes through fp32 anyway, so autocast adds only to what it saves."""

    def is_widened(self, op: Op, context: OpContext) -> bool:
        return super().is_widened(op, context) and not self.is_eager(op, context)

    def streams(self, op: Op, context: OpContext) -> Streams:
        if self.is_eager(op, context) and super().is_widened(op, context):
            return self.eager._replace(saved=4)
        return super().streams(op, context)


class Resizing(Elementwise):
    """Reads width_in and writes width_out, once each."""

    def __init__(self, *, saves_input: bool) -> None:
        self.saves_input = saves_input

    def streams(self, op: Op, context: OpContext) -> Streams:
        shape = context.shape(op)
        ratio = shape.width_in / shape.width_out if shape.width_out else 0
        return Streams(1 + ratio, 1 + ratio, saved=ratio * self.saves_input)


class Embedding(Elementwise):
    def cost(self, op: Op, context: OpContext) -> OpCost:
        cost = super().cost(op, context)
        if context.training != "trained":
            return cost
        shape = context.shape(op)
        table_bytes = shape.width_in * shape.width_out * context.kernels.element_bytes
        dense_gradient_s = context.kernels.stream_s(4 * table_bytes, kernels=0)  # zeroed, then added to the buffer
        return cost._replace(backward_s=cost.backward_s + dense_gradient_s)


class CrossEntropy(Elementwise):
    """Its tensors have the logits' size."""

    takes_traced_bytes = False

    def __init__(self, in_place: Streams, eager: Streams, one_kernel: Streams, fused_in_fp32: Streams) -> None:
        super().__init__(in_place, eager)
        self.one_kernel = one_kernel
        self.fused_in_fp32 = fused_in_fp32

    def is_eager(self, op: Op, context: OpContext) -> bool:
        return op.kind in context.software.eager

    def tensor_bytes(self, op: Op, context: OpContext) -> float:
        shape = context.shape(op)
        return shape.rows * shape.width_in * context.kernels.element_bytes

    def streams(self, op: Op, context: OpContext) -> Streams:
        streams = super().streams(op, context)
        software = context.software
        if context.shard.loss == "in-place":
            streams = self.one_kernel._replace(working=0)  # the gradient overwrites the logits
        elif context.shard.loss == "fused" and software.fused_loss_in_fp32:
            streams = self.fused_in_fp32 if context.kernels.precision.is_mixed else self.one_kernel
        elif (
            context.shard.loss == "fused"
            or software.compiles_regions
            or (context.job.compile and software.compiles_loss)
        ):
            streams = self.one_kernel
        elif not context.kernels.precision.is_mixed:  # the logits are fp32 already
            streams = streams._replace(forward=streams.forward / 2, backward=streams.backward / 2, saved=1, working=2)
        if context.shard.loss != "chunked":
            copies = context.job.objective.logit_copies  # each is written and read
            return streams._replace(forward=streams.forward + 2 * copies, working=streams.working + copies)
        chunks = max(LOSS_CHUNKS, context.shape(op).rows / (context.software.loss_chunk_rows or inf))
        return streams._replace(
            saved=0,
            working=(streams.saved + streams.working) / chunks,
            forward_kernels=(streams.forward_kernels + 1) * LOSS_CHUNKS,
            backward_kernels=(streams.backward_kernels + 3) * LOSS_CHUNKS,
        )

    def cost(self, op: Op, context: OpContext) -> OpCost:
        return super().cost(op, context)._replace(output_bytes=0)

    def transfers(self, op: Op, cost: OpCost, context: OpContext) -> Iterator[Transfer]:
        """Over split logits, the ranks share the maximum, the label's logit and the sum, in fp32."""
        if context.shard.tp > 1 and op.split == "local":
            yield Transfer("tensor", "all_reduce", 4 * context.shape(op).rows, forward=True, times=3)


_NORM = Streams(2, 5, 1, 1, 2)  # the backward pass reads both tensors again for the weight's gradient

ELEMENTWISE: dict[str, OperatorKind] = {
    "layer_norm": LayerNorm(_NORM),
    "rms_norm": RmsNorm(_NORM, eager=Streams(18, 42, 3, 8, 14, working=8)),  # through fp32, whose copy is saved
    "batch_norm": BatchNorm(Streams(3, 5, 1, 2, 2)),
    "relu": Elementwise(Streams(2, 3, 0)),  # it saves its output, which the next matmul holds anyway
    "gelu": Elementwise(Streams(2, 3, 1)),
    "gelu_composite": Elementwise(Streams(2, 3, 1), eager=Streams(18, 30, 4, 8, 13, working=3)),
    "glu": Elementwise(Streams(3, 5, 2, working=3), eager=Streams(5, 9, 3, 2, 3, working=3)),
    "rope": Elementwise(Streams(2, 2, 0, 2, 2), eager=Streams(10, 16, 0, 10, 18)),
    "softcap": Elementwise(Streams(2, 3, 1), eager=Streams(6, 7, 1, 3, 3)),
    # Fused, it joins the residual addition. A mask is one byte an element.
    "dropout": Elementwise(Streams(0.5, 2.5, 0.5, 0, 1), eager=Streams(2.5, 2.5, 0.5)),
    "add": OnResidualStream(Streams(3, 3, 0)),  # backward: the two branches' gradients are summed
    "embedding": Embedding(Streams(2, 4, 0, 2, 6)),
    "pool": Resizing(saves_input=True),
    "other": Resizing(saves_input=False),
    "loss": CrossEntropy(
        in_place=Streams(15, 11, 2, 10, 4, working=1),  # cast to fp32, then max, subtract, exp, sum and divide
        eager=Streams(7, 11, 2, 4, 4, working=5),  # the peak holds three fp32 copies beside the logits
        one_kernel=Streams(3, 2, 1, 3, 1, working=1),
        fused_in_fp32=Streams(
            11, 5, 2, 4, 2, working=1
        ),  # cast with max, exp with sum, and divide; then scale and cast
    ),
}
