"""The whole model's costs, summed from the cost model's own per-layer prices, in two tables that the bounds combine.

One depends on the shapes and not on the sharding, and the other the other way round, so each is small.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from planner.cost.data_parallel import gradient_sync
from planner.cost.data_parallel.sharding import Sharded, sharded
from planner.cost.layer.layer_cost import contention_of, paced_s, passes_of
from planner.cost.memory import overhead as memory
from planner.cost.network.process_groups import BEST, FORCED_OPS, Site
from planner.cost.pricing import Pricing
from planner.plan.layout import Layout, Recompute
from planner.search.space.layouts import Keys

RECOMPUTES: tuple[Recompute, ...] = ("none", "selective", "full")
RARE = 8  # a kind of block that another outnumbers so many times is left out where blocks are counted
_ANY_ALGORITHM: Keys = dict.fromkeys(FORCED_OPS, BEST)
_SHAPE_KEYS = (
    "tp", "cp", "cp_kind", "ep", "etp", "micro_batch", "sequence_parallel", "overlap_tp", "overlap_experts",
    "dispatcher", "loss",
)  # fmt: skip
_SHARDING_KEYS = (
    "tp",
    "pp",
    "ep",
    "etp",
    "zero",
    "local_weights",
    "offload",
    "overlap_grads",
    "compression",
    "sync",
    "sync_period",
)


class PassTotals(NamedTuple):
    """One micro-batch through every layer, under one kind of recomputation."""

    time_s: float
    forward_s: float  # on the device
    backward_s: float
    forward_host_s: float
    backward_host_s: float
    block_s: float  # of the quickest of the common blocks, as are the other figures of one block
    slow_block_s: float  # the same on the slowest device
    head_s: float
    stalled_s: float  # the time less what a zero-bubble schedule takes out of the fill and the drain
    held_bytes: float  # by the blocks
    end_bytes: float  # held by the inputs and the heads
    block_held_bytes: float
    block_working_bytes: float
    working_bytes: float  # the most of any layer


class ShardTotals(NamedTuple):
    """Of one sharding: per micro-batch, in memory, and once a step for the mean stage."""

    gather_s: float
    late_s: float  # transfers beside the backward pass
    forward_copy_s: float
    backward_copy_s: float
    forward_host_s: float
    backward_host_s: float
    resident_bytes: float
    block_resident_bytes: float
    overhead_bytes: float  # of one stage
    working_bytes: float
    spared_bytes: float  # negative: what a step of one micro-batch does not hold
    contention: float
    step_reduce_s: float
    step_gather_s: float
    update_s: float
    host_fill: float


Passing = tuple[PassTotals, ...]  # in the order of RECOMPUTES
Sharding = tuple[ShardTotals, ShardTotals]  # keeping the gathered weights, and freeing them
Row = TypeVar("Row", PassTotals, ShardTotals)


def floor(tables: Sequence[tuple[Row, ...]]) -> tuple[Row, ...]:
    """The least of each entry, which bounds a choice among the tables that is yet to be made."""
    if len(tables) == 1:
        return tables[0]
    return tuple(rows[0]._make(map(min, *rows)) for rows in zip(*tables, strict=True))


def scaled(table: Passing, factor: float) -> Passing:
    return tuple(PassTotals._make([value * factor for value in row]) for row in table)


class Totals:
    def __init__(self, pricing: Pricing) -> None:
        self.pricing = pricing
        blocks = {unit: count for unit, count in pricing.unit_counts.items() if unit.role == "block"}
        self.common = {unit: count for unit, count in blocks.items() if RARE * count >= max(blocks.values())}
        self._passing: dict[tuple[object, ...], Passing] = {}
        self._sharding: dict[tuple[object, ...], Sharding] = {}

    def passing(self, keys: Keys) -> Passing:
        """On mixed hardware, times are those of stages that share the work by their speeds."""
        pricing, shape = self.pricing, {key: keys[key] for key in _SHAPE_KEYS if key in keys}
        pp = keys["pp"] if pricing.cluster.groups else 1
        zero = int(keys.get("zero") != 0 or pricing.software.sharding == "zero")
        key = (pp, zero, *shape.items())
        if key not in self._passing:
            dp = pricing.cluster.devices // (shape["tp"] * shape["cp"] * pp)
            layout = Layout(dp=dp, pp=pp, zero=zero, **shape | _ANY_ALGORITHM)
            sites = _distinct(pricing.sites(layout))
            tables = [self._on(site, layout, key) for site, _ in sites]
            self._passing[key] = tables[0] if len(tables) == 1 else _shared(tables, sites)
        return self._passing[key]

    def _on(self, site: Site, layout: Layout, shape: tuple[object, ...]) -> Passing:
        """Kept with the prices, which searches on other numbers of nodes or other fabrics share."""
        memo, key = self.pricing.memo, (shape[1:], self.pricing.kernels(site.device), *site[1:5])
        if key not in memo:
            memo[key] = tuple(self._passes(site, layout, each) for each in RECOMPUTES)
        return memo[key]  # type: ignore[no-any-return]

    def slow_stages(self, keys: Keys) -> int:
        """On mixed hardware, the stages with the slowest device; 0 if all have it."""
        if len(self.pricing.cluster.device_kinds) == 1:
            return 0
        sites = self.pricing.sites(Layout(dp=self.pricing.cluster.devices // keys["pp"], pp=keys["pp"]))
        speeds = [site.device.fp16_tflops for site in sites]
        return speeds.count(min(speeds)) % len(speeds)

    def _passes(self, site: Site, layout: Layout, recompute: Recompute) -> PassTotals:
        time_s = forward_s = backward_s = forward_host_s = backward_host_s = head_s = deferrable_s = 0.0
        held_bytes = end_bytes = working_bytes = 0.0
        block_s = block_held_bytes = block_working_bytes = float("inf")
        for unit, count in self.pricing.unit_counts.items():
            passes = passes_of(self.pricing, unit, site, layout, recompute)
            unit_s = paced_s(passes.forward_s, passes.forward_host_s)
            unit_s += paced_s(passes.backward_s, passes.backward_host_s)
            time_s += count * unit_s
            forward_s += count * passes.forward_s
            backward_s += count * passes.backward_s
            forward_host_s += count * passes.forward_host_s
            backward_host_s += count * passes.backward_host_s
            deferrable_s += count * passes.deferrable_s
            working_bytes = max(working_bytes, passes.working_bytes)
            if unit.role == "block":
                held_bytes += count * passes.held_bytes
                if unit in self.common:
                    block_s, block_held_bytes = min(block_s, unit_s), min(block_held_bytes, passes.held_bytes)
                    block_working_bytes = min(block_working_bytes, passes.working_bytes)
            else:
                end_bytes += count * passes.held_bytes
                head_s += count * unit_s * (unit.role == "head")
        return PassTotals(
            time_s, forward_s, backward_s, forward_host_s, backward_host_s, block_s, block_s, head_s,
            max(0, time_s - 2 * deferrable_s), held_bytes, end_bytes, block_held_bytes, block_working_bytes,
            working_bytes,
        )  # fmt: skip

    def sharding(self, keys: Keys) -> Sharding:
        layout = Layout(**keys | _ANY_ALGORITHM)
        sites = _distinct(self.pricing.sites(layout))
        key = (*(keys[name] for name in _SHARDING_KEYS), *((site.dense, site.routed) for site, _ in sites))
        if key not in self._sharding:
            self._sharding[key] = floor([self._shards(site, layout) for site, _ in sites])  # type: ignore[assignment]
        return self._sharding[key]

    def _shards(self, site: Site, layout: Layout) -> Sharding:
        pricing, counts = self.pricing, self.pricing.unit_counts.items()
        dense = routed = update_s = host_bytes = 0.0
        for unit, count in counts:
            owned, state = pricing.parameters(unit, layout), pricing.state(unit, site, layout)
            dense, routed = dense + count * owned[0].trained, routed + count * owned[1].trained
            update_s, host_bytes = update_s + count * state.update_s, host_bytes + count * state.host_bytes
        load = gradient_sync.load_of(pricing, site, layout, dense / layout.pp, routed / layout.pp)
        host_room_bytes = sum(memory.host_room_bytes(pricing, layout, r) for r in range(layout.pp)) if host_bytes else 1
        overhead = memory.overhead_of(pricing, site, layout)
        overhead_bytes = overhead.total_bytes - memory.communicator_bytes(pricing, site.context)  # it serves every cp
        swelling, rows = memory.state_swelling(pricing), []
        for reshard in (False, True) if layout.zero == 3 else (False,):
            each = {unit: sharded(pricing, unit, site, layout, reshard) for unit, _ in counts}
            whole = _summed([(count, each[unit]) for unit, count in counts])
            rows.append(
                ShardTotals(
                    gather_s=whole.gather_s,
                    late_s=whole.regather_s + whole.reduce_s,
                    forward_copy_s=whole.forward_copy_s,
                    backward_copy_s=whole.backward_copy_s,
                    forward_host_s=whole.forward_host_s,
                    backward_host_s=whole.backward_host_s,
                    resident_bytes=whole.resident_bytes * swelling,
                    block_resident_bytes=min([each[unit].resident_bytes for unit in self.common]) * swelling,
                    overhead_bytes=overhead_bytes,
                    working_bytes=min([each[unit].working_bytes for unit in self.common]),
                    spared_bytes=-whole.unborn_bytes,
                    contention=contention_of(pricing, site.dense.shards),
                    step_reduce_s=load.reduce_s,
                    step_gather_s=load.gather_s,
                    update_s=update_s / layout.pp,
                    host_fill=host_bytes / host_room_bytes,
                )
            )
        return rows[0], rows[-1]


def _summed(layers: Sequence[tuple[int, Sharded]]) -> Sharded:
    """Every figure, and none of the calls."""
    rows = ([count * figure for figure in figures] for count, (*figures, _calls) in layers)
    return Sharded._make([*map(sum, zip(*rows, strict=True)), ()])


def _distinct(sites: Sequence[Site]) -> list[tuple[Site, int]]:
    counts = Counter(map(id, sites))
    return [(site, counts[key]) for key, site in {id(site): site for site in sites}.items()]


def _shared(tables: Sequence[Passing], sites: Sequence[tuple[Site, int]]) -> Passing:
    stages, slowest = sum(count for _, count in sites), min(site.device.fp16_tflops for site, _ in sites)
    rows = []
    for index, fastest in enumerate(floor(tables)):
        each = [(table[index], site, count) for table, (site, count) in zip(tables, sites, strict=True)]
        pace = sum(count / stages * fastest.time_s / row.time_s for row, _, count in each)
        slow_s = min(row.block_s for row, site, _ in each if site.device.fp16_tflops == slowest)
        rows.append(fastest._replace(time_s=fastest.time_s / pace, slow_block_s=slow_s))
    return tuple(rows)
