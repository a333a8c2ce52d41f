"""Pipeline schedules. Each is one object, which the cost model, the bounds, the ILP and the rules all ask."""

from typing import Literal

from planner.plan.schedules.looped import GPipe, Interleaved, OneForwardOneBackward, ZeroBubble
from planner.plan.schedules.schedule import Schedule
from planner.plan.schedules.v_shaped import DualPipeV, ZeroBubbleV

ScheduleName = Literal["gpipe", "1f1b", "interleaved", "zero-bubble", "zero-bubble-v", "dualpipe-v"]
_ALL = (GPipe(), OneForwardOneBackward(), Interleaved(), ZeroBubble(), ZeroBubbleV(), DualPipeV())
SCHEDULES: dict[str, Schedule] = {schedule.name: schedule for schedule in _ALL}
