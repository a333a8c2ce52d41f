"""One pipeline rank: its chunks' times, its memory at the worst moment, and its once-a-step exchange."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from operator import mul
from typing import NamedTuple

from planner.cost.data_parallel import gradient_sync
from planner.cost.data_parallel.gradient_sync import Load, Ready
from planner.cost.layer.kinds import Unit
from planner.cost.layer.layer_cost import CAUSES, LayerCost
from planner.cost.memory import overhead as memory
from planner.cost.network.process_groups import Call, Site
from planner.cost.pipeline.p2p import bookkeeping_s, send_call, send_wait_s
from planner.cost.pipeline.schedules import Shape, moments
from planner.cost.pricing import Pricing
from planner.plan.layout import Layout

Priced = tuple[Unit, LayerCost]


class Chunk(NamedTuple):
    layers: Sequence[Priced]
    forward_s: float
    backward_s: float
    deferrable_s: float
    send_s: float  # of both passes
    sends: tuple[Call, ...]


@dataclass(frozen=True)
class StageCost:
    site: Site
    chunks: tuple[Chunk, ...]
    load: Load
    reduce_s: float  # exposed after the last backward pass
    update_s: float
    gather_s: float  # exposed before the next forward pass
    memory_bytes: dict[str, float]
    host_bytes: float

    @property
    def micro_batch_s(self) -> float:
        return sum(chunk.forward_s + chunk.backward_s for chunk in self.chunks)

    @property
    def peak_bytes(self) -> float:
        return sum(self.memory_bytes.values())

    def causes_s(self) -> dict[str, float]:
        """Of one micro-batch."""
        rows = [cost.causes_s for chunk in self.chunks for _, cost in chunk.layers]
        causes_s = {cause: sum(row[index] for row in rows) for index, cause in enumerate(CAUSES)}
        causes_s["pipeline"] = sum(chunk.send_s for chunk in self.chunks)
        causes_s["host"] += max(0, self.micro_batch_s - sum(causes_s.values()))
        return causes_s


def chunk_of(pricing: Pricing, layout: Layout, site: Site, index: int, layers: Sequence[Priced], cut: float) -> Chunk:
    """`cut` is the elements per sample that come in."""
    out = send_call(pricing, layout, index, layers[-1][0].body.output.at(pricing.seq_len) if layers else cut)
    back = send_call(pricing, layout, index - 1, cut)
    sends = (out,) * (index < layout.chunks - 1) + (back,) * (index > 0)
    out_s = send_wait_s(pricing, layout, site, out) if index < layout.chunks - 1 else 0
    back_s = send_wait_s(pricing, layout, site, back) if index > 0 else 0
    return Chunk(
        layers,
        sum([cost.forward_s for _, cost in layers]) + out_s + bookkeeping_s(pricing),
        sum([cost.backward_s for _, cost in layers]) + back_s + bookkeeping_s(pricing),
        sum([cost.deferrable_s for _, cost in layers]),
        out_s + back_s,
        sends,
    )


def stage_cost(
    pricing: Pricing, layout: Layout, shape: Shape, rank: int, site: Site, chunks: Sequence[Chunk]
) -> StageCost:
    counts = Counter(unit for chunk in chunks for unit, _ in chunk.layers)
    trained = {unit: [each.trained for each in pricing.parameters(unit, layout)] for unit in counts}
    dense, routed = (sum(count * trained[unit][kind] for unit, count in counts.items()) for kind in (0, 1))
    load = gradient_sync.load_of(pricing, site, layout, dense, routed)
    backward: list[Ready] = []
    forward: list[Ready] = []
    if layout.overlap_grads and (load.reductions or load.gathers):
        backward, forward = _readiness(chunks, shape, {unit: sum(n) / (dense + routed) for unit, n in trained.items()})
    network_s = sum([cost.network_s for chunk in chunks for _, cost in chunk.layers])
    network_s += sum(call.time_s for chunk in chunks for call in chunk.sends if call.group.span.crosses_network)
    busy = min(1, network_s / sum(chunk.forward_s + chunk.backward_s for chunk in chunks))
    states = [(count, pricing.state(unit, site, layout)) for unit, count in counts.items()]
    in_flight = moments(shape, rank)
    host_held = [sum([cost.host_held_bytes for _, cost in chunk.layers]) for chunk in chunks]
    return StageCost(
        site,
        tuple(chunks),
        load,
        gradient_sync.exposed_s(pricing, layout, load.reductions, backward, busy) + load.coding_s,
        sum(count * state.update_s for count, state in states),
        gradient_sync.exposed_s(
            pricing, layout, load.gathers, forward * gradient_sync.overlaps_gather(pricing, layout), busy
        ),
        _memory_bytes(pricing, layout, site, chunks, counts, in_flight),
        sum(count * state.host_bytes for count, state in states) + _most(in_flight, host_held),
    )


def _readiness(chunks: Sequence[Chunk], shape: Shape, shares: dict[Unit, float]) -> tuple[list[Ready], list[Ready]]:
    """A gradient is whole after the last micro-batch; then the earlier chunks still have a group of them to do."""
    backward, forward, backward_s, forward_s = [], [], 0.0, 0.0
    for chunk in chunks:
        for unit, cost in chunk.layers:
            backward.append(Ready(shares[unit], backward_s))
            forward.append(Ready(shares[unit], forward_s))
            backward_s, forward_s = backward_s + cost.backward_s, forward_s + cost.forward_s
        backward_s += (shape.group - 1) * chunk.backward_s
        forward_s += (shape.group - 1) * chunk.forward_s
    return backward, forward


def _most(in_flight: Sequence[Sequence[int]], held_bytes: Sequence[float]) -> float:
    return float(max(sum(map(mul, moment, held_bytes)) for moment in in_flight))


def _memory_bytes(
    pricing: Pricing,
    layout: Layout,
    site: Site,
    chunks: Sequence[Chunk],
    counts: Counter[Unit],
    in_flight: Sequence[Sequence[int]],
) -> dict[str, float]:
    states = [(count, pricing.state(unit, site, layout)) for unit, count in counts.items()]
    gradient_bytes = sum(count * state.gradient_bytes for count, state in states)
    optimizer_bytes = sum(count * state.optimizer_bytes for count, state in states)
    costs = [cost for chunk in chunks for _, cost in chunk.layers]
    activations = _most(in_flight, [sum([cost.held_bytes for _, cost in chunk.layers]) for chunk in chunks])
    working = max((cost.working_bytes for cost in costs), default=0)
    overhead = memory.overhead_of(pricing, site, layout)
    resident = sum([cost.resident_bytes for cost in costs])
    slack = (memory.swelling(pricing) - 1) * (activations + working) + (memory.state_swelling(pricing) - 1) * resident
    return {
        "weights": max(0, resident - gradient_bytes - optimizer_bytes),
        "gradients": gradient_bytes + overhead.bucket_bytes,
        "optimizer": optimizer_bytes,
        "activations": activations,
        "temporaries": working,
        "slack": overhead.slack_bytes + slack,
        "context": overhead.outside_bytes,
    }
