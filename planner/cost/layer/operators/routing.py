"""The two operators around routed experts: one sends each row to its expert, and one brings it back."""

from __future__ import annotations

from collections.abc import Iterator

from planner.cost.layer.operators.elementwise import Elementwise, Streams
from planner.cost.layer.operators.kind import OpContext, OpCost, Transfer
from planner.model.graph import Op


class RowExchange(Elementwise):
    def __init__(self, fused: Streams, eager: Streams, sorted_once: Streams, *, towards_experts: bool) -> None:
        super().__init__(fused, eager)
        self.sorted_once = sorted_once
        self.towards_experts = towards_experts

    def streams(self, op: Op, context: OpContext) -> Streams:
        dispatcher = context.shard.dispatcher
        is_sorted_once = (dispatcher.has_kernels or dispatcher.broadcasts) and not self.is_eager(op, context)
        return self.sorted_once if is_sorted_once else super().streams(op, context)

    def transfers(self, op: Op, cost: OpCost, context: OpContext) -> Iterator[Transfer]:
        """Rows go to their experts' ranks, whose tensor group then shares them. The way back undoes both."""
        shard = context.shard
        size_bytes = self.tensor_bytes(op, context)
        fan_out = op.rows.per_token or 1
        for forward in (True, False):
            collective = "all_gather" if forward == self.towards_experts else "reduce_scatter"
            if shard.ep > 1 and shard.dispatcher.broadcasts:
                token_bytes = size_bytes / fan_out / context.job.router_imbalance
                yield Transfer("expert", collective, token_bytes * shard.ep, forward)
            elif shard.ep > 1:
                yield Transfer("expert", "all_to_all", size_bytes, forward, fan_out=fan_out, reach=op.reach)
            if shard.etp > 1:
                yield Transfer("expert_tensor", collective, size_bytes * shard.etp, forward)


# Rows are sorted by rank, and again by expert, after a count on the host. Only NCCL's all-to-all needs the first sort.
DISPATCH = RowExchange(Streams(4, 4, 0, 10, 4), Streams(2, 4, 0, 12, 6), Streams(2, 2, 0, 6, 2), towards_experts=True)
COMBINE = RowExchange(Streams(4, 4, 0, 3, 3), Streams(6, 10, 1, 6, 8), Streams(2, 2, 0, 2, 2), towards_experts=False)
