"""Why a plan is what it is: what bounds its step, what lost to it, and what would help."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

from pydantic import Field

from planner.cost.memory.overhead import GIB
from planner.cost.step import Step
from planner.errors import PlannerError
from planner.files import Record
from planner.plan.describe import why_slower
from planner.plan.document import Alternative, Lossy, Plan, Prediction
from planner.plan.layout import Layout
from planner.pool import run_all
from planner.search.branch_and_bound import ROUGH, Goal
from planner.targets.registry import TARGETS, target_named
from planner.workflows.explain.link_usage import Link, links_of
from planner.workflows.explain.what_if import Doubling, doublings
from planner.workflows.inputs.resolve import Inputs, inputs_of, with_settings
from planner.workflows.planning.estimate import refuse_doubted, step_of
from planner.workflows.planning.network_hints import UnusedGain, unused_gains
from planner.workflows.planning.replan import Replanner
from planner.workflows.planning.to_plan import plan_of

SAME = 1e-6  # a saved plan's figures are rounded to nine digits
OWN_MESHES, OTHER_MESHES = 16, 3  # whose best layouts are priced, for the plan's trainer and for each other one
OTHER_SIZES = (0.5, 0.7, 1.5)  # times a device's memory: the best at each shows what memory buys


class WhatIf(Record):
    """The plan that `recommend` gives with one input doubled."""

    kind: str = Field(description="network, intra_node, memory or batch")
    text: str
    settings: dict[str, Any] = Field(description="as for --set")
    speedup: float | None = Field(None, description="in samples per second, over the best plan for today's inputs")
    trainer: str | None = None
    layout: Layout | None = None
    prediction: Prediction | None = None
    reason: str | None = Field(None, description="why there is no plan")


class Rival(Record):
    trainer: str
    layout: Layout
    step_time_s: float
    peak_memory_gib: float
    fits: bool = Field(description="with the job's margin")


class Bound(Record):
    cause: str = Field(description="the largest of prediction.time_s")
    share: float
    slowest_stage: int
    fullest_stage: int
    micro_batches: int


class Explanation(Record):
    format: Literal[1] = 1
    model: str
    trainer: str
    layout: Layout
    prediction: Prediction
    lossy: Lossy | None
    bound: Bound
    alternatives: list[Alternative]
    what_if: list[WhatIf] = Field(description="the most helpful first")
    links: list[Link]
    unused: list[UnusedGain] = Field(description="gains from the network that the trainer has no switch for")
    candidates: list[Rival] = Field(description="layouts that the search prices in full, the fastest first")
    notes: list[str]


class Explained(NamedTuple):
    plan: Plan  # priced again
    step: Step
    explanation: Explanation


def explain(saved: Plan, report: Callable[[float], None], *, survey: bool = True) -> Explained:
    """An estimate's pins only say which layout it is, so they are lifted to find its rivals.

    Without `survey` it has no candidates, which saves several searches.
    """
    refuse_doubted(saved)
    step, inputs = step_of(saved), inputs_of(saved)
    plan = plan_of(inputs, saved.trainer, step)
    unchanged = abs(saved.prediction.step_time_s / step.time_s - 1) < SAME
    searched = bool(saved.search and unchanged and all(map(_is_sound, saved.alternatives)))
    if searched:
        plan = plan.model_copy(update={key: getattr(saved, key) for key in ("search", "advice", "lossy")})
    if not saved.search:
        inputs = replace(inputs, job=inputs.job.model_copy(update={"fix": {}}))
    replanner, changes = Replanner(), list(doublings(inputs))
    tasks: list[Callable[[], Any]] = [partial(_candidates, replanner, inputs, plan.trainer) if survey else list]
    tasks += [] if searched else [partial(replanner.plan, inputs)]
    tasks += [partial(_planned_with, replanner, inputs, change) for change in changes]
    candidates, *plans = run_all(tasks, report)
    best = plan if searched else plans.pop(0)
    rate = (best if isinstance(best, Plan) else plan).prediction.samples_per_s
    what_if = [_what_if(change, found, rate) for change, found in zip(changes, plans, strict=True)]
    alternatives = saved.alternatives if searched else list(_rivals(plan, best))
    notes = [*plan.notes, *_notes(saved, step, best, unchanged)]
    cause, time_s = next(iter(plan.prediction.time_s.items()))
    explanation = Explanation(
        model=plan.model.name,
        trainer=plan.trainer,
        layout=plan.layout,
        prediction=plan.prediction,
        lossy=plan.lossy,
        bound=Bound(
            cause=cause,
            share=time_s / step.time_s,
            slowest_stage=next(rank for rank, stage in enumerate(step.stages) if stage is step.slowest),
            fullest_stage=step.fullest,
            micro_batches=step.pipeline.micro_batches,
        ),
        alternatives=alternatives,
        what_if=sorted(what_if, key=lambda each: -(each.speedup or 0)),
        links=links_of(step),
        unused=unused_gains(step, target_named(plan.trainer)),
        candidates=candidates,
        notes=notes,
    )
    return Explained(plan, step, explanation)


def _is_sound(alternative: Alternative) -> bool:
    """A file's runners-up are shown as they stand, unless an edit has left one without a meaning."""
    prediction = alternative.prediction
    return alternative.trainer in TARGETS and min(prediction.step_time_s, prediction.peak_memory_gib) > 0


