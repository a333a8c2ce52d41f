"""A whole run's days and cost in words."""

from __future__ import annotations

from planner.plan.document import Budget
from planner.report import text


def time_unit(days: float) -> tuple[str, int]:
    """The unit to give so long a run in, and how many of it make a day."""
    return ("days", 1) if days >= 1 else ("hours", 24) if days >= 1 / 24 else ("minutes", 24 * 60)


def days_text(budget: Budget) -> str:
    unit, scale = time_unit(budget.days)
    usual, low, high = (text.figure(days * scale) for days in (budget.days, *budget.days_range))
    return f"{usual} {unit} ({low} to {high})"


def cost_text(budget: Budget) -> str:
    if budget.cost is None or not budget.cost_range:
        return ""
    usual, low, high = map(rough, (budget.cost, *budget.cost_range))
    return f"{usual} ({low} to {high})"


def rough(value: float) -> str:
    """Three significant digits, however large."""
    return text.figure(float(f"{value:.3g}"))


def budget_text(budget: Budget | None) -> str:
    if not budget:
        return ""
    cost = f"cost {cost_text(budget)}" if budget.cost_range else "for a cost, set cluster.price_per_device_hour"
    return (
        f"{days_text(budget)} for {text.counted(budget.steps, 'step')}; {rough(budget.device_hours)} device-hours; "
        f"{cost}; {1 - budget.goodput:.1%} lost to failures ({rough(round(budget.failures, 3))} expected) and "
        f"checkpoints (every {text.counted(budget.checkpoint_steps, 'step')})"
    )
