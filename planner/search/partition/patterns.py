"""A pattern is all that one chunk could be: a run of blocks with a mix of strategies that no other mix beats."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import islice
from math import isqrt
from typing import NamedTuple

from planner.cost.layer.layer_types import LayerType
from planner.cost.network.process_groups import Placement
from planner.plan.layout import Strategy
from planner.search.partition.chunk_sizes import BlockRun, Chain, Sizes, starts_of
from planner.search.partition.objective import Item, Surrogate, total
from planner.search.space.layer_strategies import Scheme

MOST_PAIRS = 2500  # of mixes that are joined; beyond that, some of nearly equal time are dropped first
MOST_PATTERNS = 32  # of one run in an interleaved pipeline

Choices = tuple[tuple[LayerType, Strategy, int], ...]  # so many blocks of a type take a strategy


class Mix(NamedTuple):
    item: Item
    choices: Choices


class Pattern(NamedTuple):
    run: BlockRun
    choices: Choices
    item: Item  # with the chunk's inputs, heads and sends

    @property
    def blocks(self) -> int:
        return len(self.run.layer_types)


class Patterns:
    """The patterns of one layout under one scheme."""

    def __init__(self, surrogate: Surrogate, chain: Chain, scheme: Scheme) -> None:
        self.surrogate = surrogate
        self.chain = chain
        self.scheme = scheme
        self._of_run = cache(self._patterns_of)
        self._thinned_patterns = cache(self._thinned_patterns_of)
        self._mixes = cache(self._mixes_of)
        self._repeated = cache(self._mixes_of_one_type)

    def within(self, sizes: Sizes) -> list[list[Pattern]]:
        """For each chunk, its patterns of every run that has one of its sizes and can start where the chunk does."""
        patterns = []
        for chunk, window in enumerate(starts_of(sizes, len(self.chain.blocks))):
            runs = [run for size in sizes[chunk] for run in self.chain.runs(size, window)]
            patterns.append([pattern for run in runs for pattern in self._of_run(chunk, run)])
        return patterns

    def _patterns_of(self, chunk: int, run: BlockRun) -> list[Pattern]:
        surrogate = self.surrogate
        pipeline = surrogate.pipeline
        placement = surrogate.placement_of(chunk)
        ends = [surrogate.item(placement, each, surrogate.ends) for each in self.chain.ends(chunk, pipeline.chunks)]
        around = total((1, item) for item in (*ends, surrogate.edge(chunk, run.elements_in, run.elements_out)))
        if pipeline.virtual_stages > 1:
            return self._thinned_patterns(placement, run, around)
        patterns = (_pattern(run, mix, around) for mix in self._mixes(placement, run.layer_types))
        # A chunk that has its rank to itself takes the first mix that fits, which is the quickest.
        return list(islice((each for each in patterns if surrogate.fits(pipeline.rank_of(chunk), [each.item])), 1))

    def _thinned_patterns_of(self, placement: Placement, run: BlockRun, around: Item) -> list[Pattern]:
        return [_pattern(run, mix, around) for mix in _thinned(self._mixes(placement, run.layer_types), MOST_PATTERNS)]

    def _mixes_of(self, placement: Placement, layer_types: tuple[LayerType, ...]) -> list[Mix]:
        """The undominated mixes of these blocks, from the quickest to the leanest."""
        first = self.scheme.first
        mixes = [Mix(Item(), ())]
        for place, stretch in ((0, layer_types[:first]), (first, layer_types[first:])):
            for layer_type, count in Counter(stretch).items():
                mixes = _joined(mixes, self._repeated(placement, layer_type, self.scheme.at(place), count))
        return mixes

    def _mixes_of_one_type(
        self, placement: Placement, layer_type: LayerType, options: tuple[Strategy, ...], count: int
    ) -> list[Mix]:
        """The same for so many blocks of one type, joined from two halves."""
        if count > 1 and len(options) > 1:
            half = count // 2
            return _joined(*(self._repeated(placement, layer_type, options, each) for each in (half, count - half)))
        mixes = []
        for strategy in options:
            item = total([(count, self.surrogate.item(placement, layer_type, strategy))])
            mixes.append(Mix(item, ((layer_type, strategy, count),)))
        return [mixes[index] for index in _undominated([_point(mix.item) for mix in mixes])]


def _pattern(run: BlockRun, mix: Mix, around: Item) -> Pattern:
    return Pattern(run, mix.choices, total([(1, around), (1, mix.item)]))


def _point(item: Item) -> tuple[float, float, float]:
    """An item's time, lasting bytes and working bytes.

    Resident and held bytes count as one: the first vary only without a pipeline, where one micro-batch is in flight.
    """
    return item.load_s + item.fill_s, item.lasting_bytes(1), item.working_bytes


def _joined(first: list[Mix], second: list[Mix]) -> list[Mix]:
    """The undominated sums of one mix from each list."""
    first = _thinned(first, max(isqrt(MOST_PAIRS), MOST_PAIRS // len(second)))
    if len(first) > 1:
        second = _thinned(second, max(2, MOST_PAIRS // len(first)))
    second_points = [_point(mix.item) for mix in second]
    sums = [
        (time_s + more_s, size_bytes + more_bytes, max(working_bytes, other_working_bytes))
        for time_s, size_bytes, working_bytes in (_point(mix.item) for mix in first)
        for more_s, more_bytes, other_working_bytes in second_points
    ]
    pairs = [(first[index // len(second)], second[index % len(second)]) for index in _undominated(sums)]
    return [Mix(total([(1, one.item), (1, other.item)]), one.choices + other.choices) for one, other in pairs]


def _undominated(points: Sequence[tuple[float, float, float]]) -> list[int]:
    """The indices of the points that no other beats in all three, the quickest first."""
    kept = []
    least_bytes: dict[float, float] = {}  # of those kept, by their working bytes
    for index in sorted(range(len(points)), key=points.__getitem__):
        _, size_bytes, working_bytes = points[index]
        if all(size_bytes < least - 1 or working_bytes < level for level, least in least_bytes.items()):
            least_bytes[working_bytes] = size_bytes
            kept.append(index)
    return kept


def _thinned(mixes: list[Mix], most: int) -> list[Mix]:
    """At most so many mixes, evenly spaced from the quickest to the leanest."""
    if len(mixes) <= most:
        return mixes
    return [mixes[index * (len(mixes) - 1) // (most - 1)] for index in range(most)]


def strategies_of(pattern: Pattern, scheme: Scheme) -> list[Strategy]:
    """Each block's strategy. Recomputation and resharding go to the earlier blocks, which hold their memory longest."""
    if len(scheme.options) == 1:
        return [scheme.at(place)[0] for place in range(pattern.blocks)]
    queues: dict[LayerType, list[Strategy]] = {}
    for layer_type, strategy, count in sorted(pattern.choices, key=lambda each: scheme.options.index(each[1])):
        queues.setdefault(layer_type, []).extend([strategy] * count)
    return [queues[layer_type].pop() for layer_type in pattern.run.layer_types]
