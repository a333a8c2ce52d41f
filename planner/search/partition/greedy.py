"""A lower bound on the surrogate of one layout under one scheme, from how many blocks each rank can take.

Each rank lists its least load for one block more, and one more again, until its memory is full. The slowest rank
of any plan has at least the load at which the ranks first take all the blocks between them.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from math import ceil, inf
from typing import NamedTuple

from planner.cost.layer.kinds import Unit
from planner.cost.pipeline.schedules import moments
from planner.plan.layout import Strategy
from planner.search.partition.chunk_sizes import Chain, Sizes, starts_of, tightened
from planner.search.partition.objective import Item, Surrogate, total
from planner.search.space.layer_strategies import Scheme

FEW_PLACES = 32  # in a chunk with more, all places share one floor


class Least(NamedTuple):
    step_s: float
    slowest_s: float = inf
    ladders: Sequence[Sequence[float]] = ()  # per rank: its load with the fewest blocks, with one more, and so on
    overflows: bool = False  # the devices are too small, whatever the hosts hold
    spread_s: float = 0  # a weaker bound, which only grows as more blocks recompute

    def rungs_within(self, load_s: float) -> list[int]:
        """Per rank, how many counts of blocks, from its fewest up, stay within this load."""
        return [bisect_right(ladder, load_s * (1 + 1e-9)) for ladder in self.ladders]


class Floor(NamedTuple):
    """The least that a block in some place can cost."""

    item: Item
    saving_bytes: float  # the most that another strategy takes off it, with one micro-batch in flight
    s_per_byte: float  # at no less than this price


class Bottleneck:
    def __init__(self, surrogate: Surrogate, chain: Chain, sizes: Sizes) -> None:
        self.surrogate, self.chain, self.sizes = surrogate, chain, sizes
        self.windows = starts_of(sizes, len(chain.blocks))
        self._floors: dict[tuple[object, ...], Floor] = {}
        self.around = [surrogate.edge(chunk, chain.least_cut, chain.least_cut) for chunk in range(len(sizes))]
        for chunk in {0, len(sizes) - 1}:
            rank, ends = chunk % surrogate.layout.pp, chain.ends(chunk, len(sizes))
            items = (self.around[chunk], *(surrogate.item(rank, unit, surrogate.ends) for unit in ends))
            self.around[chunk] = total((1, item) for item in items)

    def least(self, scheme: Scheme) -> Least:
        pp, sizes = self.surrogate.layout.pp, self.sizes
        ladders = []
        for rank in range(pp):
            if not (ladder := self._ladder(rank, scheme)):
                return Least(inf, overflows=ladder is not None)
            ladders.append(ladder)
        spare = len(self.chain.blocks) - sum(size.start for size in sizes)
        rungs = sorted([load_s for ladder in ladders for load_s in ladder[1:]])
        if len(rungs) < spare:
            return Least(inf, overflows=True)
        mean_s, fill_s = self._sums_s(scheme)
        slowest_s = max(mean_s, *(ladder[0] for ladder in ladders), *rungs[max(0, spare - 1) : spare])
        rest_s = fill_s + self.surrogate.constant_s
        return Least(slowest_s + rest_s, slowest_s, ladders, spread_s=mean_s + rest_s)

    def narrowed(self, least: Least, ceiling_s: float) -> Sizes:
        """Less the sizes with which a rank cannot fit, or the step would take longer than the ceiling."""
        pp, more = self.surrogate.layout.pp, least.rungs_within(least.slowest_s + ceiling_s - least.step_s)
        sizes = [range(size.start, min(size.stop, size.start + more[c % pp])) for c, size in enumerate(self.sizes)]
        return tightened(sizes, len(self.chain.blocks))

    def blocks(self, least: Least) -> list[int]:
        """A split that follows the ladders. Ranks fill their chunks in the same order, which keeps the rounds even."""
        pp, blocks = self.surrogate.layout.pp, [size.start for size in self.sizes]
        rungs = sorted((load_s, -rank) for rank, ladder in enumerate(least.ladders) for load_s in ladder[1:])
        ends = self._ends_in_blocks(least)
        for _, rank in rungs[: len(self.chain.blocks) - sum(blocks)]:
            open_chunks = (c for c in range(-rank, len(blocks), pp) if blocks[c] + 1 in self.sizes[c])
            blocks[min(open_chunks, key=lambda chunk: (blocks[chunk] + ends.get(chunk, 0), -chunk))] += 1
        return blocks

    def late_blocks(self, least: Least) -> tuple[int, ...] | None:
        """A split within the bound that fills the last chunks first, since they hold the fewest micro-batches."""
        pp, blocks = self.surrogate.layout.pp, [size.start for size in self.sizes]
        rooms = [rungs - 1 for rungs in least.rungs_within(least.slowest_s)]
        left, share = len(self.chain.blocks) - sum(blocks), ceil(len(self.chain.blocks) / len(blocks))
        wanted = [share] * len(blocks)
        wanted[-1] -= self._ends_in_blocks(least)[len(blocks) - 1]
        for chunk in reversed(range(len(blocks))):
            more = max(0, min(min(wanted[chunk], self.sizes[chunk][-1]) - blocks[chunk], rooms[chunk % pp], left))
            blocks[chunk], rooms[chunk % pp], left = blocks[chunk] + more, rooms[chunk % pp] - more, left - more
        return None if left else tuple(blocks)

    def _ends_in_blocks(self, least: Least) -> dict[int, int]:
        block_s = min((ladder[1] - ladder[0] for ladder in least.ladders if ladder[1:]), default=0) or 1
        return {chunk: round(self.around[chunk].load_s / block_s) for chunk in (0, len(self.sizes) - 1)}

    def _sums_s(self, scheme: Scheme) -> tuple[float, float]:
        """The mean load and the fill, with every block on the rank that suits it best."""
        surrogate = self.surrogate
        ranks = {id(site): rank for rank, site in enumerate(surrogate.sites)}.values()
        load_s, fill_s = sum([each.load_s for each in self.around]), sum([each.fill_s for each in self.around])
        more_load_s = more_fill_s = inf
        for unit, count in surrogate.pricing.unit_counts.items():
            if unit.role == "block":
                items = [self._floor(rank, (unit,), scheme.options).item for rank in ranks]
                least_load_s, least_fill_s = min(each.load_s for each in items), min(each.fill_s for each in items)
                load_s, fill_s = load_s + count * least_load_s, fill_s + count * least_fill_s
                if scheme.leading:
                    items = [surrogate.item(rank, unit, scheme.leading) for rank in ranks]
                    more_load_s = min(more_load_s, *(each.load_s - least_load_s for each in items))
                    more_fill_s = min(more_fill_s, *(each.fill_s - least_fill_s for each in items))
        if scheme.leading:
            leading = sum(min(scheme.first, size.start) for size in self.sizes)
            leading = max(leading, len(self.chain.blocks) - sum(max(0, s.stop - 1 - scheme.first) for s in self.sizes))
            load_s, fill_s = load_s + leading * more_load_s, fill_s + leading * more_fill_s
        return load_s / surrogate.layout.pp, fill_s

    def _ladder(self, rank: int, scheme: Scheme) -> list[float] | None:
        """Empty if even the fewest blocks overflow the device, and None if they overflow the host."""
        surrogate = self.surrogate
        moment = max(moments(surrogate.shape, rank), key=lambda each: each[::-1])
        load_s = size_bytes = host_bytes = working_bytes = 0.0
        loads_s, sizes_bytes, price = [], [], inf
        savings_bytes, saving_bytes = [], 0.0
        for in_flight, chunk in zip(moment, range(rank, len(self.sizes), surrogate.layout.pp), strict=True):
            around, size = self.around[chunk], self.sizes[chunk]
            load_s, host_bytes = load_s + around.load_s, host_bytes + around.host_bytes
            size_bytes += around.resident_bytes + in_flight * around.held_bytes
            working_bytes = max(working_bytes, around.working_bytes)
            for first, count, (item, saved_bytes, s_per_byte) in self._places(rank, chunk, scheme):
                each_bytes, needed = item.resident_bytes + in_flight * item.held_bytes, min(count, size.start - first)
                price = min(price, s_per_byte / in_flight) if in_flight else price
                if needed > 0:
                    load_s, size_bytes = load_s + needed * item.load_s, size_bytes + needed * each_bytes
                    host_bytes, working_bytes = host_bytes + needed * item.host_bytes, max(working_bytes, item[5])
                    saving_bytes, count = saving_bytes + needed * in_flight * saved_bytes, count - needed
                loads_s += [item.load_s] * count
                sizes_bytes += [each_bytes] * count
                savings_bytes += [in_flight * saved_bytes] * count
        if host_bytes and host_bytes > surrogate.host_rooms_bytes[rank]:
            return None
        if len(moment) > 1:  # the next block may go to any of the rank's chunks
            loads_s, sizes_bytes, savings_bytes = sorted(loads_s), sorted(sizes_bytes), sorted(savings_bytes)[::-1]
        ladder = []
        for rung_s, over_bytes, saved_bytes in zip(
            accumulate(loads_s, initial=load_s),
            accumulate(sizes_bytes, initial=size_bytes + working_bytes - surrogate.rooms_bytes[rank]),
            accumulate(savings_bytes, initial=saving_bytes),
            strict=True,
        ):
            if over_bytes > saved_bytes:
                break
            ladder.append(rung_s + over_bytes * price if over_bytes > 0 else rung_s)
        return list(accumulate(ladder[::-1], min))[::-1]

    def _places(self, rank: int, chunk: int, scheme: Scheme) -> list[tuple[int, int, Floor]]:
        """The chunk's places in stretches: the first place, their number, and the floor of what can lie there."""
        most, window = self.sizes[chunk].stop - 1, self.windows[chunk]
        chain, leading = self.chain, min(most, scheme.first)
        stretches = [(first, count) for first, count in ((0, leading), (leading, most - leading)) if count]
        if not chain.alike and len(window) == len(self.sizes[chunk]) == 1:  # its blocks are known, and all needed
            return [
                (0, blocks, self._floor(rank, (unit,), scheme.at(first)))
                for first, count in stretches
                for unit, blocks in chain.counts(window.start + first, window.start + first + count).items()
            ]
        if not chain.alike and most <= FEW_PLACES:
            stretches = [(place, 1) for place in range(most)]
        kinds = (chain.kinds(window.start + first, window.stop + first + count - 1) for first, count in stretches)
        return [
            (first, count, self._floor(rank, each, scheme.at(first)))
            for (first, count), each in zip(stretches, kinds, strict=True)
            if each
        ]

    def _floor(self, rank: int, units: tuple[Unit, ...], options: tuple[Strategy, ...]) -> Floor:
        if (known := self._floors.get(key := (id(self.surrogate.sites[rank]), units, options))) is None:
            priced = ([self.surrogate.item(rank, unit, strategy) for unit in units] for strategy in options)
            items = [Item._make(map(min, rows[0], *rows)) for rows in priced]
            quickest = min(items)
            savings = [(quickest[2] + quickest[3] - each[2] - each[3], each.load_s - quickest.load_s) for each in items]
            savings = [(saved_bytes, more_s) for saved_bytes, more_s in savings if saved_bytes > 0]
            known = self._floors[key] = Floor(
                quickest._replace(
                    fill_s=min(e.fill_s for e in items), working_bytes=min(e.working_bytes for e in items)
                ),
                max((saved_bytes for saved_bytes, _ in savings), default=0),
                min((more_s / saved_bytes for saved_bytes, more_s in savings), default=inf),
            )
        return known
