"""How groups of ranks lie across the blocks of a tier, and what flows that meet on its uplinks get."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from planner.cluster.topology import Blocks

Axes = tuple[tuple[int, int], ...]  # (size, stride) in ranks

# Equal blocks cut equal groups in a pattern that repeats, so the first few blocks stand for all of them.
SAMPLED_BLOCKS = 64


class Cut(NamedTuple):
    """What the boundaries of a tier do to a family of sibling groups, at their worst."""

    blocks: int  # that one group touches
    fewest: int  # members of one group in a block that it touches
    most: int
    crossing: int  # groups that leave one block
    pairs: int  # of members, one in a block and one outside it, over all those groups


def merged(axes: Axes) -> Axes:
    """The same ranks in the fewest axes, innermost first."""
    result: list[tuple[int, int]] = []
    for size, stride in sorted((axis for axis in axes if axis[0] > 1), key=lambda axis: axis[1]):
        if result and math.prod(result[-1]) == stride:
            result[-1] = (result[-1][0] * size, result[-1][1])
        else:
            result.append((size, stride))
    return tuple(result)


def _below(axes: Axes, limit: int) -> int:
    """How many ranks under `limit` the group of rank 0 has."""
    if not axes or limit <= 0:
        return int(limit > 0)
    (size, stride), inner = axes[-1], axes[:-1]
    whole = min(size, limit // stride)
    rest = _below(inner, limit - whole * stride) if whole < size else 0
    return whole * math.prod(size for size, _ in inner) + rest


def _between(axes: Axes) -> Axes:
    """The axes that lead from a group to the siblings interleaved with it."""
    starts = [1, *(size * stride for size, stride in axes)]
    return tuple((max(1, stride // start), start) for start, (_, stride) in zip(starts, axes, strict=False))


def _sampled(blocks: Blocks, slab: int, devices: int) -> Iterator[tuple[int, int]]:
    last = blocks.index(devices - 1)
    period = 1 if slab % blocks.size == 0 else slab // math.gcd(slab, blocks.size)
    indices = range(last if blocks.ends else min(last, period, SAMPLED_BLOCKS))
    for index in (*indices, min(last, slab // blocks.size), last):  # the middle one holds the first slab's end
        start, end = blocks.bounds(index)
        yield start, min(end, devices)


def _pairs(ranks: int, piece: int, groups: int) -> int:
    """With one end in a piece of a slab, which so many groups share as evenly as they can."""
    members, fuller = divmod(piece, groups)
    return (groups - fuller) * members * (ranks - members) + fuller * (members + 1) * (ranks - members - 1)


def cut_of(axes: Axes, blocks: Blocks, devices: int) -> Cut | None:
    """None if no group crosses a boundary. Interleaved siblings fill a slab of ranks, and slabs fill the cluster."""
    slab, siblings = math.prod(axes[-1]), _between(axes)
    devices = max(slab, devices // slab * slab)
    shapes = set()  # per block, the lengths of the slabs' pieces in it, leaving out whole slabs
    for start, end in _sampled(blocks, slab, devices):
        pieces = (end - start,) if start // slab == (end - 1) // slab else (-start % slab, end % slab)
        shapes.add(tuple(piece for piece in pieces if 0 < piece < slab))
    if not (lengths := {piece for shape in shapes for piece in shape}):
        return None
    ranks, longest = math.prod(size for size, _ in axes), max(lengths)
    return Cut(
        blocks=min(ranks, max(2, math.ceil(ranks * _below(siblings, longest) / longest))),
        fewest=min(max(1, piece // _below(siblings, piece)) for piece in lengths),
        most=_below(axes, longest),
        crossing=max(sum(_below(siblings, min(piece, slab - piece)) for piece in shape) for shape in shapes),
        pairs=max(sum(_pairs(ranks, piece, _below(siblings, piece)) for piece in shape) for shape in shapes),
    )


def senders_out(source: int, stride: int, blocks: Blocks) -> int:
    """The most senders that leave one block, when `stride` ranks from `source` each send `stride` ranks on."""
    first, last = blocks.index(source), blocks.index(source + stride - 1)
    indices = range(first, last + 1) if blocks.ends else {first, min(first + 1, last), last}
    leaving = (
        min(end, source + stride) - max(start, source, end - stride) for start, end in map(blocks.bounds, indices)
    )
    return max(0, *leaving)


@lru_cache(maxsize=2**12)
def ecmp_share(flows: float, links: float, blocks: int) -> float:
    """The share of an even spread's rate that the slowest flow gets, when each flow is hashed onto one uplink.

    A collective waits for its slowest flow, which is on the fullest link of any block. A link's load is binomial,
    and the links are taken as independent: E[max] = Σ P(max > m).
    """
    if links <= 1:
        return 1.0
    count, chance, draws = math.ceil(flows), 1 / links, links * blocks
    mean = count * chance
    if mean > 200:  # the normal limit of the same sum
        return 1 / (1 + math.sqrt(2 * math.log(draws) * (1 - chance) / mean))
    fullest = at_most = 0.0
    for load in range(min(count, 1000)):
        ways = math.lgamma(count + 1) - math.lgamma(load + 1) - math.lgamma(count - load + 1)
        at_most += math.exp(ways + load * math.log(chance) + (count - load) * math.log1p(-chance))
        fullest += (above := 1 - min(1.0, at_most) ** draws)
        if above < 1e-6:
            break
    return min(1.0, mean / max(1.0, fullest))
