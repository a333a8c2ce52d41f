"""Prices one layout, after filling in the keys that the user left open."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from planner.cost.step import Step, price
from planner.errors import PlannerError
from planner.model.graph import Model
from planner.plan.document import Plan
from planner.plan.keys import refusal
from planner.plan.layout import Assignment, Layout
from planner.plan.lossy import lossy_name, usual_period
from planner.plan.rules import idle_keys, meaning_objections, shape_objections
from planner.plan.schedules import SCHEDULES
from planner.plan.split import blocks_of, implied_assignment, split_text
from planner.plan.store import assignment_of, stage_objections
from planner.targets.network_rules import network_objections
from planner.targets.registry import assignment_objections, objections, target_named
from planner.targets.target import Case, Target
from planner.workflows.inputs.resolve import Inputs, inputs_of
from planner.workflows.planning.consent import require_consent
from planner.workflows.planning.to_plan import plan_of, pricing_for

# A trainer's usual value of these may be refused in some layouts, and then the next is taken.
_FLEXIBLE = ("zero", "sequence_parallel", "cp_kind", "schedule", "overlap_grads", "loss")
# The keys of a saved layout that no longer hold when one of the others is changed.
FOLLOWERS = {
    "dp": ("shard_size", "in_network"),
    "tp": ("etp", "sequence_parallel", "overlap_tp"),
    "pp": ("split", "virtual_stages", "schedule", "micro_batch_group"),
    "virtual_stages": ("split", "schedule"),
    "schedule": ("virtual_stages", "split"),
    "sequence_parallel": ("overlap_tp",),
    "zero": ("shard_size", "local_weights", "quantised_weights"),
    "bucket_mib": ("buckets",),
    "buckets": ("bucket_mib",),
    "sync": ("sync_period",),
    "recompute": ("recompute_layers", "recompute_modules"),
    "recompute_modules": ("recompute", "recompute_layers"),
    "overlap_experts": ("delay_weight_grads",),
    "cp": ("cp_inner",),
    "cp_kind": ("cp_inner",),
    "recompute_layers": ("recompute", "recompute_modules"),
    "offload": ("offload_layers", "offload_fraction"),
}


def estimate_plan(inputs: Inputs) -> Plan:
    """Under the target `any`, the first trainer that can run the layout prices it."""
    saved, fix = inputs.plan, inputs.job.fix
    refuse_doubted(saved)
    if saved and fix == saved.job.fix and inputs.job.target == saved.job.target and _same_ranks(inputs, saved):
        return plan_of(inputs, saved.trainer, _priced_again(inputs, saved))
    keys = _carried_over(inputs, saved) if saved else dict(fix)
    if lists := [key for key, value in keys.items() if isinstance(value, list)]:
        raise PlannerError(
            "bad_usage", f"--fix gives {lists[0]} several values.", "Give one, or use `planner recommend`."
        )
    inputs = with_dividing_batch(inputs, plain_layout(inputs.model, inputs.cluster.devices, keys))
    targets = [*inputs.targets, *inputs.last_resorts]
    if saved and (inputs.job.target == "any" or target_named(saved.trainer) in targets):
        targets = [target_named(saved.trainer), *targets]
    refusals = {}
    for target in dict.fromkeys(targets):
        try:
            assignment = implied_assignment(inputs.model, filled_layout(inputs, target, keys))
            step = priced(inputs, target, assignment)
        except PlannerError as error:
            refusals[target.name] = error
        else:
            return plan_of(inputs, target.name, step)
    raise joint_refusal(refusals)


def with_layout_keys(plan: Plan, keys: Mapping[str, Any]) -> Plan:
    """The plan priced afresh under its own trainer, with these keys changed and those that follow from them."""
    inputs = inputs_of(plan)
    if not keys:
        return plan_of(inputs, plan.trainer, _priced_again(inputs, plan))
    unpinned = plan.model_copy(update={"job": inputs.job.model_copy(update={"fix": {}})})
    job = inputs.job.model_copy(update={"fix": dict(keys)})
    return estimate_plan(replace(inputs, job=job, plan=unpinned, trainer=plan.trainer))


def refuse_doubted(saved: Plan | None) -> None:
    """A plan that was saved without a verdict gets none when it is priced again."""
    if saved and saved.imported and saved.imported.doubts:
        settings = ", ".join(doubt.setting for doubt in saved.imported.doubts)
        message = f"The plan was read from {saved.imported.file} without a verdict, because of {settings}."
        raise PlannerError(
            "unresolved_value", message, "Run `planner estimate --from` again, and supply or --ignore them."
        )


def joint_refusal(refusals: Mapping[str, PlannerError]) -> PlannerError:
    """One error for the trainers' several reasons."""
    first = next(iter(refusals.values()))
    if len({str(error) for error in refusals.values()}) == 1:
        return first
    reasons = "".join(f"\n  {name}: {error}" for name, error in refusals.items())
    return PlannerError(
        first.code, f"No trainer can run this.{reasons}", "Follow the remedy for the trainer that you use."
    )


