"""A lower bound on the step time of every layout that a few decisions leave open.

It treats the layers as a fluid that the stages share evenly, and that takes the cheapest mix of strategies that fits.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import ceil, inf
from typing import NamedTuple

from planner.cost.layers import overlapped_s, paced_s
from planner.cost.schedule import Shape, moments
from planner.cost.timeline import fill_weights
from planner.plan.layout import Strategy
from planner.search.totals import RECOMPUTES, Passing, PassTotals, Sharding, ShardTotals

BUBBLE_KEPT = 0.85  # of the even pipeline's bubble: uneven stages can hide the rest
MEAN_END = 0.6  # of the bubble has passed when the mean rank ends, and starts to wait for its gradients


class Flow(NamedTuple):
    """What a schedule does to the model's time and memory. Less is better in every field."""

    bubble: float  # in times of one micro-batch through the whole model
    stalls: bool  # for the weights' gradients too
    in_flight: float  # micro-batches per block, on the rank that holds the fewest
    chunk_passes: int  # of one rank and micro-batch
    haste: float  # one over the micro-batches whose passes the once-a-step traffic can hide under


@lru_cache(maxsize=2**14)
def flow_of(shape: Shape) -> Flow:
    slowest, fill = fill_weights(shape, 0)
    bubble = (slowest - shape.micro_batches) / shape.stages + fill
    in_flight = sum(moments(shape, shape.stages - 1)[0]) / shape.rounds
    haste = 1 / shape.group if shape.rounds > 1 else 1
    return Flow(BUBBLE_KEPT * bubble, shape.schedule != "zero-bubble", in_flight, 2 * shape.rounds, haste)


@lru_cache(maxsize=2**12)
def in_flight_of(shape: Shape) -> tuple[int, ...]:
    return tuple(moments(shape, rank)[0][0] for rank in range(shape.stages)) if shape.rounds == 1 else ()


class Frame(NamedTuple):
    """What the mesh and the job fix."""

    blocks: int  # the common ones
    rooms_bytes: Sequence[float]  # per stage
    swelling: float
    straggling: float
    bookkeeping_s: float
    step_s: float
    strategies: Sequence[Strategy]
    mixes: bool


class Pipeline(NamedTuple):
    """What is known only once the schedule is."""

    send_s: float  # that a pass of the mean chunk waits
    in_flight: Sequence[int]  # per rank, if it has one chunk


def bound_s(
    frame: Frame, micro_batches: int, passing: Passing, sharding: Sharding, flow: Flow, pipeline: Pipeline | None = None
) -> float:
    """Infinite if nothing fits."""
    stages, room_bytes = len(frame.rooms_bytes), sum(frame.rooms_bytes)
    idle_s = flow.chunk_passes * (frame.bookkeeping_s + (pipeline.send_s if pipeline else 0))
    fitting, spilling, whole_blocks_fit = [], [], False
    for strategy in frame.strategies:
        passes, shards = passing[RECOMPUTES.index(strategy.recompute)], sharding[strategy.reshard]
        held_bytes = 0 if strategy.offload else flow.in_flight * passes.held_bytes
        held_bytes = max(0, held_bytes + passes.end_bytes + shards.spared_bytes * (micro_batches == 1))
        working_bytes = passes.block_working_bytes + shards.working_bytes
        working_bytes = max(working_bytes * max(1, min(stages - 2, frame.blocks // 2)), passes.working_bytes)
        excess_bytes = shards.resident_bytes + stages * shards.overhead_bytes - room_bytes
        excess_bytes += frame.swelling * (held_bytes + working_bytes)
        if excess_bytes > 0 and not frame.mixes:
            continue
        most = 0
        if stages > 1 and pipeline and excess_bytes <= 0 and micro_batches > 1:
            most = _most_blocks(frame, passes, shards, pipeline.in_flight or [1] * stages)
            if most > frame.blocks and not frame.mixes:
                continue
        whole_blocks_fit |= excess_bytes <= 0 and most <= frame.blocks
        step_s = _step_s(frame, micro_batches, passes, shards, flow, idle_s, 0 if frame.mixes else most)
        (fitting if excess_bytes <= 0 else spilling).append((step_s, excess_bytes))
    if not whole_blocks_fit:
        return inf
    best_s = min(fitting)[0]
    for quick_s, over in spilling:
        for slow_s, under in fitting:
            best_s = min(best_s, quick_s + (slow_s - quick_s) * over / (over - under))
    return best_s


def _most_blocks(frame: Frame, passes: PassTotals, shards: ShardTotals, in_flight: Sequence[int]) -> int:
    """That some stage must take, since the others' memory is full; more than there are if all are too small."""
    beside_bytes = shards.overhead_bytes + frame.swelling * (passes.block_working_bytes + shards.working_bytes)
    held_bytes, resident_bytes = frame.swelling * passes.block_held_bytes, shards.block_resident_bytes + 1
    fits = [
        (room - beside_bytes) // (resident_bytes + n * held_bytes)
        for room, n in zip(frame.rooms_bytes, in_flight, strict=True)
    ]
    left, stages = frame.blocks, len(fits)
    for taken in sorted(fits):
        if taken * stages >= left:
            return ceil(left / stages)
        left, stages = left - max(0, int(taken)), stages - 1
    return frame.blocks + 1


def _step_s(
    frame: Frame, micro_batches: int, passes: PassTotals, shards: ShardTotals, flow: Flow, idle_s: float, most: int
) -> float:
    stages, model_s = len(frame.rooms_bytes), passes.time_s
    if shards.backward_host_s:
        forward_s = passes.forward_s + overlapped_s(shards.gather_s, passes.forward_s, shards.contention)
        backward_s = passes.backward_s + overlapped_s(shards.late_s, passes.backward_s, shards.contention)
        sharded_s = paced_s(forward_s + shards.forward_copy_s, passes.forward_host_s + shards.forward_host_s)
        sharded_s += paced_s(backward_s + shards.backward_copy_s, passes.backward_host_s + shards.backward_host_s)
        model_s = max(model_s, sharded_s)
    busy_s = micro_batches * (model_s / stages + idle_s)
    cover = model_s / passes.time_s / (stages * flow.haste)
    reduce_s = overlapped_s(shards.step_reduce_s, (passes.time_s - passes.forward_s) * cover, shards.contention)
    gather_s = overlapped_s(shards.step_gather_s, (passes.time_s - passes.backward_s) * cover, shards.contention)
    passes_s = busy_s * frame.straggling + reduce_s
    if stages > 1:
        bubble_s = flow.bubble * ((model_s if flow.stalls else passes.stalled_s) + stages * idle_s)
        slowest_s = max(_slowest_stage_s(passes, frame.blocks, stages), most * passes.block_s)
        passes_s += MEAN_END * bubble_s
        passes_s = max(passes_s, max(busy_s + bubble_s, micro_batches * slowest_s) * frame.straggling)
    return passes_s + shards.update_s + gather_s + frame.step_s


def _slowest_stage_s(passes: PassTotals, blocks: int, stages: int) -> float:
    """Blocks are whole, and the last stage has the head too."""
    block_s, head_s = passes.block_s, passes.head_s
    last = max(0, int((blocks * block_s + head_s) / stages / block_s - head_s / block_s))
    return min(max(ceil((blocks - n) / (stages - 1)) * block_s, n * block_s + head_s) for n in (last, last + 1))
