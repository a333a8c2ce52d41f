"""A pattern is all that one chunk could be: a run of blocks with a mix of strategies that no other mix beats."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import islice
from math import isqrt
from typing import NamedTuple

from planner.cost.layer.kinds import Unit
from planner.plan.layout import Strategy
from planner.search.partition.chunk_sizes import Chain, Run, Sizes, starts_of
from planner.search.partition.objective import Item, Surrogate, total
from planner.search.space.layer_strategies import Scheme

MOST_PAIRS = 2500  # of mixes that are joined; beyond that, some of nearly equal time are dropped first
MOST_PATTERNS = 32  # of one run in an interleaved pipeline

Mix = tuple[tuple[Unit, Strategy, int], ...]  # so many blocks of a kind take a strategy


class Pattern(NamedTuple):
    run: Run
    mix: Mix
    item: Item  # with the chunk's inputs, heads and sends


class Patterns:
    """Those of one layout under one scheme."""

    def __init__(self, surrogate: Surrogate, chain: Chain, scheme: Scheme) -> None:
        self.surrogate, self.chain, self.scheme = surrogate, chain, scheme
        self._mixes: dict[tuple[object, ...], list[tuple[Item, Mix]]] = {}
        self._patterns: dict[tuple[object, ...], list[Pattern]] = {}

    def within(self, sizes: Sizes) -> list[list[Pattern]]:
        """Per chunk."""
        windows = starts_of(sizes, len(self.chain.blocks))
        return [
            [each for size in sizes[chunk] for run in self.chain.runs(size, window) for each in self._of(chunk, run)]
            for chunk, window in enumerate(windows)
        ]

    def _of(self, chunk: int, run: Run) -> list[Pattern]:
        surrogate, layout = self.surrogate, self.surrogate.layout
        rank, ends = chunk % layout.pp, self.chain.ends(chunk, layout.chunks)
        if (key := (rank, chunk == 0, chunk == layout.chunks - 1, id(run))) not in self._patterns:
            items = [surrogate.item(rank, unit, surrogate.ends) for unit in ends]
            around = total((1, item) for item in (*items, surrogate.edge(chunk, run.elements_in, run.elements_out)))
            alone = layout.virtual_stages == 1
            mixes = self._mixed(rank, run) if alone else _thinned(self._mixed(rank, run), MOST_PATTERNS)
            found = (Pattern(run, mix, total([(1, around), (1, item)])) for item, mix in mixes)
            # A chunk that has its rank to itself takes the first mix that fits, which is the quickest.
            fitting = islice((each for each in found if surrogate.fits(rank, [each.item])), 1)
            self._patterns[key] = list(fitting if alone else found)
        return self._patterns[key]

    def _mixed(self, rank: int, run: Run) -> list[tuple[Item, Mix]]:
        scheme = self.scheme
        if (key := (id(self.surrogate.sites[rank]), run.units)) not in self._mixes:
            mixes: list[tuple[Item, Mix]] = [(Item(), ())]
            for place, units in ((0, run.units[: scheme.first]), (scheme.first, run.units[scheme.first :])):
                for unit, count in Counter(units).items():
                    mixes = _joined(mixes, self._repeated(rank, unit, scheme.at(place), count))
            self._mixes[key] = mixes
        return self._mixes[key]

    def _repeated(self, rank: int, unit: Unit, options: Sequence[Strategy], count: int) -> list[tuple[Item, Mix]]:
        """For so many blocks of one kind, by halves."""
        if (key := (id(self.surrogate.sites[rank]), unit, options, count)) not in self._mixes:
            if count == 1 or len(options) == 1:
                items = ((total([(count, self.surrogate.item(rank, unit, each))]), each) for each in options)
                self._mixes[key] = _undominated([(item, ((unit, each, count),)) for item, each in items])
            else:
                halves = (self._repeated(rank, unit, options, half) for half in (count // 2, count - count // 2))
                self._mixes[key] = _joined(*halves)
        return self._mixes[key]


def _joined(first: list[tuple[Item, Mix]], second: list[tuple[Item, Mix]]) -> list[tuple[Item, Mix]]:
    first = _thinned(first, max(isqrt(MOST_PAIRS), MOST_PAIRS // len(second)))
    second = _thinned(second, max(2, MOST_PAIRS // len(first))) if len(first) > 1 else second
    sums = [
        (a[0] + b[0] + a[1] + b[1], a[2] + b[2] + a[3] + b[3], a[5] if a[5] > b[5] else b[5], i, j)
        for i, (a, _) in enumerate(first)
        for j, (b, _) in enumerate(second)
    ]
    return [(total([(1, first[i][0]), (1, second[j][0])]), first[i][1] + second[j][1]) for i, j in _front(sums)]


def _undominated(mixes: list[tuple[Item, Mix]]) -> list[tuple[Item, Mix]]:
    points = [
        (a.load_s + a.fill_s, a.resident_bytes + a.held_bytes, a.working_bytes, i, 0) for i, (a, _) in enumerate(mixes)
    ]
    return [mixes[index] for index, _ in _front(points)]


def _front(points: list[tuple[float, float, float, int, int]]) -> list[tuple[int, int]]:
    """Of (time, bytes, working bytes, …), those that no other beats in all three.

    Resident and held bytes count as one: the first vary only without a pipeline, where one micro-batch is in flight.
    """
    kept = []
    least: dict[float, float] = {}  # bytes, by working bytes
    for _, size_bytes, working_bytes, first, second in sorted(points):
        if all(size_bytes < most - 1 or working_bytes < level for level, most in least.items()):
            least[working_bytes] = size_bytes
            kept.append((first, second))
    return kept


def _thinned(mixes: list[tuple[Item, Mix]], most: int) -> list[tuple[Item, Mix]]:
    """Evenly spaced, from the quickest to the leanest."""
    if len(mixes) <= most:
        return mixes
    return [mixes[index * (len(mixes) - 1) // (most - 1)] for index in range(most)]


def strategies_of(pattern: Pattern, scheme: Scheme) -> list[Strategy]:
    """Block by block. Recomputation and resharding go to the earlier blocks, which hold their memory longest."""
    if len(scheme.options) == 1:
        return [scheme.at(place)[0] for place in range(len(pattern.run.units))]
    queues: dict[Unit, list[Strategy]] = {}
    for unit, strategy, count in sorted(pattern.mix, key=lambda each: scheme.options.index(each[1])):
        queues.setdefault(unit, []).extend([strategy] * count)
    return [queues[unit].pop() for unit in pattern.run.units]
