"""The peak of a pipeline rank's memory. The price, the ILP and the greedy split all take it from here."""

from __future__ import annotations

from collections.abc import Sequence
from operator import mul

from planner.plan.schedules.schedule import Moment


def held_at_peak_bytes(moments: Sequence[Moment], held_bytes: Sequence[float]) -> float:
    """The most that a rank's micro-batches hold at once, when one of them holds so much in each of its chunks."""
    return float(max([sum(map(mul, moment, held_bytes)) for moment in moments]))
