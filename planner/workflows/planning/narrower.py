"""What narrower types would gain. They change the arithmetic, so they are advice and never a choice."""

from __future__ import annotations

from collections.abc import Iterator

from planner.cluster.spec import Cluster
from planner.cost.pricing import Pricing
from planner.cost.software import software_named
from planner.cost.step import Step, price
from planner.plan.document import Advice
from planner.plan.precision import PRECISIONS, Precision
from planner.targets.registry import objections
from planner.targets.target import Case, Target
from planner.workflows.planning.advice import CLEARLY


def narrower_advice(step: Step, target: Target) -> list[Advice]:
    """The same layout in each narrower type that is clearly faster, as one sentence. Only for mixed pre-training."""
    job = step.pricing.job
    if job.objective.name != "pretrain" or not job.arithmetic.is_mixed:
        return []
    gains = [(key, value, step.time_s / other.time_s) for key, value, other in _narrowed(step, target)]
    gains = [(key, value, gain) for key, value, gain in gains if gain >= 1 + CLEARLY]
    if not gains:
        return []
    flags = {"precision": "--precision ", "gradient_dtype": "--set gradient_dtype="}
    listed = ", ".join(f"{gain:.2f}× with {flags[key]}{value}" for key, value, gain in gains)
    key, value, gain = gains[0]
    return [
        Advice(
            text=f"Narrower types change the arithmetic. This layout would train faster: {listed}.",
            settings={f"job.{key}": value},
            changes_arithmetic=True,
            samples_per_s=gain * step.pricing.global_batch / step.time_s,
        )
    ]


def _narrowed(step: Step, target: Target) -> Iterator[tuple[str, str, Step]]:
    """Each change of one type that the devices have and the trainer runs in this layout, with its price."""
    pricing = step.pricing
    job = pricing.job.model_copy(update={"attention": pricing.asked_attention})
    changes = [("precision", name) for name in _narrower_precisions(job.arithmetic, pricing.cluster)]
    changes += [("gradient_dtype", "bf16")] * pricing.software.keeps_fp32_gradients(job)
    for key, value in changes:
        changed = job.model_copy(update={key: value})
        if objections(target, Case(pricing.model, pricing.cluster, changed, step.layout)):
            continue
        software = software_named(target.software_for(changed))
        other = price(Pricing(pricing.model, pricing.cluster, changed, software), step.assignment)
        if other.fits():
            yield key, value, other


def _narrower_precisions(own: Precision, cluster: Cluster) -> Iterator[str]:
    """Of each smaller width, the first format that all devices have."""
    bits = own.operand_bits
    for precision in PRECISIONS.values():
        if (
            precision.quantisation
            and precision.operand_bits < bits
            and all(map(precision.runs_on, cluster.device_kinds))
        ):
            bits = precision.operand_bits
            yield precision.name
