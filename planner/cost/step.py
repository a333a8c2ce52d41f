"""The cost model: from an assignment to the time and memory of one optimizer step."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from planner.cost.layer.layer_cost import LayerCost, layer_cost
from planner.cost.memory import overhead
from planner.cost.memory.model_state import gradient_bytes
from planner.cost.network.process_groups import Call
from planner.cost.pipeline.p2p import send_call
from planner.cost.pipeline.schedules import Shape, shape_of
from planner.cost.pipeline.stage import Priced, StageCost, chunk_of, stage_cost
from planner.cost.pipeline.timeline import Durations, rank_ends_s
from planner.cost.pricing import Pricing
from planner.plan.layout import Assignment, Layout
from planner.plan.split import chunk_ranges


@dataclass(frozen=True)
class Step:
    """Memory is known at once; the timeline is played when a time is first asked for."""

    pricing: Pricing
    assignment: Assignment
    shape: Shape
    stages: tuple[StageCost, ...]

    @property
    def layout(self) -> Layout:
        return self.assignment.layout

    @cached_property
    def durations(self) -> Durations:
        chunks = (stage.chunks[turn] for turn in range(self.shape.rounds) for stage in self.stages)
        return [(chunk.forward_s, chunk.backward_s, chunk.deferrable_s) for chunk in chunks]

    @cached_property
    def ends_s(self) -> list[float]:
        return rank_ends_s(self.shape, self.durations)

    @cached_property
    def tied_call(self) -> Call | None:
        return tied_call(self.pricing, self.layout)

    @cached_property
    def phases_s(self) -> dict[str, float]:
        """A step in order. Clipping needs the whole gradient's norm, so no stage updates before all have reduced."""
        passes_s, pricing = max(self.ends_s), self.pricing
        reduced_s = max(end_s + stage.reduce_s for end_s, stage in zip(self.ends_s, self.stages, strict=True))
        last = max(self.stages, key=lambda stage: stage.update_s + stage.gather_s)
        return {
            "passes": passes_s,
            "stragglers": passes_s * (pricing.straggling(self.layout) - 1),
            "gradients": reduced_s - passes_s + (self.tied_call.time_s if self.tied_call else 0),
            "optimizer": last.update_s,
            "weights": last.gather_s,
            "host": pricing.constants.step_s * pricing.cluster.calibration.host_scale,
        }

    @cached_property
    def time_s(self) -> float:
        return sum(self.phases_s.values())

    @cached_property
    def slowest(self) -> StageCost:
        return max(self.stages, key=lambda stage: stage.micro_batch_s)

    def causes_s(self) -> dict[str, float]:
        """The step as its slowest stage spends it. The parts sum to `time_s`."""
        micro_batches, phases_s = self.shape.micro_batches, dict(self.phases_s)
        causes_s = {cause: micro_batches * time_s for cause, time_s in self.slowest.causes_s().items()}
        causes_s["bubble"] = max(0, phases_s.pop("passes") - micro_batches * self.slowest.micro_batch_s)
        for cause, time_s in phases_s.items():
            causes_s[cause] = causes_s.get(cause, 0) + time_s
        return {cause: time_s for cause, time_s in causes_s.items() if time_s > 1e-9 * self.time_s}

    def calls(self, stage: StageCost) -> list[Call]:
        """All that a rank of the stage issues in a step, with like calls counted together."""
        times: dict[Call, float] = defaultdict(int)
        for chunk in stage.chunks:
            for call in (*(call for _, cost in chunk.layers for call in cost.calls), *chunk.sends):
                times[call._replace(times=1)] += call.times * self.shape.micro_batches
        calls = [call._replace(times=count) for call, count in times.items()]
        calls += [*stage.load.reductions, *stage.load.gathers]
        if self.tied_call and (stage is self.stages[0] or stage is self.stages[-1]):
            calls.append(self.tied_call)
        return [call for call in calls if call.group.ranks > 1 and call.size_bytes]

    def capacity_bytes(self, rank: int) -> float:
        return overhead.capacity_bytes(self.pricing, self.layout, rank)

    @cached_property
    def fullest(self) -> int:
        return max(range(len(self.stages)), key=lambda rank: self.stages[rank].peak_bytes / self.capacity_bytes(rank))

    @property
    def fill(self) -> float:
        """The share of its memory that the fullest device needs."""
        return self.stages[self.fullest].peak_bytes / self.capacity_bytes(self.fullest)

    @cached_property
    def host_fill(self) -> float:
        rooms = (overhead.host_room_bytes(self.pricing, self.layout, rank) for rank in range(len(self.stages)))
        return max(stage.host_bytes / room for stage, room in zip(self.stages, rooms, strict=True))

    def fits(self, margin: float = 0) -> bool:
        return self.fill <= 1 - margin + 1e-9 and self.host_fill <= 1


def tied_call(pricing: Pricing, layout: Layout) -> Call | None:
    """The two end stages sum the gradients of a weight that they share."""
    shared = [
        (u, op) for u in pricing.unit_counts for op in u.body.ops if op.tied_parameters and u.training == "trained"
    ]
    if layout.pp == 1 or not shared:
        return None
    unit, op = shared[-1]
    fsdp = pricing.software.sharding == "fsdp"  # which has reduced its shards by then, in fp32
    element_bytes = 4 / layout.shard_size if fsdp else gradient_bytes(pricing.software, pricing.job, layout)
    size_bytes = op.tied_parameters / pricing.tp_of(unit, layout) * element_bytes
    return send_call(pricing, layout, -1, 0)._replace(traffic="embedding", size_bytes=size_bytes)


def price(pricing: Pricing, assignment: Assignment) -> Step:
    layout = assignment.layout
    sites, shape = pricing.sites(layout), shape_of(layout, pricing.global_batch)
    known: dict[tuple[object, ...], LayerCost] = {}
    chunks = []
    for index, span in enumerate(chunk_ranges(pricing.model, assignment.blocks)):
        site = sites[index % layout.pp]
        layers: list[Priced] = []
        for layer in span:
            unit, strategy = pricing.units[layer], assignment.strategies[layer]
            if (cost := known.get((unit, id(site), strategy))) is None:
                cost = known[unit, id(site), strategy] = layer_cost(pricing, unit, site, layout, strategy)
            layers.append((unit, cost))
        cut = pricing.units[span.start - 1].body.output.at(pricing.seq_len) if span.start else 0
        chunks.append(chunk_of(pricing, layout, site, index, layers, cut))
    stages = (stage_cost(pricing, layout, shape, r, site, chunks[r :: layout.pp]) for r, site in enumerate(sites))
    return Step(pricing, assignment, shape, tuple(stages))
