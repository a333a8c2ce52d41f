"""Attention over the keys that an indexer selects, and the indexer (DeepSeek-V3.2, section 2.1, and DeepSeek-V4).

Trainers with kernels for it gather each query's keys, which all heads share. transformers' own code scores every key,
and masks those that were not selected.
"""

from __future__ import annotations

from collections.abc import Iterator

from planner.cost.layer.operators.attention import FUSED_BACKWARD_RATIO, heads_of
from planner.cost.layer.operators.kind import OpContext, OpCost, OperatorKind, Transfer
from planner.model.graph import Op, Sparsity
from planner.plan.job import Job

INDEX_BYTES = 4


def _sparsity(op: Op) -> Sparsity:
    assert op.sparsity
    return op.sparsity


def _mean_below(limit: float | None, keys: float) -> float:
    """The mean over a causal sequence's queries of the keys before each, up to a limit."""
    most = min(limit or keys, keys)
    return most - most**2 / (2 * keys)


def _document(job: Job) -> float:
    return min(job.seq_len or 1, job.mean_document_len or job.seq_len or 1)


def _mean_selected(op: Op, job: Job) -> float:
    sparsity = _sparsity(op)
    return _mean_below(sparsity.selected, _document(job) / sparsity.compression)


def _mean_keys(op: Op, job: Job) -> float:
    window = heads_of(op).window
    return _mean_selected(op, job) + (_mean_below(window, _document(job)) if window else 0)


def _is_masked(context: OpContext) -> bool:
    """Whether the software runs the model's own code, which has no kernel for sparsity."""
    return "rms_norm" in context.software.eager


def _shared_keys(size_bytes: float, context: OpContext) -> Iterator[Transfer]:
    """Under cp any key may be selected, so every rank gathers them all."""
    if context.shard.cp > 1:
        yield Transfer("context", "all_gather", size_bytes * context.shard.cp, forward=True)
        yield Transfer("context", "reduce_scatter", size_bytes * context.shard.cp, forward=False)


class SparseAttention(OperatorKind):
    takes_traced_bytes = False
    unmeasured = "sparse attention"

    def forward_flops(self, op: Op, job: Job) -> float:
        heads = heads_of(op)
        return 2 * op.rows.at(job.seq_len or 0) * _mean_keys(op, job) * heads.heads * (heads.head_dim + heads.value_dim)

    def cost(self, op: Op, context: OpContext) -> OpCost:
        kernels = context.kernels
        sparsity = _sparsity(op)
        heads = heads_of(op)
        rows, width_in, width_out = context.shape(op)
        local_heads = heads.heads / context.shard.tp
        output_bytes = rows * width_out * kernels.element_bytes
        if _is_masked(context):
            keys = (context.job.seq_len or 0) * (1 / sparsity.compression + bool(heads.window))
            widths = heads.head_dim + heads.value_dim
            # The mask is saved. With sinks the code writes out every head's scores, and saves them twice.
            lookup_bytes = rows * keys * kernels.element_bytes * (1 + 2 * local_heads * heads.sinks)
            saved_bytes = rows * width_in * kernels.element_bytes + lookup_bytes
            moved_bytes = 3 * lookup_bytes
        else:  # the up-projections are absorbed, so that every head reads one latent key
            keys = _mean_keys(op, context.job)
            widths = sparsity.key_dim + sparsity.value_dim
            lookup_bytes = rows * keys * INDEX_BYTES
            saved_bytes = rows * (local_heads * widths + sparsity.key_dim) * kernels.element_bytes + lookup_bytes
            moved_bytes = saved_bytes
        math_s = 2 * rows * keys * local_heads * widths / kernels.attention_flops_per_s("flash2")
        return OpCost(
            forward_s=math_s + kernels.stream_s(moved_bytes, 2),
            backward_s=FUSED_BACKWARD_RATIO * math_s + kernels.stream_s(2 * moved_bytes, 4),
            forward_launches=2,
            backward_launches=4,
            saved_bytes=saved_bytes,
            output_bytes=output_bytes,
            working_bytes=saved_bytes,
        )

    def transfers(self, op: Op, cost: OpCost, context: OpContext) -> Iterator[Transfer]:
        sparsity = _sparsity(op)
        keys = context.shape(op).rows / sparsity.compression
        yield from _shared_keys(keys * sparsity.key_dim * context.kernels.element_bytes, context)


class IndexerScoring(OperatorKind):
    """Scores every earlier key with a few narrow heads. It learns only from the keys that it selected."""

    takes_traced_bytes = False
    unmeasured = "sparse attention"

    def forward_flops(self, op: Op, job: Job) -> float:
        keys = _document(job) / _sparsity(op).compression / 2
        return 2 * op.rows.at(job.seq_len or 0) * keys * op.width_in

    def training_flops(self, op: Op, job: Job, training: str) -> float:
        backward = 2 * 2 * op.rows.at(job.seq_len or 0) * _mean_selected(op, job) * op.width_in
        return self.forward_flops(op, job) + backward * (training == "trained")

    def cost(self, op: Op, context: OpContext) -> OpCost:
        kernels = context.kernels
        sparsity = _sparsity(op)
        rows, width_in, width_out = context.shape(op)
        keys = (context.job.seq_len or 0) / sparsity.compression
        score_bytes = rows * keys * 4
        output_bytes = rows * min(width_out, keys) * INDEX_BYTES
        if _is_masked(context):  # in fp32, a matrix for each head, and with no gradient
            score_bytes *= width_in / sparsity.key_dim
            math_s = 2 * rows * keys * width_in / (kernels.device.fp32_tflops * 1e12)
            return OpCost(math_s + kernels.stream_s(6 * score_bytes, 8), 0, 8, 0, 0, output_bytes, 3 * score_bytes)
        pair_s = 2 * rows * width_in / kernels.attention_flops_per_s("flash2")
        input_bytes = rows * width_in * kernels.element_bytes
        backward_s = FUSED_BACKWARD_RATIO * pair_s * _mean_selected(op, context.job)
        return OpCost(
            forward_s=pair_s * _document(context.job) / sparsity.compression / 2 + kernels.stream_s(2 * score_bytes, 3),
            backward_s=backward_s + kernels.stream_s(2 * input_bytes, 3),
            forward_launches=3,
            backward_launches=3,
            saved_bytes=input_bytes,
            output_bytes=output_bytes,
            working_bytes=score_bytes,
        )

    def transfers(self, op: Op, cost: OpCost, context: OpContext) -> Iterator[Transfer]:
        sparsity = _sparsity(op)
        keys = context.shape(op).rows / sparsity.compression
        yield from _shared_keys(keys * sparsity.key_dim * context.kernels.element_bytes, context)
