"""One micro-batch through one layer on one rank: its kernels, and the transfers that model parallelism adds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from planner.cost.layer.operators import kind_of, op_cost
from planner.cost.layer.operators.kind import OpContext, OpCost, Transfer
from planner.model.graph import Op


class PricedOp(NamedTuple):
    op: Op
    cost: OpCost
    transfers: tuple[Transfer, ...]


class PricedOps(NamedTuple):
    """A layer's dense operators, or its routed ones."""

    priced: tuple[PricedOp, ...]
    context: OpContext
    input_bytes: float
    forward_scale: float = 1  # the measured time over the modelled one


@dataclass(frozen=True, eq=False)
class Work:
    """The sums over a layer's operators."""

    forward_s: float
    backward_s: float
    weight_s: float  # of the backward pass, for the weights' gradients
    forward_launches: float
    backward_launches: float
    saved_bytes: float
    working_bytes: float  # the most of any operator
    forward_transfers: tuple[Transfer, ...]
    backward_transfers: tuple[Transfer, ...]
    parts: tuple[PricedOps, ...]
    routed_launches: tuple[float, float] = (0, 0)  # of each pass's launches, the routed experts'

    def joined(self, other: Work) -> Work:
        """This dense work with the routed experts'."""
        return Work(
            forward_s=self.forward_s + other.forward_s,
            backward_s=self.backward_s + other.backward_s,
            weight_s=self.weight_s + other.weight_s,
            forward_launches=self.forward_launches + other.forward_launches,
            backward_launches=self.backward_launches + other.backward_launches,
            saved_bytes=self.saved_bytes + other.saved_bytes,
            working_bytes=max(self.working_bytes, other.working_bytes),
            forward_transfers=self.forward_transfers + other.forward_transfers,
            backward_transfers=self.backward_transfers + other.backward_transfers,
            parts=self.parts + other.parts,
            routed_launches=(other.forward_launches, other.backward_launches),
        )

    def scaled(self, forward: float, backward: float) -> Work:
        """The same work with each pass so many times as long."""
        return replace(
            self,
            forward_s=self.forward_s * forward,
            backward_s=self.backward_s * backward,
            weight_s=self.weight_s * backward,
            parts=tuple(part._replace(forward_scale=forward) for part in self.parts),
        )


def work_of(ops: Sequence[Op], context: OpContext, input_bytes: float) -> Work:
    """The work of these operators, whose input has so many bytes."""
    costs = [op_cost(op, context) for op in ops]
    priced = tuple(
        PricedOp(op, cost, tuple(kind_of(op).transfers(op, cost, context))) for op, cost in zip(ops, costs, strict=True)
    )
    transfers = [transfer for each in priced for transfer in each.transfers]
    has_backward = context.training != "frozen"
    return Work(
        forward_s=sum([cost.forward_s for cost in costs]),
        backward_s=sum([cost.backward_s for cost in costs]),
        weight_s=sum([cost.weight_s for cost in costs]),
        forward_launches=sum([cost.forward_launches for cost in costs]),
        backward_launches=sum([cost.backward_launches for cost in costs]),
        saved_bytes=sum([cost.saved_bytes for cost in costs]),
        working_bytes=max([cost.working_bytes for cost in costs]),
        forward_transfers=tuple([each for each in transfers if each.forward]),
        backward_transfers=tuple([each for each in transfers if has_backward and not each.forward]),
        parts=(PricedOps(priced, context, input_bytes),),
    )
