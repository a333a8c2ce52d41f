"""Periodic jobs on shared links, as fluids, and the shifts that interleave their bursts (after CASSINI)."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

HORIZON_STEPS = 12  # of the slowest job
ANGLES = 24  # shifts tried, round one step
BLUR = 50  # a job whose step is so many times shorter than another's is, to that one, a steady load

Link = tuple[str, int]  # a tier, and one of its blocks


class Phase(NamedTuple):
    time_s: float  # alone on the fabric
    demand: Mapping[str, float]  # per tier, the share of a block's uplinks that it then needs


class TrafficPattern(NamedTuple):
    """One step of a job."""

    phases: tuple[Phase, ...]
    links: frozenset[Link]

    @property
    def time_s(self) -> float:
        return sum(phase.time_s for phase in self.phases)

    def mean_demand(self, tier: str) -> float:
        return sum(phase.time_s * phase.demand.get(tier, 0) for phase in self.phases) / self.time_s


class SharedTiming(NamedTuple):
    shift_s: float = 0  # of its first step
    period_s: float = 0  # step k does not start before the shift plus k periods


def _fair_level(demands: list[float]) -> float:
    """Max-min sharing of a link of capacity 1: the most that any one job gets."""
    left = 1.0
    for index, demand in enumerate(sorted(demands)):
        if demand > (level := left / (len(demands) - index)):
            return level
        left -= demand
    return math.inf


def _shared(patterns: Sequence[TrafficPattern]) -> set[tuple[str, tuple[int, ...]]]:
    """Links with the same tier and the same jobs behave alike."""
    users: dict[Link, tuple[int, ...]] = {}
    for job, pattern in enumerate(patterns):
        for link in pattern.links:
            users[link] = (*users.get(link, ()), job)
    return {(tier, jobs) for (tier, _), jobs in users.items() if len(jobs) > 1}


def _speeds(active: Mapping[int, Phase], shared: set[tuple[str, tuple[int, ...]]]) -> dict[int, float]:
    speeds = dict.fromkeys(active, 1.0)
    for tier, jobs in shared:
        demands = {job: demand for job in jobs if job in active and (demand := active[job].demand.get(tier))}
        level = _fair_level(list(demands.values()))
        for job, demand in demands.items():
            speeds[job] = min(speeds[job], level / demand)
    return speeds


def _blurred(pattern: TrafficPattern, time_s: float) -> TrafficPattern:
    return pattern._replace(phases=(Phase(time_s, {tier: pattern.mean_demand(tier) for tier, _ in pattern.links}),))


def slowdowns(patterns: Sequence[TrafficPattern], timings: Sequence[SharedTiming]) -> list[float]:
    """Each job's mean time from one step's start to the next, over its step alone."""
    longest_s, shared = max(pattern.time_s for pattern in patterns), _shared(patterns)
    patterns = [each if each.time_s * BLUR > longest_s else _blurred(each, longest_s) for each in patterns]
    starts = [[timing.shift_s] for timing in timings]  # the last may lie ahead
    places, left_s = [0] * len(patterns), [pattern.phases[0].time_s for pattern in patterns]
    wanted = [math.ceil(HORIZON_STEPS * longest_s / pattern.time_s) for pattern in patterns]
    now_s = 0.0
    while any(len(begun) <= steps for begun, steps in zip(starts, wanted, strict=True)):
        active = {job: each.phases[places[job]] for job, each in enumerate(patterns) if starts[job][-1] <= now_s}
        speeds = _speeds(active, shared)
        until_s = min(now_s + left_s[j] / speeds[j] if j in active else begun[-1] for j, begun in enumerate(starts))
        for job, speed in speeds.items():
            left_s[job] -= (until_s - now_s) * speed
            if left_s[job] <= 1e-9 * longest_s:
                places[job] = (places[job] + 1) % len(patterns[job].phases)
                left_s[job] = patterns[job].phases[places[job]].time_s
                if not places[job]:
                    starts[job].append(max(until_s, timings[job].shift_s + len(starts[job]) * timings[job].period_s))
        now_s = until_s
    return [
        (begun[-1] - begun[0]) / (len(begun) - 1) / each.time_s for begun, each in zip(starts, patterns, strict=True)
    ]


def staggered(patterns: Sequence[TrafficPattern]) -> list[SharedTiming]:
    """Longest step first, each job takes the shift that least slows it and its neighbours so far.

    Bursts stay interleaved only while periods keep a whole ratio, so a job may also idle a little each step.
    """
    timings: dict[int, SharedTiming] = {}
    for job in sorted(range(len(patterns)), key=lambda job: -patterns[job].time_s):
        pattern = patterns[job]
        near = [other for other in timings if patterns[other].links & pattern.links]
        options = [SharedTiming()]
        if near:
            longest_s = max(max(patterns[other].time_s, timings[other].period_s) for other in near)
            periods = dict.fromkeys((0, longest_s / math.floor(longest_s / pattern.time_s + 1e-9)))
            options = [
                SharedTiming(pattern.time_s * angle / ANGLES, period) for period in periods for angle in range(ANGLES)
            ]
        group, fixed = [*(patterns[other] for other in near), pattern], [timings[other] for other in near]
        costs = [round(sum(slowdowns(group, [*fixed, option])), 4) for option in options]
        timings[job] = options[costs.index(min(costs))]
    chosen, together = [timings[job] for job in range(len(patterns))], [SharedTiming()] * len(patterns)
    return chosen if sum(slowdowns(patterns, chosen)) < sum(slowdowns(patterns, together)) - 1e-4 else together
