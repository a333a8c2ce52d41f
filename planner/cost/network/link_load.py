"""What a collective puts on each link of the network."""

from __future__ import annotations

from typing import NamedTuple

from planner.cost.network.collectives import allowed_curves, pick, resolved
from planner.cost.network.nccl_algorithms import ALGORITHMS
from planner.cost.network.nccl_links import fitted_constants, links_of
from planner.cost.network.span import Span, Tier


class Load(NamedTuple):
    """On the links out of the busiest node, leaf, pod or site, from a group and its siblings together."""

    link: str  # node, leaf, pod or site
    sent_bytes: float
    busy_s: float  # the time that those bytes take at the links' line rate, after ECMP's collisions


def link_loads(span: Span, op: str, size_bytes: float, algorithm: str = "default") -> list[Load]:
    if not span.crosses_network:
        return []
    algorithm = resolved(span, op, size_bytes, algorithm)
    curve, constants = pick(allowed_curves(span, op, algorithm), size_bytes), fitted_constants()
    links = links_of(span, curve.protocol, constants)
    path = ALGORITHMS[curve.algorithm].path(span, op, links, constants)
    assert path  # the curve came from it
    rate = span.network_bytes_s
    nics = Tier("node", span.nodes, span.local, span.siblings, span.pairs, rate, rate, 0)
    wire_bytes = size_bytes / links.payload
    return [
        Load(
            tier.name,
            wire_bytes * tier.siblings * path.leaving(tier._replace(spread_bytes_s=tier.bytes_s)),
            wire_bytes * path.leaving(tier) / tier.bytes_s,
        )
        for tier in (nics, *span.tiers)
    ]
