"""The kinds of operator, each one object that gives its FLOPs, bytes, launches and model-parallel traffic."""

from __future__ import annotations

from planner.cost.layer.operators.attention import SoftmaxAttention
from planner.cost.layer.operators.elementwise import ELEMENTWISE
from planner.cost.layer.operators.gating import GATING
from planner.cost.layer.operators.kind import OpContext, OpCost, OperatorKind
from planner.cost.layer.operators.matmul import Convolution, Matmul
from planner.cost.layer.operators.routing import COMBINE, DISPATCH
from planner.cost.layer.operators.scan import SCANS
from planner.cost.layer.operators.sparse_attention import IndexerScoring, SparseAttention
from planner.cost.layer.tuning import TunedOp, training_of
from planner.errors import PlannerError
from planner.model.graph import Op

KINDS: dict[str, OperatorKind] = {
    "matmul": Matmul(),
    "conv": Convolution(),
    "attention": SoftmaxAttention(),
    "dispatch": DISPATCH,
    "combine": COMBINE,
    "sparse_attention": SparseAttention(),
    "indexer": IndexerScoring(),
    **ELEMENTWISE,
    **GATING,
    **SCANS,
}


def kind_of(op: Op) -> OperatorKind:
    if op.kind not in KINDS:
        message = f"The operator '{op.name}' is of the kind '{op.kind}', which has no price."
        raise PlannerError("unsupported_model", message, "Use a release of planner that has it.")
    return KINDS[op.kind]


def op_cost(op: Op, context: OpContext) -> OpCost:
    """The operator's bytes for the longest sequences, and its times for those of the mean length."""
    if isinstance(op, TunedOp):
        context = context._replace(training=training_of(op, context.training))
    longest = _cost_at_length(op, context)
    if not context.job.mean_seq_len:
        return longest
    mean = _cost_at_length(
        op, context._replace(job=context.job.model_copy(update={"seq_len": context.job.mean_seq_len}))
    )
    return longest._replace(forward_s=mean.forward_s, backward_s=mean.backward_s, weight_s=mean.weight_s)


def _cost_at_length(op: Op, context: OpContext) -> OpCost:
    """The kind's cost, less the backward pass of a frozen layer, and with what the model's own code saves."""
    kind = kind_of(op)
    cost = kind.cost(op, context)
    if context.training == "frozen":
        return cost._replace(backward_s=0, backward_launches=0, saved_bytes=0, weight_s=0)
    if op.saved_bytes is not None and kind.takes_traced_bytes:
        shape = context.shape(op)
        share = shape.width_in / op.width_in if op.width_in else 1
        return cost._replace(saved_bytes=op.saved_bytes * shape.rows * share * context.kernels.element_bytes / 2)
    runs_own_code = "rms_norm" in context.software.eager and not context.job.compile
    is_norm_in_fp32 = kind.is_norm and (context.shard.autocast or not context.kernels.precision.is_mixed)
    if op.eager_saved and runs_own_code and not is_norm_in_fp32:
        return cost._replace(saved_bytes=cost.saved_bytes + op.eager_saved * cost.output_bytes)
    return cost
