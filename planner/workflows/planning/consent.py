"""What a plan says about a lossy or stale method, and the consent that it needs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from planner.cost.pricing import Pricing
from planner.cost.step import Step, price
from planner.errors import PlannerError
from planner.plan.document import Lossy
from planner.plan.job import Job
from planner.plan.keys import choices
from planner.plan.layout import Layout
from planner.plan.lossy import LOSSY, PERIODIC, lossy_name
from planner.targets.registry import TARGETS

WORTH = 0.02  # of the step: a method that gains less is not worth its risk
LOSSY_KEYS = ("compression", "sync", "sync_period")
LAUNCHABLE = {value for target in TARGETS.values() for key in LOSSY_KEYS for value in target.values(key)}


def require_consent(job: Job, used: Iterable[object] = ()) -> None:
    """For the methods that are `used`, and those that the job pins."""
    pins = (value for key in LOSSY_KEYS[:2] for value in choices(job.fix, key) or ())
    for name in (each for each in (*used, *pins) if each in LOSSY):
        if name not in LAUNCHABLE:
            raise PlannerError("illegal_layout", f"No trainer can launch {name}.", "`planner compare` prices it.")
        if name not in job.allow:
            raise PlannerError("not_allowed", f"{name} changes what training computes.", f"Add --allow {name}.")


def require_periodic(job: Job) -> None:
    if choices(job.fix, "sync_period") not in (None, [1]) and not set(PERIODIC) & set(job.allow):
        remedy = f"Add --allow {' or '.join(PERIODIC)}, or leave it out."
        raise PlannerError("not_allowed", "sync_period is for replicas that train apart.", remedy)


def without_lossy(job: Job) -> Job:
    return job.model_copy(update={"allow": [], "fix": {k: v for k, v in job.fix.items() if k not in LOSSY_KEYS}})


def is_pinned(job: Job) -> bool:
    """Whether the pins leave no lossless choice."""
    return any(getattr(Layout, key) not in (choices(job.fix, key) or [getattr(Layout, key)]) for key in LOSSY_KEYS[:2])


def lossy_of(step: Step) -> Lossy | None:
    """Against the same layout without the method."""
    if not (name := lossy_name(step.layout)):
        return None
    exact = replace(step.layout, **{key: getattr(Layout, key) for key in LOSSY_KEYS})
    return _lossy(name, step, price(step.pricing, replace(step.assignment, layout=exact)).time_s)


def narrowed_gradients(step: Step) -> Lossy | None:
    """What a job with bf16 gradients gains by them; None if its trainer would not keep them in fp32."""
    pricing = step.pricing
    own = pricing.job.model_copy(update={"gradient_dtype": None})
    if not pricing.software.keeps_fp32_gradients(own):
        return None
    exact = price(Pricing(pricing.model, pricing.cluster, own, pricing.software), step.assignment)
    return _lossy("bf16", step, exact.time_s)


def _lossy(name: str, step: Step, lossless_s: float) -> Lossy:
    return Lossy(
        method=name,
        change=LOSSY[name].change,
        convergence=LOSSY[name].convergence,
        against="the same layout without it",
        lossless_step_time_s=lossless_s,
        break_even_step_ratio=lossless_s / step.time_s,
    )


def allowed_notes(job: Job, layout: Layout) -> Iterator[str]:
    if only_compared := [name for name in job.allow if name not in LAUNCHABLE]:
        yield f"No trainer can launch {', '.join(only_compared)}. `planner compare` prices every method."
    if (unused := [name for name in job.allow if name in LAUNCHABLE]) and not lossy_name(layout):
        yield f"The plan is lossless: no layout with {', '.join(unused)} runs, fits and gains {WORTH:.0%} on it."
