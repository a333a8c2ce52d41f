"""How to get from a user's own job to a faster one: by all of the recommended changes, or by the few that pay most."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from planner.errors import PlannerError
from planner.plan.describe import value_text
from planner.plan.document import Change, Plan
from planner.plan.keys import LAYOUT_KEYS
from planner.plan.store import assignment_of
from planner.targets.importing.reading import Reading
from planner.targets.launch.flag_diff import switches
from planner.targets.megatron.read.spelling import as_written
from planner.targets.registry import target_named
from planner.targets.target import Case
from planner.workflows.inputs.resolve import Inputs
from planner.workflows.planning.estimate import estimate_plan

FEW = 3  # layout keys
WORTHWHILE = 1.02  # the least speed-up for which one more is changed


def changes_between(inputs: Inputs, reading: Reading, now: Plan, then: Plan) -> list[Change]:
    """In the trainer's words if it stays the same, and otherwise as layout keys."""
    if reading.spell and reading.confined:
        old, new = (reading.spell(each.layout, inputs.global_batch) for each in (now, then))
    elif then.trainer == now.trainer != "torchtitan":  # whose export is Python
        target = target_named(now.trainer)
        old, new = (
            switches(target, Case(inputs.model, each.cluster, each.job, each.layout), assignment_of(each))
            for each in (now, then)
        )
        if now.trainer == "megatron":
            old, new = as_written(reading, old, new)
        if reading.confined:
            old, new = (
                {name: each[name] for name in each if name.startswith(reading.own_settings)} for each in (old, new)
            )
    else:
        old, new = (
            {"trainer": each.trainer} | {key: value_text(getattr(each.layout, key)) for key in LAYOUT_KEYS}
            for each in (now, then)
        )
    names = (name for name in {**new, **old} if old.get(name) != new.get(name))
    return [Change(setting=name, yours=old.get(name), recommended=new.get(name)) for name in names]


def with_few_changes(inputs: Inputs, reading: Reading, now: Plan, best: Plan) -> Plan:
    """Takes keys from `best` greedily, for as long as each pays and the job keeps its memory margin."""
    wanted = {key: value for key, value in vars(best.layout).items() if value != getattr(now.layout, key)}
    kept = {key: getattr(best.layout, key) for key in reading.confined if key not in wanted}
    plan = now
    for _ in range(FEW):
        fastest = min(
            _one_key_changed(inputs, plan, wanted, kept), key=lambda each: each.prediction.step_time_s, default=plan
        )
        if plan.prediction.step_time_s < WORTHWHILE * fastest.prediction.step_time_s:
            break
        plan = fastest
    return plan


def _one_key_changed(inputs: Inputs, plan: Plan, wanted: dict[str, Any], kept: dict[str, Any]) -> Iterator[Plan]:
    unpinned = plan.model_copy(update={"job": inputs.job})
    for key, value in wanted.items():
        job = inputs.job.model_copy(update={"fix": {**kept, key: value}})
        with suppress(PlannerError):  # many keys are legal only together
            tried = estimate_plan(replace(inputs, job=job, plan=unpinned))
            found = tried.prediction
            if found.fits and found.headroom_gib >= job.memory_margin * (found.peak_memory_gib + found.headroom_gib):
                yield tried
