"""How to get from a user's own job to a faster one: by all of the recommended changes, or by the few that pay most."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from planner.errors import PlannerError
from planner.plan.describe import value_text
from planner.plan.document import Change, Plan
from planner.plan.keys import LAYOUT_KEYS
from planner.plan.store import assignment_of
from planner.targets.deepspeed.export import deepspeed_config
from planner.targets.frontends.registry import FRONTENDS
from planner.targets.importing.reading import Reading, flattened
from planner.targets.launch.flag_diff import switches
from planner.targets.megatron.read.spelling import as_written
from planner.targets.registry import target_named
from planner.targets.target import Case
from planner.workflows.inputs.resolve import Inputs
from planner.workflows.planning.estimate import estimate_plan

_IN_DEEPSPEEDS_FILE = ("zero_optimization.", "train_")
FEW = 3  # layout keys
WORTHWHILE = 1.02  # the least speed-up for which one more is changed


def changes_between(inputs: Inputs, reading: Reading, now: Plan, then: Plan) -> list[Change]:
    """In the trainer's words if it stays the same, and otherwise as layout keys."""
    if reading.restate and (then.trainer, then.job.target) == (now.trainer, now.job.target):
        return _edits(inputs, reading, now, then)
    if reading.spell and reading.confined:
        old, new = (reading.spell(each.layout, inputs.global_batch) for each in (now, then))
    elif then.trainer == now.trainer != "torchtitan" and not reading.restate:  # whose export is Python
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
            {"trainer": each.job.target if each.job.target in FRONTENDS else each.trainer}
            | {key: value_text(getattr(each.layout, key)) for key in LAYOUT_KEYS}
            for each in (now, then)
        )
    names = (name for name in {**new, **old} if old.get(name) != new.get(name))
    return [Change(setting=name, yours=old.get(name), recommended=new.get(name)) for name in names]


def _edits(inputs: Inputs, reading: Reading, now: Plan, then: Plan) -> list[Change]:
    """The settings that two plans spell differently, each beside the value that the user's own file has for it."""
    old, new = (_spelt(inputs, reading, plan) for plan in (now, then))
    written = _nested_as_flags(reading.written) if reading.are_flags else reading.written
    changes = []
    for name in (name for name in {**new, **old} if old.get(name) != new.get(name)):
        yours, recommended = (_as_typed(each.get(name)) for each in (written, new))
        is_flag = reading.are_flags and not name.startswith(_IN_DEEPSPEEDS_FILE)
        if str(yours).lower() != str(recommended).lower():
            changes.append(Change(setting="--" * is_flag + name, yours=yours, recommended=recommended))
    return changes


def _spelt(inputs: Inputs, reading: Reading, plan: Plan) -> dict[str, Any]:
    assert reading.restate
    case = Case(inputs.model, plan.cluster, plan.job, plan.layout)
    own_tables = set() if reading.are_flags else {name.partition(".")[0] for name in reading.written if "." in name}
    config: dict[str, Any] = {}
    for key, value in reading.restate(case, plan.trainer).items():  # a table that the file lacks is added whole
        config |= flattened({key: value}, lists=True) if key in own_tables else {key: value}
    if plan.trainer == "deepspeed":  # a size that its file leaves to "auto" follows Trainer's
        own = flattened(deepspeed_config(case, assignment_of(plan)))
        sizes = {name for name in own if isinstance(reading.written.get(name), int) and name.startswith("train_")}
        config |= {name: own[name] for name in own if name in sizes or name.startswith("zero_optimization.")}
    return config


def _nested_as_flags(written: dict[str, Any]) -> dict[str, Any]:
    """The values, with each table also whole under its own name, as a flag takes it."""
    tables: dict[str, dict[str, Any]] = {}
    for name, value in written.items():
        table, dot, key = name.partition(".")
        if dot:
            tables.setdefault(table, {})[key] = value
    return written | tables


def _as_typed(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, default=str)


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