def _planned_with(replanner: Replanner, inputs: Inputs, change: Doubling) -> Plan | PlannerError:
    try:
        return replanner.plan(with_settings(inputs, change.settings))
    except PlannerError as error:  # the doubled value is over a limit
        return error


def _what_if(change: Doubling, found: Plan | PlannerError, samples_per_s: float) -> WhatIf:
    if isinstance(found, PlannerError):
        return WhatIf(**change._asdict(), reason=found.message)
    speedup = found.prediction.samples_per_s / samples_per_s
    return WhatIf(
        **change._asdict(), speedup=speedup, trainer=found.trainer, layout=found.layout, prediction=found.prediction
    )


def _rivals(plan: Plan, best: Plan | PlannerError) -> Iterator[Alternative]:
    """A fresh search's winner and runners-up, each set against the plan."""
    if isinstance(best, PlannerError):
        return
    winner = Alternative(trainer=best.trainer, layout=best.layout, prediction=best.prediction, kind="runner-up", why="")
    for each in sorted([winner, *best.alternatives], key=lambda each: each.prediction.step_time_s):
        if (each.trainer, each.layout) != (plan.trainer, plan.layout):
            faster = each.prediction.step_time_s < plan.prediction.step_time_s
            why = (
                why_slower(plan.prediction, each.prediction) if faster else why_slower(each.prediction, plan.prediction)
            )
            kind = "runner-up" if each.trainer == plan.trainer else "trainer"
            yield each.model_copy(
                update={"kind": kind, "why": f"faster; the explained plan loses on {why}" if faster else why}
            )


def _notes(saved: Plan, step: Step, best: Plan | PlannerError, unchanged: bool) -> Iterator[str]:
    if not unchanged:
        yield (
            f"The file gives a step of {saved.prediction.step_time_s:.4g} s, and its layout is now priced at "
            f"{step.time_s:.4g} s. All figures here are the new ones."
        )
    if isinstance(best, PlannerError):
        yield f"A fresh search finds no plan. {best.message}"


def _candidates(replanner: Replanner, inputs: Inputs, trainer: str) -> list[Rival]:
    """The search rules most layouts out by their bounds alone, so it is asked for more meshes than it needs."""
    found: dict[tuple[str, Layout], Rival] = {}
    margin = inputs.job.memory_margin

    def keep(name: str, step: Step) -> None:
        peak_gib = step.stages[step.fullest].peak_bytes / GIB
        found[name, step.layout] = Rival(
            trainer=name, layout=step.layout, step_time_s=step.time_s, peak_memory_gib=peak_gib, fits=step.fits(margin)
        )

    for searcher in replanner.search(inputs).searchers:
        own = searcher.target.name == trainer
        goals = [Goal(margin, ROUGH, meshes=OWN_MESHES if own else OTHER_MESHES)]
        goals += [Goal(1 - size, ROUGH, meshes=OTHER_MESHES) for size in OTHER_SIZES if own]
        for goal in goals:
            searcher.search(goal, partial(keep, searcher.target.name))
    return sorted(found.values(), key=lambda each: each.step_time_s)
