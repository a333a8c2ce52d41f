"""`planner colocate`: several jobs on one fabric, placed and staggered."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated

from pydantic import Field

from planner.cluster.hostlist import compress
from planner.cluster.hosts import with_hosts
from planner.cluster.load import changed
from planner.cluster.spec import Cluster
from planner.cluster.topology import host_order, levels
from planner.cost.network.link_load import Load, link_loads
from planner.cost.network.process_groups import Call
from planner.cost.pricing import Pricing
from planner.cost.step import Step, price
from planner.errors import PlannerError
from planner.plan.document import Plan
from planner.workflows.colocate.contention import Link, Phase, SharedTiming, TrafficPattern, slowdowns, staggered
from planner.workflows.colocate.host_assignment import Seating, seatings
from planner.workflows.planning.estimate import step_of

MAX_JOBS = 32


@dataclass(frozen=True)
class Traffic:
    """Out of the job's busiest node, leaf, pod or site, in one step."""

    tier: str
    sent_bytes: float
    utilisation: Annotated[float, Field(description="the share of the step for which that link is busy")]


@dataclass(frozen=True)
class Placed:
    plan: str
    hosts: str
    shares_with: Annotated[list[str], Field(description="the jobs that it meets on a link")]
    traffic: list[Traffic]
    alone_step_time_s: Annotated[float, Field(description="on these hosts, with the fabric to itself")]
    unstaggered_step_time_s: Annotated[float, Field(description="if all jobs start together")]
    staggered_step_time_s: Annotated[float, Field(description="with its shift")]
    unstaggered_slowdown: Annotated[float, Field(description="over its step alone: 1 is none")]
    staggered_slowdown: Annotated[float, Field(description="the same, with its shift")]
    shift_s: Annotated[float, Field(description="when it starts")]
    period_s: Annotated[float | None, Field(description="the beat that it keeps, where it has to idle")]


@dataclass(frozen=True)
class Colocation:
    cluster: str
    nodes: int
    jobs: list[Placed]
    in_order_step_times_s: Annotated[list[float] | None, Field(description="with hosts in order, and a common start")]


def _loads(calls_by_stage: Iterable[Iterable[Call]]) -> dict[str, Load]:
    """Per kind of link, the stage that keeps it busiest."""
    busiest: dict[str, Load] = {}
    for calls in calls_by_stage:
        sent_bytes, busy_s = defaultdict[str, float](float), defaultdict[str, float](float)
        for call in calls:
            for load in link_loads(call.group.span, call.op, call.size_bytes, call.algorithm):
                sent_bytes[load.link] += call.times * load.sent_bytes
                busy_s[load.link] += call.times * load.busy_s
        for link, time_s in busy_s.items():
            if link not in busiest or time_s > busiest[link].busy_s:
                busiest[link] = Load(link, sent_bytes[link], time_s)
    return busiest


def traffic_of(step: Step) -> list[Traffic]:
    loads = _loads(map(step.calls, step.stages)).values()
    return [Traffic(load.link, load.sent_bytes, min(1.0, load.busy_s / step.time_s)) for load in loads]


def _phases(step: Step) -> tuple[Phase, ...]:
    """Traffic of the micro-batches is spread over the passes. Gradients and weights come as a burst each."""
    times_s, stages = step.phases_s, step.stages
    passes_s = times_s["passes"] + times_s["stragglers"]
    reduced_s = passes_s + times_s["gradients"]
    gathering_s = step.time_s - times_s["weights"]
    once = [(*stage.traffic.reductions, *stage.traffic.gathers) for stage in stages]
    steady = [[call for call in step.calls(stage) if call not in own] for stage, own in zip(stages, once, strict=True)]
    reduce_s, gather_s = max(s.traffic.reduce_s for s in stages), max(s.traffic.gather_s for s in stages)
    windows = [  # start, length and loads; one that passes the step's end goes on in the next
        (0.0, passes_s, _loads(steady)),
        (reduced_s - reduce_s, reduce_s, _loads(stage.traffic.reductions for stage in stages)),
        (gathering_s, gather_s, _loads(stage.traffic.gathers for stage in stages)),
    ]
    edges = {edge % step.time_s for start, length, _ in windows for edge in (start, start + length)}
    phases = []
    for begin_s, end_s in pairwise(sorted({*edges, step.time_s})):
        demand = defaultdict[str, float](float)
        for start, length, loads in windows:
            for link, load in loads.items() if ((begin_s + end_s) / 2 - start) % step.time_s < length else ():
                demand[link] = min(1.0, demand[link] + load.busy_s / length)
        phases.append(Phase(end_s - begin_s, demand))
    return tuple(phases)


