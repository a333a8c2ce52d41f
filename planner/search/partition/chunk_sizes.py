"""Where the model may be cut: the sizes of each chunk, and the runs of layers that it can then hold."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from math import ceil, floor
from typing import NamedTuple

from planner.cost.layer.kinds import Unit
from planner.cost.pricing import Pricing
from planner.plan.layout import Layout
from planner.plan.split import balanced_blocks
from planner.targets.target import Target

Sizes = tuple[range, ...]  # per chunk, the numbers of blocks that it may have


class Run(NamedTuple):
    """Consecutive blocks, with every place from which the model has just these."""

    units: tuple[Unit, ...]
    elements_in: float  # per sample, at the cut before them
    elements_out: float
    starts: Sequence[int]  # meaningless if all blocks are alike


def sizes_of(pricing: Pricing, target: Target, layout: Layout) -> Sizes:
    """A stage takes up to twice its share. Chunks of an interleaved pipeline stall it unless they stay near theirs."""
    blocks, chunks, pp = pricing.model.blocks, layout.chunks, layout.pp
    if not target.uneven_stages:
        return tightened([range(blocks // chunks, blocks // chunks + 1)] * chunks, blocks)
    speeds = [site.device.fp16_tflops for site in pricing.sites(layout)]
    even, sizes = blocks / chunks, []
    for chunk in range(chunks):
        share = even * pp * speeds[chunk % pp] / sum(speeds)
        fewest = int(chunk not in (0, chunks - 1) or not target.empty_end_stages(layout))
        if layout.virtual_stages == 1:
            sizes.append(range(fewest, 2 * ceil(max(share, even)) + 3))
        else:  # the rank with the head, and the chunk with the embedding, may need far fewer
            near = 0 if chunk == 0 or chunk % pp == pp - 1 else floor(min(share, even)) - 1
            sizes.append(range(max(fewest, near), ceil(max(share, even)) + 2))
    return tightened(sizes, blocks)


def fixed(blocks: Sequence[int]) -> Sizes:
    return tuple(range(count, count + 1) for count in blocks)


def near(blocks: Sequence[int], sizes: Sizes, reach: int) -> Sizes:
    pairs = zip(blocks, sizes, strict=True)
    return tightened([range(max(n - reach, s.start), min(n + reach + 1, s.stop)) for n, s in pairs], sum(blocks))


def balanced(sizes: Sizes, blocks: int, layout: Layout) -> tuple[int, ...] | None:
    counts = balanced_blocks(blocks, layout.pp, layout.virtual_stages)
    return counts if sizes and all(count in size for count, size in zip(counts, sizes, strict=True)) else None


def tightened(sizes: Sequence[range], blocks: int) -> Sizes:
    """Less the sizes that the other chunks cannot make up to the whole; empty if none is left."""
    spare, short = blocks - sum(size.start for size in sizes), sum(size.stop - 1 for size in sizes) - blocks
    if spare < 0 or short < 0 or not all(sizes):
        return ()
    return tuple(
        range(max(size.start, size.stop - 1 - short), min(size.stop, size.start + spare + 1)) for size in sizes
    )


def starts_of(sizes: Sizes, blocks: int) -> list[range]:
    """Per chunk, the blocks that may come before it."""
    least = [0, *accumulate(size.start for size in sizes)]
    most = [0, *accumulate(size.stop - 1 for size in sizes)]
    return [
        range(
            max(least[chunk], blocks - most[-1] + most[chunk]), min(most[chunk], blocks - least[-1] + least[chunk]) + 1
        )
        for chunk in range(len(sizes))
    ]


class Chain:
    """The model's layers, as the cuts see them."""

    def __init__(self, pricing: Pricing) -> None:
        self.pricing, self.seq_len = pricing, pricing.seq_len
        self.inputs, self.blocks, self.heads = (
            tuple(unit for unit in pricing.units if unit.role == role) for role in ("input", "block", "head")
        )
        before = self.inputs[-1].body.output.at(self.seq_len) if self.inputs else 0
        self.cuts = [before, *(unit.body.output.at(self.seq_len) for unit in self.blocks)]  # elements per sample
        self.alike = len(set(self.blocks)) == len(set(self.cuts)) == 1
        self._sizes: dict[tuple[object, ...], Sizes] = {}
        self._runs: dict[tuple[int, range], list[Run]] = {}
        self._kinds: dict[tuple[int, int], tuple[Unit, ...]] = {}
        self._places: dict[Unit, list[int]] = defaultdict(list)
        for place, unit in enumerate(self.blocks):
            self._places[unit].append(place)

    @cached_property
    def least_cut(self) -> float:
        return min(self.cuts)

    def sizes(self, target: Target, layout: Layout) -> Sizes:
        key = (layout.pp, layout.virtual_stages, layout.rank_order, target.empty_end_stages(layout))
        if key not in self._sizes:
            self._sizes[key] = sizes_of(self.pricing, target, layout)
        return self._sizes[key]

    def runs(self, size: int, window: range) -> list[Run]:
        """Those of this size that start in the window."""
        if self.alike:
            window = range(1)
        if (size, window) not in self._runs:
            found = defaultdict(list)
            for start in range(window.start, min(window.stop, len(self.blocks) - size + 1)):
                found[self.blocks[start : start + size], self.cuts[start], self.cuts[start + size]].append(start)
            self._runs[size, window] = [Run(*key, starts) for key, starts in found.items()]
        return self._runs[size, window]

    def kinds(self, start: int, stop: int) -> tuple[Unit, ...]:
        """The distinct blocks in a stretch."""
        if self.alike:
            return self.blocks[:1]
        if (start, stop) not in self._kinds:
            self._kinds[start, stop] = tuple(self.counts(start, stop))
        return self._kinds[start, stop]

    def counts(self, start: int, stop: int) -> dict[Unit, int]:
        """How many blocks of each kind a stretch has."""
        counts = {unit: bisect_left(places, stop) - bisect_left(places, start) for unit, places in self._places.items()}
        return {unit: count for unit, count in counts.items() if count}

    def ends(self, chunk: int, chunks: int) -> tuple[Unit, ...]:
        return self.inputs * (chunk == 0) + self.heads * (chunk == chunks - 1)
