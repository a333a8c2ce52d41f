"""The moves of one block between two chunks that could shorten a step.

A step is as long as its longest chain of passes. Every chain that was ever the longest is still a chain after a move,
so its new length bounds the new step from below. Only the moves that shorten all known chains need to be priced, and
each that is priced adds its own longest chain.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.cost.memory.peak import held_at_peak_bytes
from planner.cost.pipeline.timeline import longest_chain
from planner.cost.step import Step

Array = NDArray[np.float64]
NEARLY_FITS = 1.01  # the blocks that change hands may be smaller than the one that the memory is estimated from


class Move(NamedTuple):
    giver: int  # chunks
    taker: int


class BlockMoves:
    """The moves from one step that are still worth pricing."""

    def __init__(self, step: Step, margin: float, *, empty_ends: bool) -> None:
        self.step = step
        self._durations_s = _durations_s(step)
        self._block_s = np.array([_block_durations_s(step, chunk) for chunk in range(step.pipeline.chunks)])
        fewest = np.ones(step.pipeline.chunks)
        fewest[[0, -1]] = not empty_ends
        gives = np.array(step.assignment.blocks) > fewest
        ranks = np.array([step.pipeline.rank_of(chunk) for chunk in range(step.pipeline.chunks)])
        takes = np.array([_has_room(step, chunk, margin) for chunk in range(step.pipeline.chunks)])
        is_possible = gives[:, None] & (takes[None, :] | (ranks[:, None] == ranks[None, :]))
        np.fill_diagonal(is_possible, False)
        self._bounds_s = np.where(is_possible, 0.0, np.inf)  # on the step's time, by giver and taker
        self.learn(step)

    def learn(self, priced: Step) -> None:
        """Raises the bounds by the longest chain of a step with the same layout and other blocks."""
        last_rank = max(range(len(priced.stages)), key=lambda rank: priced.ends_s[rank] + priced.stages[rank].reduce_s)
        counts = np.array(longest_chain(priced.pipeline, priced.durations, last_rank))
        straggling = priced.pricing.straggling(priced.layout)
        now_s = priced.time_s + straggling * float((counts * (self._durations_s - _durations_s(priced))).sum())
        per_block_s = straggling * (counts * self._block_s).sum(axis=1)
        self._bounds_s = np.maximum(self._bounds_s, now_s - per_block_s[:, None] + per_block_s[None, :])

    def under(self, wanted_s: float) -> Iterator[Move]:
        """The moves whose bound is under this time, the lowest first, each once. `learn` may be called meanwhile."""
        while (least_s := self._bounds_s.min()) < wanted_s:
            first_of_ties = np.argmax(self._bounds_s <= least_s * (1 + 1e-9))  # the same on every machine
            giver, taker = np.unravel_index(first_of_ties, self._bounds_s.shape)
            self._bounds_s[giver, taker] = np.inf
            yield Move(int(giver), int(taker))


def _durations_s(step: Step) -> Array:
    return np.array(step.durations)


def _block_durations_s(step: Step, chunk: int) -> list[float]:
    """The durations of a typical block on the chunk's rank, or failing that anywhere."""
    own = [layer for each in step.stages[step.pipeline.rank_of(chunk)].chunks for layer in each.layers]
    costs = [cost for layer_type, cost in own if layer_type.role == "block"]
    if not costs:
        layers = (layer for stage in step.stages for each in stage.chunks for layer in each.layers)
        costs = [cost for layer_type, cost in layers if layer_type.role == "block"]
    typical = costs[len(costs) // 2]
    return [typical.forward_s, typical.backward_s, typical.deferrable_s]


def _has_room(step: Step, chunk: int, margin: float) -> bool:
    """Whether the chunk's rank could hold one more block there, if it were like its smallest."""
    rank = step.pipeline.rank_of(chunk)
    stage = step.stages[rank]
    costs = [cost for each in stage.chunks for layer_type, cost in each.layers if layer_type.role == "block"]
    if not costs:
        return True
    held_bytes = [sum([cost.held_bytes for _, cost in each.layers]) for each in stage.chunks]
    held_bytes[chunk // step.pipeline.stages] += min(cost.held_bytes for cost in costs)
    more_bytes = held_at_peak_bytes(step.pipeline.moments(rank), held_bytes) - stage.memory_bytes["activations"]
    more_bytes += min(cost.resident_bytes for cost in costs)
    return stage.peak_bytes + more_bytes <= NEARLY_FITS * (1 - margin) * step.capacity_bytes(rank)
