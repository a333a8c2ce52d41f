"""`planner verify`: a plan run by PyTorch, beside a single process and beside the cost model's predictions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING, Any

from planner.cost.memory.overhead import GIB
from planner.cost.step import Step
from planner.errors import PlannerError
from planner.plan.document import Plan
from planner.runtime import require
from planner.workflows.planning.scaled_down import StandIn, for_rehearsal, for_trial, without_kernels

if TYPE_CHECKING:
    from planner.runtime.apply.parallel import Recipe
    from planner.runtime.verify.count_collectives import Traffic

ROUNDING = {"fp32": 1e-3, "fp16": 0.02, "bf16": 0.1}  # of a loss, and of the norm of one parameter's gradient
BYTES_TOLERANCE = 0.01
MEMORY_TOLERANCE = 0.05  # the default margin, which a plan that needs more than this would use up
SMALL_MEMORY_GIB = 0.25


@dataclass(frozen=True)
class Issued:
    """One kind of collective on one rank in one step. Bytes are summed over the calls."""

    stage: int
    op: str
    ranks: int
    calls: float
    predicted_calls: float
    bytes: float
    predicted_bytes: float
    passed: bool


@dataclass(frozen=True)
class Trial:
    """Real ranks."""

    ranks: int
    backend: str
    precision: str
    changes: list[str]
    losses: list[float | None]  # null if not finite
    single_process_losses: list[float | None]
    gradient_error: float | None
    worst_parameter: str
    collectives: list[Issued]


@dataclass(frozen=True)
class Rehearsal:
    """One rank at full scale, on fake tensors."""

    ranks: int
    stage: int
    changes: list[str]
    peak_allocated_gib: float
    predicted_peak_allocated_gib: float
    collectives: list[Issued]


@dataclass
class Verified:
    failures: list[str] = field(default_factory=list)
    trial: Trial | None = None
    rehearsal: Rehearsal | None = None
    notes: list[str] = field(default_factory=list)

    def document(self) -> dict[str, Any]:
        return {"passed": not self.failures} | asdict(self)


def verify(plan: Plan, timeout_s: float, progress: Callable[[float], None] = lambda share: None) -> Verified | None:
    """None on all but the first of the ranks that torchrun started."""
    require("planner verify")
    from planner.runtime.apply.parallel import recipe_of
    from planner.runtime.verify.launch import RankFailure, is_first_rank, launched_ranks, usable_gpus

    plan, left_out = without_kernels(plan)
    recipe, launched = recipe_of(plan), launched_ranks()
    if launched and launched != plan.layout.devices:
        message = f"The plan is for {plan.layout.devices} ranks, but torchrun started {launched}."
        raise PlannerError("wrong_ranks", message, "Start that many, or run `planner verify` without torchrun.")
    require("planner verify of adapters", *["peft"] * (plan.job.adapter != "none"))
    if plan.lossy:
        message = f"The plan uses {plan.lossy.method}, whose results differ from one process's by design."
        raise PlannerError("bad_value", message, "Verify its layout in a plan made without --allow.")
    result = Verified()
    if left_out:
        result.notes.append(f"Plain PyTorch ran it without {', '.join(left_out)}, so that part is unchecked.")
    small = for_trial(recipe.graph, recipe.job, recipe.assignment, keep_ranks=bool(launched), gpus=usable_gpus())
    try:
        if small:
            _run_trial(small, timeout_s, result)
        progress(0.5)
        if is_first_rank():
            _rehearse(for_rehearsal(recipe.graph, plan.cluster, recipe.job, recipe.assignment), timeout_s, result)
    except RankFailure as failure:
        if launched:
            raise PlannerError("rank_failed", str(failure), "The first rank to fail has the cause.") from failure
        result.failures.append(str(failure))
    result.notes += _notes(plan, small, result.trial)
    return result if is_first_rank() else None


def _notes(plan: Plan, small: StandIn | None, trial: Trial | None) -> Iterator[str]:
    if plan.trainer != "pytorch":
        yield f"This is the {plan.trainer} plan's layout as plain PyTorch runs it, against the predictions for that."
    if not small:
        yield "No real rank ran, so loss and gradients are unchecked: the model is too large, and cannot be shrunk."
    elif small.step.layout.cp > 1 and trial and trial.backend == "gloo":
        yield "Context parallelism has no CPU kernel: PyTorch's ring ran the CPU's attention in place of the GPU's."


def _recipe(step: Step) -> Recipe:
    from planner.runtime.apply.parallel import Recipe

    return Recipe(step.pricing.model, step.pricing.job, step.assignment, step.pricing.cluster.devices_per_node)


def _run_trial(small: StandIn, timeout_s: float, result: Verified) -> None:
    from planner.runtime.verify.real_run import try_on_ranks

    step, precision = small.step, small.step.pricing.job.precision or "fp32"
    outcomes = try_on_ranks(_recipe(step), timeout_s)
    losses = [fmean(each) for each in zip(*(each.losses for each in outcomes if each.losses), strict=True)]
    expected, worst = outcomes[0].expected_losses, max(outcomes, key=lambda each: each.gradient_error)
    firsts = sorted({each.stage: each for each in reversed(outcomes)}.items())
    collectives = [row for stage, seen in firsts for row in _compared(step, stage, seen.traffic, seen.padding)]
    result.notes += _padding_notes("the trial", max(each.padding for each in outcomes))
    result.trial = Trial(
        len(outcomes),
        worst.backend,
        precision,
        small.changes,
        list(map(_finite, losses)),
        list(map(_finite, expected)),
        _finite(worst.gradient_error),
        worst.worst_parameter,
        collectives,
    )
    if not all(abs(a - b) <= ROUNDING[precision] * abs(b) for a, b in zip(losses, expected, strict=True)):
        result.failures.append("The loss differs from a single process's.")
    if worst.gradient_error > ROUNDING[precision]:
        result.failures.append(f"The gradient of {worst.worst_parameter} differs from a single process's.")
    result.failures += _traffic_failures("On real ranks", collectives)


def _finite(value: float) -> float | None:
    return value if abs(value) < float("inf") else None


def _rehearse(full: StandIn, timeout_s: float, result: Verified) -> None:
    from planner.runtime.verify.fake_run import rehearse

    step, stage = full.step, full.step.fullest
    seen, memory = rehearse(_recipe(step), stage, timeout_s), step.stages[stage].memory_bytes
    peak_gib, predicted_gib = seen.peak_bytes / GIB, (sum(memory.values()) - memory["context"] - memory["slack"]) / GIB
    collectives = list(_compared(step, stage, seen.traffic, seen.padding))
    result.notes += _padding_notes("the rehearsal", seen.padding)
    result.rehearsal = Rehearsal(step.layout.devices, stage, full.changes, peak_gib, predicted_gib, collectives)
    if peak_gib - predicted_gib > max(MEMORY_TOLERANCE * predicted_gib, SMALL_MEMORY_GIB):
        result.failures.append(f"Tensors take {peak_gib:.1f} GiB, where {predicted_gib:.1f} were predicted.")
    result.failures += _traffic_failures("At full scale", collectives)


def _padding_notes(where: str, padding: float) -> list[str]:
    note = f"In {where} FSDP pads the shards by {padding:.1%}, which the prediction leaves out and the check allows."
    return [note] if padding > BYTES_TOLERANCE / 2 else []


def _compared(step: Step, stage: int, traffic: Traffic, padding: float) -> Iterator[Issued]:
    predicted: Traffic = {}
    for call in step.calls(step.stages[stage]):
        op = "all_reduce" if call.traffic == "embedding" else call.op  # of two ranks, and so priced as a send
        key = (op, 2 if op == "send_recv" else call.group.ranks)
        calls, size_bytes = predicted.get(key, (0, 0))
        predicted[key] = (calls + call.times, size_bytes + call.times * call.size_bytes)
    for key in sorted(predicted | traffic):
        (calls, size_bytes), (expected_calls, expected_bytes) = traffic.get(key, (0, 0)), predicted.get(key, (0, 0))
        scale_bytes = expected_bytes or sum(size for _, size in predicted.values())  # a small kind may go unpriced
        excess = BYTES_TOLERANCE + padding * (key[0] != "send_recv")
        passed = -BYTES_TOLERANCE * scale_bytes <= size_bytes - expected_bytes <= excess * scale_bytes
        yield Issued(stage, *key, calls, expected_calls, size_bytes, expected_bytes, passed)


def _traffic_failures(where: str, collectives: list[Issued]) -> list[str]:
    return [
        f"{where}, {each.op} on stage {each.stage} moved {each.bytes:,.0f} bytes, not {each.predicted_bytes:,.0f}."
        for each in collectives
        if not each.passed
    ]
