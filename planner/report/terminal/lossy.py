"""A plan's lossy or stale method, in words."""

from __future__ import annotations

from planner.plan.document import Plan
from planner.report import text


def lossy_text(plan: Plan) -> str:
    """Empty for a lossless plan."""
    if not (lossy := plan.lossy):
        return ""
    against = f"{lossy.against} ({text.seconds(lossy.lossless_step_time_s)} a step)"
    verdict = f"It is no faster than {against}."
    if lossy.break_even_step_ratio > 1:
        verdict = f"Its gain on {against} is gone if it needs {lossy.break_even_step_ratio - 1:,.0%} more steps."
    return f"{lossy.method}: {lossy.change}. {verdict} Convergence: {lossy.convergence}"
