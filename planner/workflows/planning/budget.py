"""The days and the money that a whole run takes."""

from __future__ import annotations

from math import inf

from planner.cluster.spec import Cluster
from planner.cost.goodput import DAY_S, HOUR_S, YEAR_S, Hazard, checkpoint_steps, price_per_hour, run_s
from planner.errors import PlannerError
from planner.plan.document import Budget, Prediction
from planner.plan.job import Job


def budget_of(job: Job, cluster: Cluster, prediction: Prediction) -> Budget | None:
    """None without `job.tokens`. The ranges are those of the step time."""
    if not (job.tokens and job.global_batch):
        return None
    steps, step_s = -(-job.tokens // (job.global_batch * (job.sample_tokens or 1))), prediction.step_time_s
    hazard = Hazard(cluster.devices * cluster.failures_per_device_year / YEAR_S, job.checkpoint_s, job.restart_s)
    every = checkpoint_steps(step_s, steps, hazard)
    wall_s, low_s, high_s = (run_s(each_s, steps, every, hazard) for each_s in (step_s, *prediction.step_time_range_s))
    if high_s == inf:
        raise PlannerError(
            "endless_run",
            f"The run would never end: it fails every {1 / hazard.failures_per_s:,.3g} s, and a restart, a step and "
            f"a checkpoint take {job.restart_s + step_s + job.checkpoint_s:,.0f} s.",
            "Check cluster.failures_per_device_year, job.restart_s and job.checkpoint_s.",
        )
    price = price_per_hour(cluster)
    return Budget(
        steps=steps,
        days=wall_s / DAY_S,
        days_range=(low_s / DAY_S, high_s / DAY_S),
        device_hours=cluster.devices * wall_s / HOUR_S,
        cost=None if price is None else price * wall_s / HOUR_S,
        cost_range=None if price is None else (price * low_s / HOUR_S, price * high_s / HOUR_S),
        failures=hazard.failures_per_s * wall_s,
        checkpoint_steps=every,
        goodput=steps * step_s / wall_s,
    )
