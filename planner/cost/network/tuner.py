"""The rules by which a tuner plugin gives each call its algorithm. It knows only a call's operation, group and size."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from planner.cost.network.collectives import size_band, tuned_algorithm
from planner.cost.network.process_groups import Call
from planner.cost.network.span import Span

BANDS = range(40)  # up to a TiB


class TunerRule(NamedTuple):
    op: str
    nodes: int
    ranks: int
    least_bytes: int
    most_bytes: int
    algorithm: str


def tuner_rules(calls: Iterable[Call]) -> list[TunerRule] | None:
    """The rules for the groups of these calls, at every size. None if two calls that look alike need different ones."""
    bands_by_span: dict[tuple[str, int, int], dict[Span, set[int]]] = defaultdict(lambda: defaultdict(set))
    for call in calls:
        span = call.group.span
        bands_by_span[call.op, span.nodes, span.ranks][span].add(size_band(call.size_bytes))
    rules = []
    for (op, nodes, ranks), used in sorted(bands_by_span.items()):
        chosen = []
        for band in BANDS:
            users = [span for span, bands in used.items() if band in bands]
            wanted = {tuned_algorithm(span, op, band) for span in users or used}
            if users and len(wanted) > 1:
                return None
            chosen.append(wanted.pop() if len(wanted) == 1 else "default")
        for algorithm, run in groupby(BANDS, key=chosen.__getitem__):
            bands = list(run)
            if algorithm != "default":
                rules.append(TunerRule(op, nodes, ranks, 2 ** bands[0], 2 ** (bands[-1] + 1) - 1, algorithm))
    return rules