def _uplinks(fabric: Cluster, hosts: Sequence[str]) -> frozenset[Link]:
    """Those of every block that holds some of the hosts, but not all."""
    ranks = {host: node * fabric.devices_per_node for node, host in enumerate(host_order(fabric))}
    touched = ({(level.name, level.blocks.index(ranks[host])) for host in hosts} for level in levels(fabric))
    return frozenset(link for links in touched if len(links) > 1 for link in links)


def _moved(step: Step, fabric: Cluster, hosts: Sequence[str], name: str) -> Step:
    own = step.pricing
    cluster = changed(with_hosts(fabric, compress(hosts)), devices_per_node=own.cluster.devices_per_node)
    if [device.name for device in cluster.device_kinds] != [device.name for device in own.cluster.device_kinds]:
        message = f"{name} was planned for {own.cluster.device.name}, and would run on {cluster.device_at(0).name}."
        raise PlannerError("bad_topology", message, "Plan it again on the shared cluster.")
    if cluster.devices_per_node > fabric.installed:
        message = (
            f"{name} needs {cluster.devices_per_node} devices in a node, and {fabric.name} has {fabric.installed}."
        )
        raise PlannerError("bad_topology", message, "Plan it again on the shared cluster.")
    return price(Pricing(own.model, cluster, own.job, own.software), step.assignment)


def _placed(steps: Sequence[Step], names: Sequence[str], fabric: Cluster, seating: Seating) -> list[Placed]:
    steps = [_moved(step, fabric, hosts, name) for step, hosts, name in zip(steps, seating, names, strict=True)]
    patterns = [
        TrafficPattern(_phases(step), _uplinks(fabric, hosts)) for step, hosts in zip(steps, seating, strict=True)
    ]
    timings = staggered(patterns)
    without, shifted = slowdowns(patterns, [SharedTiming()] * len(steps)), slowdowns(patterns, timings)
    return [
        Placed(
            plan=names[job],
            hosts=compress(host_order(step.pricing.cluster)),
            shares_with=[names[i] for i, each in enumerate(patterns) if i != job and each.links & patterns[job].links],
            traffic=traffic_of(step),
            alone_step_time_s=step.time_s,
            unstaggered_step_time_s=step.time_s * without[job],
            staggered_step_time_s=step.time_s * shifted[job],
            unstaggered_slowdown=without[job],
            staggered_slowdown=shifted[job],
            shift_s=timings[job].shift_s,
            period_s=timings[job].period_s or None,
        )
        for job, step in enumerate(steps)
    ]


def colocate(plans: Sequence[Plan], names: Sequence[str], fabric: Cluster) -> Colocation:
    """Chooses the seating and the shifts under which the jobs, each against its own plan, are slowed least in sum."""
    if len(plans) > MAX_JOBS:
        raise PlannerError("over_limit", f"{len(plans)} plans are over the limit of {MAX_JOBS}.", "Pass fewer.")
    clusters, steps = [plan.cluster for plan in plans], [step_of(plan) for plan in plans]
    outcomes: list[list[Placed] | PlannerError] = []
    for seating in seatings(fabric, clusters):
        try:
            outcomes.append(_placed(steps, names, fabric, seating))
        except PlannerError as error:
            outcomes.append(error)
    first = outcomes[0]
    if not (usable := [jobs for jobs in outcomes if isinstance(jobs, list)]) and isinstance(first, PlannerError):
        raise first

    def cost(jobs: list[Placed]) -> float:
        return round(sum(job.staggered_step_time_s / step.time_s for job, step in zip(jobs, steps, strict=True)), 6)

    in_order = [job.unstaggered_step_time_s for job in first] if isinstance(first, list) else None
    return Colocation(fabric.name, fabric.nodes, min(usable, key=cost), in_order)
