"""The two operators around routed experts: one sends each row to its expert, and one brings it back."""

from __future__ import annotations

from collections.abc import Iterator

from planner.cost.layer.operators.elementwise import Elementwise, Streams
from planner.cost.layer.operators.kind import OpContext, OpCost, Transfer
from planner.model.graph import Op


class Routing(Elementwise):
    def __init__(self, fused: Streams, eager: Streams, *, towards_experts: bool) -> None:
        super().__init__(fused, eager)
        self.towards_experts = towards_experts

    def transfers(self, op: Op, cost: OpCost, context: OpContext) -> Iterator[Transfer]:
        """Rows go to their experts' ranks, whose tensor group then shares them. The way back undoes both."""
        shard = context.shard
        size_bytes = self.tensor_bytes(op, context)
        for forward in (True, False):
            if shard.ep > 1:
                fan_out = op.rows.per_token or 1
                yield Transfer("expert", "all_to_all", size_bytes, forward, fan_out=fan_out, reach=op.reach)
            if shard.etp > 1:
                collective = "all_gather" if forward == self.towards_experts else "reduce_scatter"
                yield Transfer("expert_tensor", collective, size_bytes * shard.etp, forward)


# Rows are sorted by rank, and again by expert, after a count on the host.
DISPATCH = Routing(Streams(4, 4, 0, 10, 4), eager=Streams(2, 4, 0, 12, 6), towards_experts=True)
COMBINE = Routing(Streams(4, 4, 0, 3, 3), eager=Streams(6, 10, 1, 6, 8), towards_experts=False)
