"""What every kind of operator can tell, and all that the answers may depend on."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from math import ceil
from typing import Literal, NamedTuple

from planner.cost.layer.roofline import Kernels
from planner.cost.layer.tuning import Training
from planner.cost.software import Software
from planner.model.graph import Op
from planner.plan.dispatchers import DISPATCHERS, Dispatcher
from planner.plan.job import Job

Axis = Literal["tensor", "context", "context_inner", "expert", "expert_tensor"]


class Shard(NamedTuple):
    """What a layout does to the shapes of a layer's operators."""

    micro_batch: int = 1
    tp: int = 1
    cp: int = 1
    ring: bool = True
    sequence_parallel: bool = False
    autocast: bool = False  # weights and the residual stream are fp32, and each matmul casts its operands
    loss: str = "plain"
    ep: int = 1
    etp: int = 1
    whole_gradients: bool = True  # the rank has a buffer of whole gradients, which a matmul can add to
    cp_inner: int = 1
    dispatcher: Dispatcher = DISPATCHERS["all-to-all"]
    fused_experts: bool = False


class OpShape(NamedTuple):
    """Of one micro-batch on one rank."""

    rows: float
    width_in: float
    width_out: float


class OpContext(NamedTuple):
    """All that an operator's cost depends on, beside the operator."""

    kernels: Kernels
    software: Software
    job: Job
    shard: Shard
    training: Training
    in_block: bool

    def shape(self, op: Op) -> OpShape:
        shard = self.shard
        rows = op.rows.at(self.job.seq_len or 0) * shard.micro_batch / shard.cp
        ways = shard.tp
        if op.experts:  # the busiest expert rank sets the pace; its tensor group works on the same rows
            ways = shard.etp
            rows *= (self.job.router_imbalance if shard.ep > 1 else 1) / shard.tp
            rows *= 1 if op.split == "none" else shard.etp
        elif op.split == "none" and shard.sequence_parallel:
            rows /= shard.tp
        width_in = op.width_in / ways if op.split in ("local", "row") else op.width_in
        width_out = op.width_out / ways if op.split in ("local", "column") else op.width_out
        if self.makes_logits(op):
            width_out = ceil(width_out / self.software.vocabulary_multiple) * self.software.vocabulary_multiple
        return OpShape(rows, width_in, width_out)

    def makes_logits(self, op: Op) -> bool:
        return not self.in_block and op.split == "column"


class OpCost(NamedTuple):
    """Of one micro-batch on one rank."""

    forward_s: float
    backward_s: float
    forward_launches: float
    backward_launches: float
    saved_bytes: float  # for the backward pass
    output_bytes: float
    working_bytes: float  # temporaries of its backward pass
    weight_s: float = 0  # the part of the backward pass that computes the weight's gradient


class Transfer(NamedTuple):
    """A collective or a send that model parallelism adds to one pass of an operator."""

    axis: Axis
    op: str
    size_bytes: float
    forward: bool
    cover_s: float = 0  # compute that does not depend on it, and so always runs beside it
    matmul_s: float = 0  # the matmul that `overlap_tp` can split it under
    times: int = 1
    fan_out: float = 1  # routed rows per token
    reach: float = 1  # the share of the group that they can go to


class OperatorKind(ABC):
    """The FLOPs, bytes and launches of one kind of operator, and how tp and cp split it."""

    has_weight_matrix = False  # it multiplies its rows by width_in × width_out weights, and saves them before it runs
    takes_traced_bytes = True  # what it saves does not depend on the kernel that the job chooses, so a trace tells
    is_norm = False
    unmeasured: str | None = None  # its name in a caveat, if no measured run has checked its price

    @abstractmethod
    def cost(self, op: Op, context: OpContext) -> OpCost:
        """The operator's kernels in both passes."""

    @abstractmethod
    def forward_flops(self, op: Op, job: Job) -> float:
        """The matmul FLOPs of one sample's forward pass, as MFU counts them."""

    def training_flops(self, op: Op, job: Job, training: Training) -> float:
        """The same for both passes. Each of a product's two operands needs a gradient."""
        return self.forward_flops(op, job) * (1 if training == "frozen" else 3)

    def kept_outputs(self, op: Op, context: OpContext) -> int:
        """How many outputs of the operator PyTorch's selective checkpointing counts as too dear to compute again."""
        return 0

    def transfers(self, op: Op, cost: OpCost, context: OpContext) -> Iterator[Transfer]:
        """Its model-parallel traffic. A tensor-parallel region opens with a gather and closes with a sum."""
        if context.shard.tp > 1 and not op.experts:
            if op.split == "column":
                yield from self._opening(op, cost, context)
            elif op.split == "row":
                yield from self._closing(op, cost, context)

    def _splits_under_traffic(self, context: OpContext) -> bool:
        return False

    def _opening(self, op: Op, cost: OpCost, context: OpContext) -> Iterator[Transfer]:
        software = context.software
        shape = context.shape(op)
        size_bytes = shape.rows * shape.width_in * context.kernels.element_bytes
        cover_s = cost.weight_s * software.overlap_input_gradient
        if not context.shard.sequence_parallel:
            times = software.matmuls_in(op) if software.dtensor else 1  # DTensor sums each part's gradient on its own
            yield Transfer("tensor", "all_reduce", size_bytes, forward=False, cover_s=cover_s, times=times)
            return
        splits = self._splits_under_traffic(context)
        input_s = cost.backward_s - cost.weight_s
        yield Transfer("tensor", "all_gather", size_bytes, forward=True, matmul_s=cost.forward_s * splits)
        yield Transfer("tensor", "reduce_scatter", size_bytes, False, cover_s=cover_s, matmul_s=input_s * splits)
        if software.regather_inputs:
            yield Transfer("tensor", "all_gather", size_bytes, forward=False, cover_s=input_s)

    def _closing(self, op: Op, cost: OpCost, context: OpContext) -> Iterator[Transfer]:
        shape = context.shape(op)
        size_bytes = shape.rows * shape.width_out * context.kernels.element_bytes
        if not context.shard.sequence_parallel:
            yield Transfer("tensor", "all_reduce", size_bytes, forward=True)
            return
        splits = self._splits_under_traffic(context)
        input_s = cost.backward_s - cost.weight_s
        yield Transfer("tensor", "reduce_scatter", size_bytes, forward=True, matmul_s=cost.forward_s * splits)
        yield Transfer("tensor", "all_gather", size_bytes, forward=False, matmul_s=input_s * splits)
