"""What the network could still give a plan, if its trainer had a switch for it. No prediction includes these."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from planner.cost.network.process_groups import FORCED_OPS
from planner.cost.step import Step, price
from planner.plan.layout import RANK_ORDERS, TWO_LEVEL, Layout
from planner.targets.registry import objections
from planner.targets.target import Case, Target

SMALLEST_GAIN = 0.005

_NEEDS = {
    "priority": "traffic classes that put other traffic ahead of the gradients",
    "rank_order": "another order of the ranks",
    "in_network": "in-network reduction for more groups",
    "two_level": "two-level collectives, which NCCL lacks",
}


@dataclass(frozen=True)
class UnusedGain:
    """Each is taken alone, so they do not add up."""

    kind: str  # priority, rank_order, in_network or two_level
    needs: str
    step_time_s: float
    gain: float  # the share of the plan's step that it would save


def _trials(step: Step) -> Iterator[tuple[str, dict[str, Any]]]:
    layout, cluster = step.layout, step.pricing.cluster
    yield "priority", {"priority": True}
    for order in RANK_ORDERS if layout.pp > 1 else ():
        yield "rank_order", {"rank_order": order}
    for groups in ("shards", "replicas", "both") if cluster.in_network_groups else ():
        yield "in_network", {"in_network": groups}
    used = {call.op for call in step.calls(step.slowest)}
    if layout.all_reduce != TWO_LEVEL:
        yield "two_level", {op: TWO_LEVEL for op in FORCED_OPS if op in used}


def _switches_suffice(step: Step) -> bool:
    """A group that the switches cannot serve at all is priced on the hosts, and takes none of their room."""
    for stage in step.stages:
        groups = {call.group for call in step.calls(stage) if call.algorithm == "in-network"}
        if sum(share for group in groups if (share := group.span.switch_share) <= 1) > 1:
            return False
    return True


def unused_gains(step: Step, target: Target) -> list[UnusedGain]:
    """The changes to the step's use of the network that would speed it and that `target` refuses, largest first."""
    pricing, best = step.pricing, dict[str, float]()

    def refused(layout: Layout) -> bool:
        return any(objections(target, Case(pricing.model, pricing.cluster, pricing.job, layout)))

    for kind, keys in _trials(step) if pricing.cluster.devices > pricing.cluster.domain_devices else ():
        layout = replace(step.layout, **keys)
        if layout != step.layout and (TWO_LEVEL in (layout.all_gather, layout.reduce_scatter) or refused(layout)):
            trial = price(pricing, replace(step.assignment, layout=layout))
            if trial.fits() >= step.fits() and (kind != "in_network" or _switches_suffice(trial)):
                best[kind] = min(trial.time_s, best.get(kind, trial.time_s))
    gains = [UnusedGain(kind, _NEEDS[kind], time_s, 1 - time_s / step.time_s) for kind, time_s in best.items()]
    return sorted((each for each in gains if each.gain >= SMALLEST_GAIN), key=lambda each: -each.gain)


def unused_notes(step: Step, target: Target) -> list[str]:
    """One sentence for a plan's notes, or none."""
    if not (gains := unused_gains(step, target)):
        return []
    parts = "; ".join(f"{each.gain:.1%} of the step with {each.needs}" for each in gains)
    return [f"Gain that {target.name} leaves unused, outside the prediction: {parts}."]
