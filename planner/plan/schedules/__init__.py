"""Pipeline schedules. Each is one object, which the cost model, the bounds, the ILP and the rules all ask."""

from typing import Literal

from planner.plan.schedules.looped import GPipe, Interleaved, OneForwardOneBackward, ZeroBubble
from planner.plan.schedules.schedule import Schedule

ScheduleName = Literal["gpipe", "1f1b", "interleaved", "zero-bubble"]
_ALL = (GPipe(), OneForwardOneBackward(), Interleaved(), ZeroBubble())
SCHEDULES: dict[str, Schedule] = {schedule.name: schedule for schedule in _ALL}
