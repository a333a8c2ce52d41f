"""`planner collectives`: each algorithm's time by size, and where the lead changes hands."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated

from pydantic import Field

from planner.cluster.spec import Cluster
from planner.cost.network.collectives import Curve, allowed_curves, bus_factor, curves_of, pick
from planner.cost.network.nccl_algorithms import ALGORITHMS
from planner.cost.network.span import Span, send_span, span_of
from planner.errors import PlannerError
from planner.workflows.measurements.collective_runs import MAX_BYTES

SIZES_BYTES = tuple(2**power for power in range(10, 35, 3))


@dataclass(frozen=True)
class Timing:
    algorithm: str
    protocol: str
    time_us: float
    bus_gb_s: float


@dataclass(frozen=True)
class AtSize:
    size_bytes: int
    default: Annotated[Timing, Field(description="what NCCL picks")]
    best: Timing
    algorithms: list[Timing]


@dataclass(frozen=True)
class Crossover:
    size_bytes: int
    below: str
    above: str


@dataclass(frozen=True)
class Survey:
    op: str
    ranks: int
    nodes: int
    link: str
    sizes: list[AtSize]
    default_crossovers: Annotated[list[Crossover], Field(description="where NCCL's pick changes")]
    best_crossovers: Annotated[list[Crossover], Field(description="where the fastest changes")]


def bytes_from(text: str) -> int:
    """A size as nccl-tests takes it, where K, M and G are powers of two."""
    match = re.fullmatch(r"(\d+\.?\d*(?:e\d{1,2})?)\s*(?:([kmgt])i?)?b?", text.strip().lower())
    size = float(match[1]) * 1024 ** " kmgt".index(match[2] or " ") if match else 0
    if not 1 <= size <= MAX_BYTES:
        raise PlannerError("bad_value", f"--size is '{text:.60}'.", "Give from 1 byte to 1,024 TiB, as in 256MiB.")
    return round(size)


def group_span(cluster: Cluster, op: str, ranks: int | None, stride: int) -> Span:
    """By default the group is the whole cluster, and a send goes to the next node."""
    if cluster.devices < 2:
        raise PlannerError("bad_ranks", "One device has no collective to run.", "Use more nodes or devices.")
    if op == "send_recv" and stride == 1 and not ranks and cluster.nodes > 1:
        stride = cluster.devices_per_node
    ranks = 2 if op == "send_recv" else cluster.devices // max(1, stride) if ranks is None else ranks
    if stride < 1 or ranks < 2 or ranks * stride > cluster.devices:
        message = f"{ranks} ranks, {stride} apart, are not a group among {cluster.devices} devices."
        raise PlannerError("bad_ranks", message, "Use two or more ranks, with ranks × stride within the devices.")
    return send_span(cluster, 0, stride) if op == "send_recv" else span_of(cluster, ((ranks, stride),))


def _crossovers(leader: Callable[[float], Curve]) -> list[Crossover]:
    """Scans 1 KiB to 16 GiB in steps of an eighth of a doubling."""
    sizes = [2 ** (eighths / 8) for eighths in range(10 * 8, 34 * 8 + 1)]
    names = [f"{curve.algorithm}/{curve.protocol}" for curve in map(leader, sizes)]
    return [
        Crossover(round(math.sqrt(small * large)), below, above)
        for (small, large), (below, above) in zip(pairwise(sizes), pairwise(names), strict=True)
        if below != above
    ]


def survey(span: Span, op: str, sizes_bytes: Sequence[int] = SIZES_BYTES) -> Survey:
    by_algorithm = [curves for name in ALGORITHMS if (curves := curves_of(span, op, name))]
    defaults = allowed_curves(span, op, "default")

    def timing(curve: Curve, size: int) -> Timing:
        time_s = curve.time_s(size)
        return Timing(curve.algorithm, curve.protocol, time_s * 1e6, size * bus_factor(op, span.ranks) / time_s / 1e9)

    def best(size: float) -> Curve:
        return min((pick(curves, size) for curves in by_algorithm), key=lambda curve: curve.time_s(size))

    rows = [
        AtSize(
            size,
            timing(pick(defaults, size), size),
            timing(best(size), size),
            [timing(pick(curves, size), size) for curves in by_algorithm],
        )
        for size in sizes_bytes
    ]
    return Survey(op, span.ranks, span.nodes, span.link, rows, _crossovers(lambda size: pick(defaults, size)),
                  _crossovers(best))  # fmt: skip
