"""Pipeline schedules: the order of each rank's passes, and the micro-batches that it holds meanwhile."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from planner.plan.layout import Layout

FORWARD, BACKWARD, WEIGHT = range(3)


class Shape(NamedTuple):
    schedule: str
    stages: int
    rounds: int  # chunks per rank
    micro_batches: int
    extra: int = 0  # forward passes that a rank runs ahead, beyond what the schedule needs

    @property
    def group(self) -> int:
        """Micro-batches that go through one chunk before the rank turns to its next."""
        return min(self.stages, self.micro_batches)

    def warm_up(self, rank: int) -> int:
        """Forward passes before the rank starts to alternate."""
        total, later = self.micro_batches * self.rounds, self.stages - rank - 1
        if self.schedule == "gpipe":
            return total
        lead = 2 * later if self.schedule == "interleaved" and self.rounds > 1 else later
        return min(total, lead + (self.rounds - 1) * self.group + self.extra)

    def deferred(self, rank: int) -> int:
        """Weight gradients that the rank puts off, to fill the drain with."""
        return rank if self.schedule == "zero-bubble" else 0


def shape_of(layout: Layout, global_batch: int) -> Shape:
    micro_batches = max(1, layout.micro_batches(global_batch))
    schedule = layout.schedule if layout.pp > 1 else "1f1b"
    return Shape(schedule, layout.pp, layout.virtual_stages, micro_batches, int(layout.overlap_experts))


def passes(shape: Shape, rank: int) -> list[tuple[int, int, int]]:
    """(kind, chunk, micro-batch) in the rank's order: warm up, alternate, drain. Groups must be whole."""
    total, warm_up, deferred = shape.micro_batches * shape.rounds, shape.warm_up(rank), shape.deferred(rank)
    group, rounds = shape.group, shape.rounds

    def nth(kind: int, index: int) -> tuple[int, int, int]:
        turn = index // group % rounds
        turn = turn if kind == FORWARD else rounds - 1 - turn
        return kind, turn * shape.stages + rank, index // (group * rounds) * group + index % group

    order = [nth(FORWARD, index) for index in range(warm_up)]
    splits = shape.schedule == "zero-bubble"
    for index in range(total):
        if warm_up + index < total:
            order.append(nth(FORWARD, warm_up + index))
        order.append(nth(BACKWARD, index))
        if splits and index >= deferred:
            order.append(nth(WEIGHT, index - deferred))
    return order + [nth(WEIGHT, index) for index in range(max(0, total - deferred), total) if splits]


def _forwards(shape: Shape) -> int:
    """Of one rank in a step. An interleaved pipeline's last group counts as whole."""
    group, rounds = shape.group, shape.rounds
    return -(-shape.micro_batches // group) * group * rounds if rounds > 1 else shape.micro_batches


def most_in_flight(shape: Shape, rank: int) -> int:
    """Micro-batches, summed over the rank's chunks."""
    # A pass whose weight gradients are put off also keeps its matmuls' output gradients, about as much again.
    waiting = 2 * shape.deferred(rank) + (shape.schedule == "zero-bubble")
    return min(_forwards(shape), shape.warm_up(rank) + waiting + 1)


@lru_cache(maxsize=65536)
def moments(shape: Shape, rank: int) -> tuple[tuple[int, ...], ...]:
    """Micro-batches in flight in each of the rank's chunks, at every moment at which its memory may peak."""
    group, rounds, held = shape.group, shape.rounds, most_in_flight(shape, rank)
    if rounds == 1:
        return ((held,),)
    period = group * rounds

    def done(count: int, turn: int) -> int:
        return count // period * group + min(max(count % period - turn * group, 0), group)

    # Between two changes of chunk the counts move in a straight line, so the extremes lie at the changes.
    last = min(_forwards(shape), held + period)
    forwards = {held, last, *range(held, last, group), *range(-(-held // group) * group, last, group)}
    return tuple(
        sorted({tuple(done(k, turn) - done(k - held, rounds - 1 - turn) for turn in range(rounds)) for k in forwards})
    )
