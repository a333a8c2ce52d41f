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


class Frame(NamedTuple):
    """What the mesh and the job fix."""

    stages: int
    blocks: int
    room_bytes: float  # of all stages
    swelling: float
    straggling: float
    bookkeeping_s: float
    step_s: float
    strategies: Sequence[Strategy]
    mixes: bool


def bound_s(frame: Frame, micro_batches: int, passing: Passing, sharding: Sharding, flow: Flow) -> float:
    """Infinite if nothing fits."""
    fitting, spilling = [], []
    for strategy in frame.strategies:
        passes, shards = passing[RECOMPUTES.index(strategy.recompute)], sharding[strategy.reshard]
        held_bytes = 0 if strategy.offload else flow.in_flight * passes.held_bytes
        held_bytes = max(0, held_bytes + passes.end_bytes + shards.spared_bytes * (micro_batches == 1))
        working_bytes = passes.block_working_bytes + shards.working_bytes
        working_bytes = max(working_bytes * max(1, frame.stages - 2), passes.working_bytes)
        excess_bytes = shards.resident_bytes + frame.swelling * (held_bytes + working_bytes) - frame.room_bytes
        if excess_bytes <= 0:
            fitting.append((_step_s(frame, micro_batches, passes, shards, flow), excess_bytes))
        elif frame.mixes:
            spilling.append((_step_s(frame, micro_batches, passes, shards, flow), excess_bytes))
    if not fitting:
        return inf
    best_s = min(fitting)[0]
    for quick_s, over in spilling:
        for slow_s, under in fitting:
            best_s = min(best_s, quick_s + (slow_s - quick_s) * over / (over - under))
    return best_s


def _step_s(frame: Frame, micro_batches: int, passes: PassTotals, shards: ShardTotals, flow: Flow) -> float:
    stages, model_s = frame.stages, passes.time_s
    if shards.backward_host_s:
        forward_s = passes.forward_s + overlapped_s(shards.gather_s, passes.forward_s, shards.contention)
        backward_s = passes.backward_s + overlapped_s(shards.late_s, passes.backward_s, shards.contention)
        sharded_s = paced_s(forward_s + shards.forward_copy_s, passes.forward_host_s + shards.forward_host_s)
        sharded_s += paced_s(backward_s + shards.backward_copy_s, passes.backward_host_s + shards.backward_host_s)
        model_s = max(model_s, sharded_s)
    idle_s = flow.chunk_passes * frame.bookkeeping_s
    busy_s = micro_batches * (model_s / stages + idle_s)
    cover = model_s / passes.time_s / (stages * flow.haste)
    reduce_s = overlapped_s(shards.step_reduce_s, (passes.time_s - passes.forward_s) * cover, shards.contention)
    gather_s = overlapped_s(shards.step_gather_s, (passes.time_s - passes.backward_s) * cover, shards.contention)
    passes_s = busy_s * frame.straggling + reduce_s
    if stages > 1:
        filled_s = busy_s + flow.bubble * (model_s if flow.stalls else passes.stalled_s)
        slowest_s = _slowest_stage_s(passes, frame.blocks, stages) + idle_s
        passes_s = max(passes_s, max(filled_s, micro_batches * slowest_s) * frame.straggling)
    return passes_s + shards.update_s + gather_s + frame.step_s


def _slowest_stage_s(passes: PassTotals, blocks: int, stages: int) -> float:
    """Blocks are whole, and the last stage has the head too."""
    block_s, head_s = passes.block_s, passes.head_s
    last = max(0, int((blocks * block_s + head_s) / stages / block_s - head_s / block_s))
    return min(max(ceil((blocks - n) / (stages - 1)) * block_s, n * block_s + head_s) for n in (last, last + 1))
