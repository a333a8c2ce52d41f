"""One micro-batch through one layer on one rank: its kernels, and the transfers that model parallelism adds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from operator import add
from typing import Literal, NamedTuple

from planner.cost.layer import recompute
from planner.cost.layer.operators import OpCost, Setting, op_cost
from planner.cost.layer.recompute import Redo
from planner.model.graph import Op

Axis = Literal["tensor", "context", "expert", "expert_tensor"]


class Transfer(NamedTuple):
    axis: Axis
    op: str
    size_bytes: float
    forward: bool
    cover_s: float = 0  # compute that does not depend on it, and so always runs beside it
    matmul_s: float = 0  # the matmul that `overlap_tp` can split it under
    times: int = 1
    fan_out: float = 1  # routed rows per token
    reach: float = 1  # the share of the group that they can go to
    redone: bool = True  # whether full recomputation reaches it


class Work(NamedTuple):
    forward_s: float
    backward_s: float
    weight_s: float
    forward_launches: float
    backward_launches: float
    saved_bytes: float
    working_bytes: float
    selective: Redo
    full: Redo
    transfers: tuple[Transfer, ...]

    def joined(self, other: Work) -> Work:
        return Work(
            self.forward_s + other.forward_s,
            self.backward_s + other.backward_s,
            self.weight_s + other.weight_s,
            self.forward_launches + other.forward_launches,
            self.backward_launches + other.backward_launches,
            self.saved_bytes + other.saved_bytes,
            max(self.working_bytes, other.working_bytes),
            Redo(*map(add, self.selective, other.selective)),
            Redo(*map(add, self.full, other.full)),
            self.transfers + other.transfers,
        )

    def scaled(self, forward: float, backward: float) -> Work:
        return self._replace(
            forward_s=self.forward_s * forward,
            backward_s=self.backward_s * backward,
            weight_s=self.weight_s * backward,
            selective=self.selective._replace(time_s=self.selective.time_s * forward),
            full=self.full._replace(time_s=self.full.time_s * forward),
        )


def work_of(ops: Sequence[Op], setting: Setting, input_bytes: float) -> Work:
    costs = [op_cost(op, setting) for op in ops]
    forward_s, backward_s, forward_launches, backward_launches, saved, _, working, weight_s = zip(*costs, strict=True)
    redone = recompute.redone(ops, costs, setting)
    transfers = (
        each if index < redone else each._replace(redone=False)
        for index, op in enumerate(ops)
        for each in _transfers(op, costs[index], setting)
    )
    return Work(
        sum(forward_s),
        sum(backward_s),
        sum(weight_s),
        sum(forward_launches),
        sum(backward_launches),
        sum(saved),
        max(working),
        recompute.selective(ops, costs, setting, input_bytes),
        recompute.full(ops, costs, setting, input_bytes),
        tuple(each for each in transfers if each.forward or setting.training != "frozen"),
    )


def _transfers(op: Op, cost: OpCost, setting: Setting) -> Iterator[Transfer]:
    if op.kind in ("dispatch", "combine"):
        yield from _routing(op, setting)
    elif op.kind == "attention" and setting.shard.cp > 1:
        yield from _context(op, cost, setting)
    elif setting.shard.tp > 1 and not op.experts:
        yield from _tensor(op, cost, setting)


def _tensor(op: Op, cost: OpCost, setting: Setting) -> Iterator[Transfer]:
    """A region opens with a gather and closes with a sum; the backward pass mirrors both."""
    software, element_bytes = setting.software, setting.kernels.element_bytes
    rows, width_in, width_out = setting.shape(op)
    splittable = setting.in_block and op.kind == "matmul"
    forward_s, input_s = cost.forward_s * splittable, (cost.backward_s - cost.weight_s) * splittable
    if op.kind == "loss" and op.split == "local":  # the maximum, the label's logit and the sum, in fp32
        yield Transfer("tensor", "all_reduce", 4 * rows, True, times=3)
    elif op.split == "row" and setting.shard.sequence_parallel:
        yield Transfer("tensor", "reduce_scatter", rows * width_out * element_bytes, True, matmul_s=forward_s)
        yield Transfer("tensor", "all_gather", rows * width_out * element_bytes, False, matmul_s=input_s)
    elif op.split == "row":
        yield Transfer("tensor", "all_reduce", rows * width_out * element_bytes, True)
    elif op.split == "column":
        size_bytes = rows * width_in * element_bytes
        cover_s = cost.weight_s * software.overlap_input_gradient
        if not setting.shard.sequence_parallel:  # DTensor sums each part's gradient on its own
            yield Transfer(
                "tensor", "all_reduce", size_bytes, False, cover_s, times=op.parts if software.dtensor else 1
            )
            return
        yield Transfer("tensor", "all_gather", size_bytes, True, matmul_s=forward_s)
        yield Transfer("tensor", "reduce_scatter", size_bytes, False, cover_s, input_s)
        if software.regather_inputs:
            yield Transfer("tensor", "all_gather", size_bytes, False, cost.backward_s - cost.weight_s)


def _context(op: Op, cost: OpCost, setting: Setting) -> Iterator[Transfer]:
    heads, shard, element_bytes = op.attention, setting.shard, setting.kernels.element_bytes
    assert heads
    rows, width_in, width_out = setting.shape(op)
    if shard.ring:  # each step passes keys and values on under the last attention; backward, their gradients too
        size_bytes = rows * max(heads.kv_heads / shard.tp, 1) * (heads.head_dim + heads.value_dim) * element_bytes
        yield Transfer("context", "send_recv", size_bytes, True, cost.forward_s / shard.cp, times=shard.cp - 1)
        gradient_bytes = size_bytes * (4 / element_bytes if setting.software.dtensor else 1)  # PyTorch sums in fp32
        both_bytes, cover_s = size_bytes + gradient_bytes, cost.backward_s / shard.cp
        yield Transfer("context", "send_recv", both_bytes, False, cover_s, times=shard.cp - 1)
        yield Transfer("context", "send_recv", gradient_bytes, False)
        return
    for forward in (True, False):
        yield Transfer("context", "all_to_all", rows * width_in * element_bytes / 3, forward, times=3)
        yield Transfer("context", "all_to_all", rows * width_out * element_bytes, forward)


def _routing(op: Op, setting: Setting) -> Iterator[Transfer]:
    """Rows go to their experts' ranks, whose tensor group then shares them; `combine` undoes both."""
    shard = setting.shard
    rows, _, width = setting.shape(op)
    size_bytes = rows * width * setting.kernels.element_bytes
    for forward in (True, False):
        if shard.ep > 1:
            yield Transfer("expert", "all_to_all", size_bytes, forward, fan_out=op.rows.per_token or 1, reach=op.reach)
        if shard.etp > 1:
            collective = "all_gather" if forward == (op.kind == "dispatch") else "reduce_scatter"
            yield Transfer("expert_tensor", collective, size_bytes * shard.etp, forward)
