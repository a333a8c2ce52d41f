"""How long a whole run takes when it saves checkpoints, fails at random, and starts again from the last one.

Failures are a Poisson process. The formulas are those of Young (1974) and Daly (2006).
"""

from __future__ import annotations

from math import exp, expm1, inf, sqrt
from typing import NamedTuple

from planner.cluster.spec import Cluster

HOUR_S, DAY_S = 3600, 86_400
YEAR_S = 365.25 * DAY_S
HOPELESS = 20  # failures expected while one stretch is restarted, computed and saved: one try in 10^8 gets through


class Hazard(NamedTuple):
    failures_per_s: float  # of the whole job
    checkpoint_s: float
    restart_s: float


def checkpoint_steps(step_s: float, steps: int, hazard: Hazard) -> int:
    """The interval that balances the time spent saving against the work that failures undo."""
    if not hazard.failures_per_s:
        return steps
    interval_s = sqrt(2 * hazard.checkpoint_s / hazard.failures_per_s)
    interval_s = min(interval_s - 2 / 3 * hazard.checkpoint_s, 1 / hazard.failures_per_s)
    return max(1, round(min(steps, interval_s / step_s)))


def run_s(step_s: float, steps: int, every: int, hazard: Hazard) -> float:
    """The expected wall time with a checkpoint after `every` steps and at the end; infinite if it gets nowhere."""
    stretches, left = divmod(steps, every)
    return stretches * _stretch_s(every * step_s, hazard) + (_stretch_s(left * step_s, hazard) if left else 0)


def _stretch_s(work_s: float, hazard: Hazard) -> float:
    """Tried until it is saved with no failure in between. A restart can fail too."""
    rate, needed_s = hazard.failures_per_s, work_s + hazard.checkpoint_s
    if rate * (needed_s + hazard.restart_s) > HOPELESS:
        return inf
    return exp(rate * hazard.restart_s) * expm1(rate * needed_s) / rate if rate else needed_s


def price_per_hour(cluster: Cluster) -> float | None:
    """Of the devices that the job uses; None if any of them has no price."""
    total = 0.0
    for part in cluster.groups or (cluster,):
        price = cluster.price_per_device_hour if part.price_per_device_hour is None else part.price_per_device_hour
        if price is None:
            return None
        total += price * part.nodes * cluster.devices_per_node
    return total
