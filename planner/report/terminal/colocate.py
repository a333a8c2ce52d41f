"""Several jobs on one fabric."""

from __future__ import annotations

from statistics import mean

from planner.report import text
from planner.workflows.colocate.colocate import Colocation, Placed

_LINKS = {"node": "a node's NICs", "leaf": "a leaf's uplinks", "pod": "a pod's uplinks", "site": "the WAN"}


def _slower(factor: float) -> str:
    return f"{max(0, factor - 1):+.1%}"


def _verdict(jobs: list[Placed]) -> str:
    if not any(job.shares_with for job in jobs):
        return "No two jobs share a link, so none slows another."
    without, shifted = mean(job.unstaggered_slowdown for job in jobs), mean(job.staggered_slowdown for job in jobs)
    if shifted == without:
        return f"Mean predicted slowdown: {_slower(without)}. Staggering gains nothing here."
    return f"Mean predicted slowdown: {_slower(without)} if started together, {_slower(shifted)} staggered."


def show_colocation(result: Colocation) -> None:
    jobs = result.jobs
    text.paragraph(f"{len(jobs)} job(s) on {result.cluster}, {result.nodes:,} nodes. {_verdict(jobs)}", bold=True)
    text.line()
    rows = [
        [job.plan, text.seconds(job.alone_step_time_s), _slower(job.unstaggered_slowdown),
         _slower(job.staggered_slowdown), text.seconds(job.shift_s) if job.shift_s else "-",
         text.seconds(job.period_s) if job.period_s else "-", job.hosts]
        for job in jobs
    ]  # fmt: skip
    text.table(["plan", "step alone", "together", "staggered", "shift", "period", "hosts"], rows, right=range(1, 6))
    if result.in_order_step_times_s:
        ratios = (
            time_s / job.unstaggered_step_time_s for time_s, job in zip(result.in_order_step_times_s, jobs, strict=True)
        )
        if (loss := mean(ratios)) > 1.0005:
            text.paragraph(f"Handing out the hosts in order would add {loss - 1:.1%} to the mean step.")
    if traffic := [
        [job.plan, _LINKS[each.tier], text.size(each.sent_bytes), f"{each.utilisation:.0%}"]
        for job in jobs
        for each in job.traffic
    ]:
        text.heading("Traffic in a step, where it is heaviest")
        text.table(["plan", "through", "sent", "busy"], traffic, right=(2, 3))
    if any(job.shift_s or job.period_s for job in jobs):
        text.line()
        text.paragraph(
            "No trainer has a flag for staggering: the training loop must delay its steps by the shift, on a shared "
            "clock, and keep to the period where one is shown."
        )
