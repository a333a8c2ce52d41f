"""Where the model may be cut: the sizes of each chunk, and the runs of layers that it can then hold."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import accumulate
from math import ceil, floor

from planner.cost.layer.layer_types import LayerType
from planner.cost.pricing import Pricing
from planner.plan.layout import Layout
from planner.plan.schedules.schedule import Pipeline
from planner.plan.split import balanced_blocks
from planner.targets.target import Target

Sizes = tuple[range, ...]  # per chunk, the numbers of blocks that it may have


@dataclass(frozen=True, eq=False)
class BlockRun:
    """Consecutive blocks, with every place from which the model has just these."""

    layer_types: tuple[LayerType, ...]
    elements_in: float  # per sample, at the cut before them
    elements_out: float
    starts: Sequence[int]  # meaningless if all blocks are alike


def sizes_of(pricing: Pricing, target: Target, layout: Layout) -> Sizes:
    """The sizes that are searched for each chunk of a layout."""
    blocks = pricing.model.blocks
    if not target.uneven_stages:
        return tightened(fixed([blocks // layout.chunks] * layout.chunks), blocks)
    speeds = tuple([placement.device.fp16_tflops for placement in pricing.placements(layout)])
    pipeline = layout.pipeline(global_batch=0)  # the number of micro-batches does not matter
    return _uneven_sizes(blocks, pipeline, speeds, target.empty_end_stages(layout))


@lru_cache(maxsize=4096)
def _uneven_sizes(blocks: int, pipeline: Pipeline, speeds: tuple[float, ...], empty_ends: bool) -> Sizes:
    """A stage takes up to twice its share. Chunks of an interleaved pipeline stall it unless they stay near theirs."""
    last = pipeline.chunks - 1
    even = blocks / pipeline.chunks
    sizes = []
    for chunk in range(pipeline.chunks):
        rank = pipeline.rank_of(chunk)
        share = even * pipeline.stages * speeds[rank] / sum(speeds)
        fewest = 0 if empty_ends and chunk in (0, last) else 1
        if pipeline.virtual_stages == 1:
            sizes.append(range(fewest, 2 * ceil(max(share, even)) + 3))
            continue
        if chunk > 0 and rank != pipeline.rank_of(last):  # the embedding's chunk and the head's rank may need few
            fewest = max(fewest, floor(min(share, even)) - 1)
        sizes.append(range(fewest, ceil(max(share, even)) + 2))
    return tightened(sizes, blocks)


def fixed(blocks: Sequence[int]) -> Sizes:
    """The sizes that allow only this split."""
    return tuple(range(count, count + 1) for count in blocks)


def near(blocks: Sequence[int], sizes: Sizes, reach: int) -> Sizes:
    """Those of the sizes that lie within `reach` of this split."""
    nearby = [
        range(max(count - reach, size.start), min(count + reach + 1, size.stop))
        for count, size in zip(blocks, sizes, strict=True)
    ]
    return tightened(nearby, sum(blocks))


def balanced(sizes: Sizes, blocks: int) -> tuple[int, ...] | None:
    """The balanced split, if the sizes allow it."""
    if not sizes:
        return None
    counts = balanced_blocks(blocks, len(sizes))
    return counts if all(count in size for count, size in zip(counts, sizes, strict=True)) else None


def tightened(sizes: Sequence[range], blocks: int) -> Sizes:
    """The sizes, less those that the other chunks cannot make up to the whole; empty if none is left."""
    spare = blocks - sum(size.start for size in sizes)
    short = sum(size.stop - 1 for size in sizes) - blocks
    if spare < 0 or short < 0 or not all(sizes):
        return ()
    return tuple(
        range(max(size.start, size.stop - 1 - short), min(size.stop, size.start + spare + 1)) for size in sizes
    )


def starts_of(sizes: Sizes, blocks: int) -> list[range]:
    """For each chunk, the numbers of blocks that may come before it."""
    least = [0, *accumulate(size.start for size in sizes)]
    most = [0, *accumulate(size.stop - 1 for size in sizes)]
    starts = []
    for chunk in range(len(sizes)):
        earliest = max(least[chunk], blocks - (most[-1] - most[chunk]))
        latest = min(most[chunk], blocks - (least[-1] - least[chunk]))
        starts.append(range(earliest, latest + 1))
    return starts


class Chain:
    """The model's layers, as the cuts see them."""

    def __init__(self, pricing: Pricing) -> None:
        self.inputs, self.blocks, self.heads = (
            tuple(each for each in pricing.layer_types if each.role == role) for role in ("input", "block", "head")
        )
        self.block_counts = Counter(self.blocks)
        before = self.inputs[-1].body.output.at(pricing.seq_len) if self.inputs else 0
        self.cuts = [before, *(each.body.output.at(pricing.seq_len) for each in self.blocks)]  # elements per sample
        self.least_cut = min(self.cuts)
        self.alike = len(self.block_counts) == len(set(self.cuts)) == 1
        self._places: dict[LayerType, list[int]] = defaultdict(list)
        for place, layer_type in enumerate(self.blocks):
            self._places[layer_type].append(place)
        self._runs = cache(self._runs_in)
        self._types = cache(lambda start, stop: tuple(self.counts(start, stop)))

    def runs(self, size: int, window: range) -> list[BlockRun]:
        """The distinct runs of this size that start in the window."""
        return self._runs(size, range(1) if self.alike else window)

    def _runs_in(self, size: int, window: range) -> list[BlockRun]:
        found = defaultdict(list)
        for start in range(window.start, min(window.stop, len(self.blocks) - size + 1)):
            found[self.blocks[start : start + size], self.cuts[start], self.cuts[start + size]].append(start)
        return [BlockRun(*run, starts) for run, starts in found.items()]

    def types_in(self, start: int, stop: int) -> tuple[LayerType, ...]:
        """The distinct blocks in a stretch."""
        return self.blocks[:1] if self.alike else self._types(start, stop)

    def counts(self, start: int, stop: int) -> dict[LayerType, int]:
        """How many blocks of each type a stretch has."""
        counts = {each: bisect_left(places, stop) - bisect_left(places, start) for each, places in self._places.items()}
        return {layer_type: count for layer_type, count in counts.items() if count}

    def ends(self, chunk: int, chunks: int) -> tuple[LayerType, ...]:
        """The inputs and heads that a chunk holds beside its blocks."""
        return self.inputs * (chunk == 0) + self.heads * (chunk == chunks - 1)
