"""The step time as a linear function of the layers' places and strategies, for one layout.

    step = the largest load of a rank + the sum of all fills + a constant

A layer's load is its time in the steady state, with its part of the optimizer step and of the exposed gradient
exchange. Its fill is what it adds to the pipeline's fill and drain.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from operator import mul
from typing import NamedTuple

from planner.cost.layer.kinds import Unit
from planner.cost.layer.layer_cost import LayerCost, layer_cost
from planner.cost.memory import overhead
from planner.cost.pipeline.p2p import bookkeeping_s, send_call, send_wait_s
from planner.cost.pipeline.schedules import moments, shape_of
from planner.cost.pipeline.stage import StageCost, chunk_of, stage_cost
from planner.cost.pipeline.timeline import fill_weights
from planner.cost.pricing import Pricing
from planner.cost.step import tied_call
from planner.plan.layout import Layout, Strategy
from planner.plan.split import balanced_blocks, chunk_ranges

# An interleaved pipeline goes at a pace between that of its slowest rank and that of each round's slowest chunk.
STALL_WEIGHT = 0.5


class Item(NamedTuple):
    """Of one layer, or summed over several."""

    load_s: float = 0
    fill_s: float = 0
    resident_bytes: float = 0  # all device bytes are with the allocator's slack
    held_bytes: float = 0  # per micro-batch in flight
    host_bytes: float = 0
    working_bytes: float = 0  # the largest, not the sum


def total(items: Iterable[tuple[int, Item]]) -> Item:
    load_s = fill_s = resident_bytes = held_bytes = host_bytes = working_bytes = 0.0
    for count, item in items:
        load_s += count * item.load_s
        fill_s += count * item.fill_s
        resident_bytes += count * item.resident_bytes
        held_bytes += count * item.held_bytes
        host_bytes += count * item.host_bytes
        working_bytes = max(working_bytes, item.working_bytes)
    return Item(load_s, fill_s, resident_bytes, held_bytes, host_bytes, working_bytes)


class Surrogate:
    def __init__(self, pricing: Pricing, layout: Layout, margin: float) -> None:
        self.pricing, self.layout, self.margin = pricing, layout, margin
        self.shape, self.sites = shape_of(layout, pricing.global_batch), pricing.sites(layout)
        self.straggling, self.swelling = pricing.straggling(layout), overhead.swelling(pricing)
        self.ends = Strategy(reshard=layout.zero == 3)  # of the inputs and the heads
        self._costs: dict[tuple[object, ...], LayerCost] = {}
        self._items: dict[tuple[object, ...], Item] = {}
        self._sends_s: dict[tuple[object, ...], float] = {}
        self._stages: dict[int, StageCost] = {}
        self._weights = fill_weights(self.shape, 0) if layout.pp > 1 else (self.shape.micro_batches, 0)

    def cost(self, rank: int, unit: Unit, strategy: Strategy) -> LayerCost:
        if (cost := self._costs.get(key := (id(self.sites[rank]), unit, strategy))) is None:
            cost = self._costs[key] = layer_cost(self.pricing, unit, self.sites[rank], self.layout, strategy)
        return cost

    def item(self, rank: int, unit: Unit, strategy: Strategy) -> Item:
        if (item := self._items.get(key := (id(self.sites[rank]), unit, strategy))) is None:
            item = self._items[key] = self._item(rank, unit, strategy)
        return item

    def _item(self, rank: int, unit: Unit, strategy: Strategy) -> Item:
        cost, state = self.cost(rank, unit, strategy), self.pricing.state(unit, self.sites[rank], self.layout)
        time_s, (slowest, fill) = cost.time_s, self._weights
        if self.shape.schedule == "zero-bubble" and time_s:
            slowest, fill = fill_weights(self.shape, cost.deferrable_s / time_s)
        exchange_s = self._exchange_s(rank)[0] * self._trained(unit)
        return Item(
            slowest * time_s * self.straggling + state.update_s + exchange_s,
            fill * time_s * self.straggling,
            cost.resident_bytes * overhead.state_swelling(self.pricing),
            cost.held_bytes * self.swelling,
            state.host_bytes + cost.host_held_bytes,
            cost.working_bytes * self.swelling,
        )

    def edge(self, chunk: int, elements_in: float, elements_out: float) -> Item:
        """A chunk's sends, for so many elements per sample at its two cuts, and the host's work around its passes."""
        rank, time_s = chunk % self.layout.pp, 2 * bookkeeping_s(self.pricing)
        if chunk > 0:
            time_s += self._send_s(rank, chunk - 1, elements_in)
        if chunk < self.layout.chunks - 1:
            time_s += self._send_s(rank, chunk, elements_out)
        return Item(self._weights[0] * time_s * self.straggling, self._weights[1] * time_s * self.straggling)

    @cached_property
    def _links(self) -> tuple[object, ...]:
        return self.pricing.placement.sends(self.layout)

    def _send_s(self, rank: int, boundary: int, elements: float) -> float:
        if (key := (id(self.sites[rank]), self._links[boundary % self.layout.pp], elements)) not in self._sends_s:
            call = send_call(self.pricing, self.layout, boundary, elements)
            self._sends_s[key] = send_wait_s(self.pricing, self.layout, self.sites[rank], call)
        return self._sends_s[key]

    def _trained(self, unit: Unit) -> float:
        dense, routed = self.pricing.parameters(unit, self.layout)
        return dense.trained + routed.trained if unit.role == "block" else 0

    def reference(self, rank: int) -> StageCost:
        """The first stage that is placed like this one, with balanced blocks and no recomputation."""
        pricing, layout, site = self.pricing, self.layout, self.sites[rank]
        if id(site) not in self._stages:
            first = next(index for index, each in enumerate(self.sites) if each is site)
            spans = chunk_ranges(pricing.model, balanced_blocks(pricing.model.blocks, layout.pp, layout.virtual_stages))
            chunks = []
            for index in range(first, layout.chunks, layout.pp):
                layers = [
                    (u, self.cost(first, u, self.ends)) for u in pricing.units[spans[index].start : spans[index].stop]
                ]
                cut = pricing.units[spans[index].start - 1].body.output.at(pricing.seq_len) if index else 0
                chunks.append(chunk_of(pricing, layout, site, index, layers, cut))
            self._stages[id(site)] = stage_cost(pricing, layout, self.shape, first, site, chunks)
        return self._stages[id(site)]

    def _exchange_s(self, rank: int) -> tuple[float, float]:
        """The reference stage's exposed exchange: per trained parameter of its blocks or, if it has none, whole."""
        stage = self.reference(rank)
        trained = sum(self._trained(unit) for chunk in stage.chunks for unit, _ in chunk.layers)
        exposed_s = stage.reduce_s + stage.gather_s
        return (exposed_s / trained, 0) if trained else (0, exposed_s)

    @cached_property
    def constant_s(self) -> float:
        pricing, tied = self.pricing, tied_call(self.pricing, self.layout)
        host_s = pricing.constants.step_s * pricing.cluster.calibration.host_scale
        return host_s + (tied.time_s if tied else 0) + self._exchange_s(0)[1]

    @cached_property
    def rooms_bytes(self) -> list[float]:
        pricing, layout = self.pricing, self.layout
        sites = {id(site): site for site in self.sites}
        overheads = {key: overhead.overhead_of(pricing, site, layout).total_bytes for key, site in sites.items()}
        return [
            overhead.capacity_bytes(pricing, layout, rank) * (1 - self.margin) - overheads[id(site)]
            for rank, site in enumerate(self.sites)
        ]

    @cached_property
    def host_rooms_bytes(self) -> list[float]:
        return [overhead.host_room_bytes(self.pricing, self.layout, rank) for rank in range(self.layout.pp)]

    def fits(self, rank: int, chunks: list[Item]) -> bool:
        held = [chunk.held_bytes for chunk in chunks]
        peak_bytes = max(sum(map(mul, moment, held)) for moment in moments(self.shape, rank))
        peak_bytes += sum([chunk.resident_bytes for chunk in chunks]) + max([chunk.working_bytes for chunk in chunks])
        host_bytes = sum([chunk.host_bytes for chunk in chunks])
        return peak_bytes <= self.rooms_bytes[rank] and (not host_bytes or host_bytes <= self.host_rooms_bytes[rank])

    def step_s(self, chunks: list[Item]) -> float:
        """The objective, for these chunks in the model's order."""
        pp, loads_s = self.layout.pp, [chunk.load_s for chunk in chunks]
        slowest_s = max(sum(loads_s[rank::pp]) for rank in range(pp))
        stalled_s = sum(max(loads_s[first : first + pp]) for first in range(0, len(loads_s), pp))
        paced_s = (1 - STALL_WEIGHT) * slowest_s + STALL_WEIGHT * stalled_s
        return paced_s + sum([chunk.fill_s for chunk in chunks]) + self.constant_s
