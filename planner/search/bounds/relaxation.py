"""A lower bound on the step time of every layout that a few decisions leave open.

It treats the layers as a fluid that the stages share evenly, and that takes the cheapest mix of strategies that fits.
Once the schedule is known, it bounds the surrogate instead, which charges the slowest stage and the bubble in full.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import ceil, inf
from typing import NamedTuple

from planner.cost.layer.layer_cost import overlapped_s, paced_s
from planner.cost.pipeline.schedules import Shape, most_in_flight
from planner.cost.pipeline.timeline import fill_weights
from planner.plan.layout import Strategy
from planner.search.bounds.tables import RECOMPUTES, Passing, PassTotals, Sharding, ShardTotals

BUBBLE_KEPT = 0.85  # of the even pipeline's bubble: uneven stages can hide the rest
MEAN_END = 0.6  # of the bubble has passed when the mean rank ends, and starts to wait for its gradients
UNEVEN = 0.85  # of what the mean chunk holds or sends, the least that is counted for a chunk that may be smaller


class Flow(NamedTuple):
    """What a schedule does to the model's time and memory. Less is better in every field."""

    bubble: float  # in times of one micro-batch through the whole model
    stalls: bool  # for the weights' gradients too
    in_flight: float  # micro-batches per block, on the rank that holds the fewest
    rounds: int
    haste: float  # one over the micro-batches whose passes the once-a-step traffic can hide under


@lru_cache(maxsize=2**14)
def flow_of(shape: Shape) -> Flow:
    slowest, fill = fill_weights(shape, 0)
    bubble = (slowest - shape.micro_batches) / shape.stages + fill
    in_flight = most_in_flight(shape, shape.stages - 1) / shape.rounds
    haste = 1 / shape.group if shape.rounds > 1 else 1
    return Flow(BUBBLE_KEPT * bubble, shape.schedule != "zero-bubble", in_flight, shape.rounds, haste)


@lru_cache(maxsize=2**12)
def in_flight_of(shape: Shape) -> tuple[float, ...]:
    """Micro-batches per block, on each rank."""
    share = 1 if shape.rounds == 1 else UNEVEN / shape.rounds
    return tuple(share * most_in_flight(shape, rank) for rank in range(shape.stages))


class Frame(NamedTuple):
    """What the mesh and the job fix."""

    blocks: int  # the common ones
    rooms_bytes: Sequence[float]  # per stage
    swelling: float
    straggling: float
    bookkeeping_s: float
    step_s: float
    host_bytes_s: float
    strategies: Sequence[tuple[Strategy, bool]]  # each with whether layers may mix it with the others
    slow_stages: int  # on mixed hardware, those with the slowest device


class Pipeline(NamedTuple):
    """What is known only once the schedule is."""

    shape: Shape
    mean_send_s: float  # that a rank waits per micro-batch
    worst_send_s: float  # on the rank beside the slowest link
    least_blocks: int  # on any rank but the first and the last
    least_end_blocks: int


