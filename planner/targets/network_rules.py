"""What the collective library and the switches demand of a priced layout, under any trainer."""

from __future__ import annotations

from collections.abc import Iterator

from planner.cost.network.collectives import forceable, in_network_available
from planner.cost.network.process_groups import FORCED_OPS
from planner.cost.step import Step


def network_objections(step: Step) -> Iterator[str]:
    """A forced algorithm holds for every group of the process, and a call fails if its group cannot run it."""
    layout = step.layout
    if layout.in_network == "none" and all(getattr(layout, op) == "default" for op in FORCED_OPS):
        return
    for call in (call for stage in step.stages for call in step.calls(stage)):
        span = call.group.span
        if call.algorithm == "in-network":
            if not in_network_available(span):
                yield f"The switches cannot reduce for the {layout.in_network}. Use in_network=none."
        elif call.algorithm not in (names := ("default", *forceable(span, call.op))):
            yield (
                f"NCCL cannot run {call.op} as '{call.algorithm}' on the {span.ranks} ranks of the {call.traffic} "
                f"traffic. Use {call.op}={' or '.join(names)}."
            )
