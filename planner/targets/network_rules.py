"""What the collective library and the switches demand of a priced layout, under any trainer."""

from __future__ import annotations

from collections.abc import Iterator

from planner.cost.network.collectives import forceable, in_network_available
from planner.cost.network.process_groups import FORCED_OPS, Call
from planner.cost.network.tuner import tuner_rules
from planner.cost.step import Step
from planner.plan.layout import TUNED


def tuned_calls(step: Step) -> list[Call]:
    """The calls, of all stages, whose algorithm a tuner plugin picks."""
    return [call for stage in step.stages for call in step.calls(stage) if call.algorithm == TUNED]


def network_objections(step: Step) -> Iterator[str]:
    """A forced algorithm holds for every group of the process, and a call fails if its group cannot run it."""
    layout = step.layout
    if layout.in_network == "none" and all(getattr(layout, op) == "default" for op in FORCED_OPS):
        return
    if tuned := tuned_calls(step):
        if layout.in_network != "none":
            yield "A tuner's rules would overrule in-network reduction. Use in_network=none, or default algorithms."
        elif tuner_rules(tuned) is None:
            yield "A tuner cannot tell apart two groups here that need different algorithms. Use default algorithms."
    for call in (call for stage in step.stages for call in step.calls(stage)):
        span = call.group.span
        if call.algorithm == "in-network":
            if not in_network_available(span):
                yield f"The switches cannot reduce for the {layout.in_network}. Use in_network=none."
        elif call.algorithm not in (names := ("default", TUNED, *forceable(span, call.op))):
            yield (
                f"NCCL cannot run {call.op} as '{call.algorithm}' on the {span.ranks} ranks of the {call.traffic} "
                f"traffic. Use {call.op}={' or '.join(names)}."
            )
