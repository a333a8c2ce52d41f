"""When a search finds nothing: why, by how much, and the smallest change that helps."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from math import floor, sqrt
from typing import Any

from planner.cluster.spec import MAX_DEVICES
from planner.cost.memory.overhead import GIB
from planner.errors import PlannerError
from planner.plan.describe import layout_text, value_text
from planner.plan.layout import Layout
from planner.search.branch_and_bound import ANY_FIT, Goal
from planner.search.trainers import Found, TrainerSearch
from planner.workflows.inputs.resolve import Inputs, with_settings
from planner.workflows.planning.advice import advice_for
from planner.workflows.planning.estimate import estimate_plan
from planner.workflows.planning.searches import search_for

ENDLESS = 2.0**40  # times a device's memory
CLOSE_ENOUGH = 1.02
MOST_REMEDIES = 3
# The degree without which a key has no effect, and so breaks no rule.
AXIS_OF = {"schedule": "pp", "virtual_stages": "pp", "sequence_parallel": "tp", "overlap_tp": "tp", "cp_kind": "cp"}
HOST_SIZES_GIB = (64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048)


def failure(inputs: Inputs, search: TrainerSearch, *, remedies: bool = True) -> PlannerError:
    """The error for a search that found nothing. Remedies take many more searches."""
    advice = [each.text for each in advice_for(inputs, search, None)] if remedies else []
    if not (leanest := _leanest(search)):
        error = _illegal(inputs)
        return PlannerError(error.code, error.message, " ".join([error.remedy, *advice[:1]]))
    step = leanest.step
    capacity_gib = step.capacity_bytes(step.fullest) / GIB
    allowed_gib, peak_gib = capacity_gib * (1 - search.margin), step.fill * capacity_gib
    if step.fits(search.margin):
        return PlannerError(
            "nothing_fits", "The search gave up.", f"Pin a layout, as in --fix {layout_text(step.layout)}."
        )
    message = (
        f"Nothing fits: the leanest layout found ({leanest.target.name}, {layout_text(step.layout, brief=True)}) needs "
        f"{peak_gib:,.1f} GiB a device, {peak_gib - allowed_gib:,.1f} GiB more than the {allowed_gib:.1f} GiB that "
        f"a margin of {100 * search.margin:.3g}% leaves of {capacity_gib:.1f}."
    )
    changes = list(islice(_changes(inputs, step.fill), MOST_REMEDIES)) if remedies else []
    remedy = f"It fits with {', or with '.join(changes)}." if changes else _untried(inputs)
    return PlannerError("nothing_fits", message, " ".join([*advice[:1], remedy]))


def _untried(inputs: Inputs) -> str:
    if inputs.job.fix or inputs.job.target != "any":
        return "Try --target any with no pins, on more nodes; or use a smaller model or larger devices."
    return "Use a smaller model or larger devices."


def fitting(inputs: Inputs) -> Found | None:
    """Some layout that fits, found quickly."""
    return search_for(inputs).fastest(Goal(inputs.job.memory_margin, ANY_FIT))


def fewest_nodes(inputs: Inputs, least: int = 1) -> int | None:
    """Of the round counts, the least on which the job fits. A batch that nobody asked for follows the count."""
    most = MAX_DEVICES // inputs.cluster.devices_per_node
    round_counts = {odd << power for odd in (1, 3) for power in range(21)} | set(range(1, 9))
    counts = sorted(count for count in round_counts if least <= count <= min(most, 4096 * least))

    def fits(nodes: int) -> bool:
        return _fits(inputs, {"cluster.nodes": nodes})

    doubled = next((count for count in counts if count & (count - 1) == 0 and fits(count)), None)
    return doubled and next(count for count in counts if count == doubled or (doubled < 2 * count and fits(count)))


def _leanest(search: TrainerSearch) -> Found | None:
    """Bisects on the size of a device."""
    too_small, best = 1 - search.margin, search.fastest(Goal(1 - ENDLESS, ANY_FIT))
    while best and best.step.fill > too_small * CLOSE_ENOUGH:
        size = sqrt(too_small * best.step.fill)
        if leaner := search.fastest(Goal(1 - size, ANY_FIT)):
            best = leaner
        else:
            too_small = size
    return best


def _changes(inputs: Inputs, fill: float) -> Iterator[str]:
    """The least disruptive first. Each has been tried."""
    job, cluster = inputs.job, inputs.cluster
    if fill <= 1:
        yield f"--set job.memory_margin={floor((1 - fill) * 100) / 100:g}"
    for key in job.fix:
        if _fits(inputs, {"fix": {key: "any"}}):
            yield f"--fix {key}=any"
            break
    if job.target != "any" and _fits(inputs, {"job.target": "any"}):
        yield "--target any"
    if cluster.devices_per_node < cluster.installed and _fits(inputs, {"cluster.devices_per_node": cluster.installed}):
        yield f"--devices-per-node {cluster.installed}"
    if "host_memory_gib" in cluster.assumed:  # the user may well have more than was guessed, to offload to
        sizes = [size for size in HOST_SIZES_GIB if size > cluster.host_memory_gib]
        if sizes and _fits(inputs, {"cluster.host_memory_gib": sizes[-1]}):
            size = next(size for size in sizes if _fits(inputs, {"cluster.host_memory_gib": size}))
            yield f"--set cluster.host_memory_gib={size}"
    if not cluster.hosts and not cluster.groups and (nodes := fewest_nodes(inputs, cluster.nodes + 1)):
        yield f"--nodes {nodes}"
    lengths = [(job.seq_len or 0) >> halvings for halvings in range(1, 25)]
    lengths = [length for length in lengths if length >= 256]
    if lengths and _fits(inputs, {"job.seq_len": lengths[-1]}):
        yield f"--seq-len {next(length for length in lengths if _fits(inputs, {'job.seq_len': length}))}"
    savers = [("job.liger", "true")] * job.objective.fine_tunes
    for key, value in (*savers, ("job.optimizer", "adamw-8bit"), ("job.adapter", "lora"), ("job.adapter", "qlora")):
        if _fits(inputs, {key: value}):
            yield f"--set {key}={value}"
            break


def _fits(inputs: Inputs, settings: dict[str, Any]) -> bool:
    if "global_batch" in inputs.assumed and not inputs.plan:
        inputs = replace(inputs, job=inputs.job.model_copy(update={"global_batch": None}))
    try:
        return fitting(with_settings(inputs, settings)) is not None
    except PlannerError:
        return False


def _illegal(inputs: Inputs) -> PlannerError:
    """No layout can run, whatever the memory. The plainest one with the pinned keys shows why."""
    fix = {key: value[0] if isinstance(value, list) else value for key, value in inputs.job.fix.items()}
    if fix.get("recompute") == "mixed":
        fix.setdefault("recompute_layers", 1)
    devices = inputs.cluster.devices
    least = next((ways for ways in range(2, devices + 1) if devices % ways == 0), 1)
    axes = {axis: least for key, axis in AXIS_OF.items() if fix.get(key, getattr(Layout, key)) != getattr(Layout, key)}
    try:
        estimate_plan(replace(inputs, job=inputs.job.model_copy(update={"fix": axes | fix}), assumed=(), plan=None))
    except PlannerError as error:
        return error
    pins = " ".join(f"{key}={value_text(value)}" for key, value in fix.items())
    message = f"No layout of {inputs.cluster.devices} devices has {pins or 'a trainer that can run it'}."
    return PlannerError(
        "illegal_layout", message, "Pin fewer keys; `planner estimate` says which rule a layout breaks."
    )
