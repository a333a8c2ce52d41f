"""Plays a pipeline schedule: each pass starts when its rank is free and the pass that feeds it has ended."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from planner.cost.pipeline.schedules import BACKWARD, FORWARD, WEIGHT, Shape, passes

PLAYED_GROUPS = 3  # of micro-batches; by then the schedule repeats itself
MOST_PASSES = 150_000  # a larger schedule is priced by its closed form

Durations = Sequence[tuple[float, float, float]]  # per chunk: forward, backward, and of that the deferrable part


class Pass(NamedTuple):
    rank: int
    kind: int
    chunk: int
    micro_batch: int
    start_s: float
    end_s: float


def rank_ends_s(shape: Shape, durations: Durations) -> list[float]:
    """When each rank ends its last pass."""
    busy_s = [sum(f + b for f, b, _ in durations[rank :: shape.stages]) for rank in range(shape.stages)]
    if shape.stages == 1:
        return [shape.micro_batches * busy_s[0]]
    played = played_shape(shape)
    if 2 * played.micro_batches * len(durations) > MOST_PASSES:
        slowest, fill = fill_weights(shape, sum(w for *_, w in durations) / sum(busy_s))
        return [slowest * max(busy_s) + fill * sum(busy_s)] * shape.stages
    ends_s = _play(played, durations)[1]
    left = shape.micro_batches - played.micro_batches
    cycle_s = max(busy_s)
    if left > 0 and shape.schedule != "gpipe" and (shape.rounds > 1 or shape.schedule == "zero-bubble"):
        shorter = played._replace(micro_batches=played.micro_batches - shape.group)  # uneven chunks stall the ranks
        cycle_s = max(cycle_s, (max(ends_s) - max(_play(shorter, durations)[1])) / shape.group)
    return [end_s + left * cycle_s for end_s in ends_s]


def fill_weights(shape: Shape, deferrable_share: float) -> tuple[float, float]:
    """The closed form: a step is the first weight times the slowest rank, plus the second times all ranks."""
    fill = (1 - 2 * deferrable_share if shape.schedule == "zero-bubble" else 1) / shape.rounds
    if shape.micro_batches < shape.stages:  # a lone group passes through every chunk of every rank in turn
        share = 1 - deferrable_share if shape.schedule == "zero-bubble" else 1
        short = (shape.micro_batches - 1) / shape.rounds, share
        if short[0] + short[1] * shape.stages > shape.micro_batches + fill * (shape.stages - 1):
            return short
    return shape.micro_batches - max(fill, 0), max(fill, 0)


def played_shape(shape: Shape) -> Shape:
    groups = min(PLAYED_GROUPS, -(-shape.micro_batches // shape.group))
    whole = groups * shape.group
    return shape._replace(micro_batches=whole if shape.rounds > 1 else min(whole, shape.micro_batches))


def played_passes(shape: Shape, durations: Durations) -> Iterator[Pass]:
    """Every pass of a schedule whose groups are whole."""
    lengths_s, ends_s = _lengths_s(shape, durations), _play(shape, durations)[0]
    for (rank, length, _, micro_batch), end_s in zip(_order(shape), ends_s[1:], strict=True):
        yield Pass(rank, length % 3, length // 3, micro_batch, end_s - lengths_s[length], end_s)


def _lengths_s(shape: Shape, durations: Durations) -> list[float]:
    splits = shape.schedule == "zero-bubble"
    return [length for f, b, w in durations for length in (f, b - w * splits, w)]


def _play(shape: Shape, durations: Durations) -> tuple[list[float], list[float]]:
    lengths_s, ends_s, free_s = _lengths_s(shape, durations), [0.0], [0.0] * shape.stages
    for rank, length, feeder, _ in _order(shape):
        fed_s, start_s = ends_s[feeder], free_s[rank]
        free_s[rank] = end_s = (fed_s if fed_s > start_s else start_s) + lengths_s[length]
        ends_s.append(end_s)
    return ends_s, free_s


@lru_cache(maxsize=64)
def _order(shape: Shape) -> list[tuple[int, int, int, int]]:
    """All passes, each after its feeder: (rank, 3 × chunk + kind, the feeder's place from 1 or 0, micro-batch)."""
    last = shape.stages * shape.rounds - 1
    queues = [passes(shape, rank)[::-1] for rank in range(shape.stages)]
    places = {(FORWARD, -1, micro_batch): 0 for micro_batch in range(shape.micro_batches)}
    order: list[tuple[int, int, int, int]] = []
    ranks = list(range(shape.stages))
    while any(queues):
        placed = len(order)
        for rank in ranks:
            queue = queues[rank]
            while queue:
                kind, chunk, micro_batch = queue[-1]
                if kind == FORWARD:
                    feeder = places.get((FORWARD, chunk - 1, micro_batch))
                elif kind == WEIGHT or chunk == last:
                    feeder = 0  # an earlier pass of the same rank
                else:
                    feeder = places.get((BACKWARD, chunk + 1, micro_batch))
                if feeder is None:
                    break
                order.append((rank, 3 * chunk + kind, feeder, micro_batch))
                places[queue.pop()] = len(order)
        assert len(order) > placed, f"{shape} deadlocks"
        ranks.reverse()
    return order