def step_of(plan: Plan) -> Step:
    """The plan's own layout, checked and priced again."""
    return _priced_again(inputs_of(plan), plan)


def _priced_again(inputs: Inputs, plan: Plan) -> Step:
    step = priced(inputs, target_named(plan.trainer), assignment_of(plan))
    if reason := next(stage_objections(plan, inputs.model), None):
        raise PlannerError("illegal_layout", reason, "Change a layout with `planner estimate PLAN --fix KEY=VALUE`.")
    return step


def priced(inputs: Inputs, target: Target, assignment: Assignment) -> Step:
    """Refuses an assignment that cannot run."""
    require_consent(inputs.job, [lossy_name(assignment.layout)])
    case = Case(inputs.model, inputs.cluster, inputs.job, assignment.layout)
    for reasons in (_objections(target, case), assignment_objections(target, case, assignment)):
        if reason := next(iter(reasons), None):
            raise refusal(reason)
    step = price(pricing_for(inputs, target), assignment)
    if reason := next(network_objections(step), None):
        raise refusal(reason)
    return step


def plain_layout(model: Model, devices: int, keys: Mapping[str, Any]) -> Layout:
    """The keys that follow from the given ones under any trainer."""
    layout = Layout(**keys)
    ways = layout.tp * layout.pp * layout.cp
    if "dp" not in keys and devices % ways:
        message = f"tp × pp × cp is {layout.tp} × {layout.pp} × {layout.cp} = {ways}, which does not divide"
        raise PlannerError("illegal_layout", f"{message} the {devices} devices.", f"Make it a divisor of {devices}.")
    dp = keys.get("dp", devices // ways)
    virtual_stages = 2 if 2 in SCHEDULES[layout.schedule].virtual_stages and layout.pp > 1 else 1
    virtual_stages = keys.get("virtual_stages", max(virtual_stages, (layout.split.count("/") + 1) // layout.pp))
    zero = keys.get("zero", int(layout.shard_size > 1 or layout.quantised_weights))
    implied = {
        "dp": dp,
        "etp": layout.tp,
        "virtual_stages": virtual_stages,
        "schedule": "interleaved" if virtual_stages > 1 else "1f1b",
        "zero": zero,
        "shard_size": dp * layout.cp if zero else 1,
        "sync_period": usual_period(layout.sync),
        "recompute": "mixed" if layout.recompute_layers else "selective" if layout.recompute_modules else "none",
        "offload": "activations" if layout.offload_layers else "optimizer" if layout.offload_fraction < 1 else "none",
        "offload_layers": model.blocks - 1 if layout.offload == "activations" else 0,
    }
    implied |= {"recompute": "full"} if layout.offload == "checkpoints" else {}
    layout = Layout(**implied | dict(keys))
    return replace(layout, **idle_keys(model, layout))


def filled_layout(inputs: Inputs, target: Target, keys: Mapping[str, Any]) -> Layout:
    """The first way to fill the open keys that the trainer accepts, or else the one that it objects to least."""
    model, devices = inputs.model, inputs.cluster.devices
    plain = plain_layout(model, devices, keys)
    unsplit = replace(plain, etp=keys.get("etp", 1))
    if reason := next(shape_objections(model, devices, inputs.global_batch, unsplit), None):
        raise refusal(reason)
    if plain.recompute == "mixed" and not plain.recompute_layers:
        raise refusal("recompute=mixed does not say which blocks. Add --fix recompute_layers=N, or use `recommend`.")
    options: dict[str, Any] = {key: target.values(key) for key in _FLEXIBLE} | {"etp": (plain.tp, 1)}
    options["zero"] = sorted(options["zero"])
    options["schedule"] = (plain.schedule, *options["schedule"])
    options = {key: dict.fromkeys(values) for key, values in options.items() if key not in keys}
    best, fewest = plain, float("inf")
    for values in product(*options.values()):
        layout = plain_layout(
            model, devices, {"virtual_stages": plain.virtual_stages, **dict(zip(options, values, strict=True)), **keys}
        )
        if any(shape_objections(model, devices, inputs.global_batch, layout)):
            continue
        count = sum(1 for _ in _objections(target, Case(model, inputs.cluster, inputs.job, layout)))
        if count < fewest:
            best, fewest = layout, count
        if not count:
            break
    return replace(best, split=split_text(blocks_of(model, best), best))


def _objections(target: Target, case: Case) -> Iterator[str]:
    shape = list(shape_objections(case.model, case.cluster.devices, case.job.global_batch or 0, case.layout))
    if shape:
        yield from shape
        return
    yield from objections(target, case)
    yield from meaning_objections(case.model, case.layout)


def _same_ranks(inputs: Inputs, saved: Plan) -> bool:
    return inputs.cluster.devices == saved.layout.devices and inputs.model.parameters == saved.model.parameters


def _carried_over(inputs: Inputs, saved: Plan) -> dict[str, Any]:
    """The saved layout with the newly pinned keys, less the keys that followed from those."""
    new = {key: value for key, value in inputs.job.fix.items() if saved.job.fix.get(key) != value}
    keys = {key: value for key, value in vars(saved.layout).items() if value != getattr(Layout, key) or key == "zero"}
    if inputs.job.target in (saved.job.target, saved.trainer):  # or the trainer's usual value would take their place
        idle = idle_keys(inputs.model, saved.layout).keys() | {*["overlap_grads"] * (saved.layout.replicas == 1)}
        keys |= {key: getattr(saved.layout, key) for key in _FLEXIBLE if key not in idle}
    moved = {key for key, value in new.items() if value != getattr(saved.layout, key)}
    if moved & {"tp", "pp", "cp"} or not _same_ranks(inputs, saved):
        keys.pop("dp", None)
        moved.add("dp")
    if inputs.model.blocks != sum(layer.role == "block" for stage in saved.stages for layer in stage.layers):
        keys.pop("split", None)
    if saved.search and (moved or inputs.job.target != saved.job.target):  # they were tuned for that one layout
        keys = {
            key: value for key, value in keys.items() if key not in {"bucket_mib", "buckets"} - saved.job.fix.keys()
        }
    for key in (follower for leader in moved for follower in FOLLOWERS.get(leader, ())):
        keys.pop(key, None)
    return keys | new


def with_dividing_batch(inputs: Inputs, layout: Layout) -> Inputs:
    """A batch that nobody asked for is raised to one that the layout can share out."""
    if "global_batch" not in inputs.assumed or inputs.plan:
        return inputs
    multiple = layout.dp * layout.micro_batch * (layout.pp if layout.virtual_stages > 1 else 1)
    batch = -(-inputs.global_batch // multiple) * multiple
    return replace(inputs, job=inputs.job.model_copy(update={"global_batch": batch}))