def bound_s(
    frame: Frame, micro_batches: int, passing: Passing, sharding: Sharding, flow: Flow, pipeline: Pipeline | None = None
) -> float:
    """Infinite if nothing fits."""
    stages, room_bytes = len(frame.rooms_bytes), sum(frame.rooms_bytes)
    by_rank = in_flight_of(pipeline.shape) if pipeline else ()
    in_flight = flow.in_flight
    if by_rank and not frame.slow_stages:
        in_flight = max(in_flight, UNEVEN * sum(by_rank) / stages)
    best_s = inf
    fitting: list[tuple[float, float]] = []  # time and excess bytes, of the strategies that may be mixed
    spilling: list[tuple[float, float]] = []
    for strategy, mixes in frame.strategies:
        passes, shards = passing[RECOMPUTES.index(strategy.recompute)], sharding[strategy.reshard]
        held_bytes = 0 if strategy.offload else (in_flight if mixes else flow.in_flight) * passes.held_bytes
        held_bytes = max(0, held_bytes + passes.end_bytes + shards.spared_bytes * (micro_batches == 1))
        working_bytes = passes.block_working_bytes + shards.working_bytes
        working_bytes = max(working_bytes * max(1, min(stages - 2, frame.blocks // 2)), passes.working_bytes)
        excess_bytes = shards.resident_bytes + stages * shards.overhead_bytes - room_bytes
        excess_bytes += frame.swelling * (held_bytes + working_bytes)
        if excess_bytes > 0 and not mixes:
            continue
        most = _most_blocks(frame, passes, shards, by_rank) if by_rank and micro_batches > 1 and not mixes else 0
        if most > frame.blocks:
            continue
        model_s = _model_s(passes, shards)
        if strategy.offload:
            model_s = max(model_s, 2 * passes.held_bytes / frame.host_bytes_s)
        if pipeline:
            step_s = _scheduled_s(frame, passes, shards, model_s, pipeline, most)
        else:
            step_s = _fluid_s(frame, micro_batches, passes, shards, model_s, flow)
        if excess_bytes <= 0:
            best_s = min(best_s, step_s)
        if mixes:
            (fitting if excess_bytes <= 0 else spilling).append((step_s, excess_bytes))
    for quick_s, over in spilling:
        for slow_s, under in fitting:
            best_s = min(best_s, quick_s + (slow_s - quick_s) * over / (over - under))
    return best_s + frame.step_s


def _most_blocks(frame: Frame, passes: PassTotals, shards: ShardTotals, in_flight: Sequence[float]) -> int:
    """That some stage must take, since the others' memory is full; more than there are if all are too small."""
    beside_bytes = shards.overhead_bytes + frame.swelling * (passes.block_working_bytes + shards.working_bytes)
    held_bytes, resident_bytes = frame.swelling * passes.block_held_bytes, shards.block_resident_bytes + 1
    rooms = zip(frame.rooms_bytes, in_flight, strict=True)
    left, stages = frame.blocks, len(in_flight)
    for taken in sorted([(room - beside_bytes) // (resident_bytes + count * held_bytes) for room, count in rooms]):
        if taken * stages >= left:
            return ceil(left / stages)
        left, stages = left - max(0, int(taken)), stages - 1
    return frame.blocks + 1


def _model_s(passes: PassTotals, shards: ShardTotals) -> float:
    """One micro-batch through all layers, with the gathers and reductions that each pass makes."""
    if not shards.backward_host_s:
        return passes.time_s
    forward_s = passes.forward_s + overlapped_s(shards.gather_s, passes.forward_s, shards.contention)
    backward_s = passes.backward_s + overlapped_s(shards.late_s, passes.backward_s, shards.contention)
    sharded_s = paced_s(forward_s + shards.forward_copy_s, passes.forward_host_s + shards.forward_host_s)
    sharded_s += paced_s(backward_s + shards.backward_copy_s, passes.backward_host_s + shards.backward_host_s)
    return max(passes.time_s, sharded_s)


def _fluid_s(
    frame: Frame, micro_batches: int, passes: PassTotals, shards: ShardTotals, model_s: float, flow: Flow
) -> float:
    stages, idle_s = len(frame.rooms_bytes), 2 * flow.rounds * frame.bookkeeping_s
    busy_s = micro_batches * (model_s / stages + idle_s)
    cover = model_s / passes.time_s / (stages * flow.haste)
    reduce_s = overlapped_s(shards.step_reduce_s, (passes.time_s - passes.forward_s) * cover, shards.contention)
    gather_s = overlapped_s(shards.step_gather_s, (passes.time_s - passes.backward_s) * cover, shards.contention)
    passes_s = busy_s * frame.straggling + reduce_s
    if stages > 1:
        bubble_s = flow.bubble * ((model_s if flow.stalls else passes.stalled_s) + stages * idle_s)
        bubble_s *= passes.block_s / passes.slow_block_s if micro_batches < 2 * stages else 1
        slowest_s = _slowest_stage_s(frame, passes)
        filled_s = max(busy_s + bubble_s, micro_batches * slowest_s) * frame.straggling
        passes_s = max(passes_s + MEAN_END * bubble_s, filled_s)
    return passes_s + shards.update_s + gather_s


def _scheduled_s(
    frame: Frame, passes: PassTotals, shards: ShardTotals, model_s: float, pipeline: Pipeline, most: int
) -> float:
    shape = pipeline.shape
    idle_s = 2 * shape.rounds * frame.bookkeeping_s
    whole_s = model_s + shape.stages * (idle_s + pipeline.mean_send_s)
    slowest_s = max(
        _slowest_stage_s(frame, passes),
        most * passes.block_s,
        pipeline.least_end_blocks * passes.block_s + max(passes.head_s, pipeline.worst_send_s),
        pipeline.least_end_blocks * passes.slow_block_s,
        pipeline.least_blocks * passes.slow_block_s * (frame.slow_stages > 2),
    )
    deferrable = (1 - passes.stalled_s / passes.time_s) / 2 if shape.schedule == "zero-bubble" else 0
    steady, fill = fill_weights(shape, deferrable)
    filled_s = fill * whole_s
    if steady < 2 * fill * shape.stages:  # with so few micro-batches, the faster devices may take more than their share
        filled_s *= passes.block_s / passes.slow_block_s
    step_s = (steady * max(slowest_s + idle_s, whole_s / shape.stages) + filled_s) * frame.straggling
    for total_s, other_s in ((shards.step_reduce_s, passes.forward_s), (shards.step_gather_s, passes.backward_s)):
        cover_s = (passes.time_s - other_s) * model_s / passes.time_s / shape.stages  # the first chunk has no more
        overhang_s = max(0, total_s - cover_s) / shape.rounds
        step_s += UNEVEN * (overhang_s + shards.contention * (total_s - overhang_s))
    return step_s + shards.update_s


def _slowest_stage_s(frame: Frame, passes: PassTotals) -> float:
    """Blocks are whole, and the last stage has the head too."""
    blocks, stages, block_s, head_s = frame.blocks, len(frame.rooms_bytes), passes.block_s, passes.head_s
    if slow := frame.slow_stages:
        on_slow = int(blocks / (slow + (stages - slow) * passes.slow_block_s / block_s))
        return min(
            max(n * passes.slow_block_s, ceil((blocks - n * slow) / (stages - slow)) * block_s)
            for n in (on_slow, on_slow + 1)
        )
    last = max(0, int((blocks * block_s + head_s) / stages / block_s - head_s / block_s))
    return min(max(ceil((blocks - n) / (stages - 1)) * block_s, n * block_s + head_s) for n in (last, last + 1))
