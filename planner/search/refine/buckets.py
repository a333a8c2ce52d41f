"""The best bucket sizes for a layout that is otherwise decided."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from decimal import ROUND_DOWN, Context

from planner.cost.data_parallel import bucketing
from planner.cost.data_parallel.architectures import ReplicaNetwork
from planner.cost.data_parallel.tensor_exchange import MIB, Replicas, merged_ends
from planner.cost.step import Step, price
from planner.plan.layout import Layout
from planner.targets.registry import objections
from planner.targets.target import Case, Target

WORTH = 0.005  # of the step: a smaller gain leaves the trainer's own buckets
SIZES_MIB = (512, 128, 32, 8, 2048)  # tried where the trainer takes one size
TIE = 1e-4  # a later candidate, which is the less plain one, must gain so much more


def caps_text(sizes_bytes: Sequence[float]) -> str:
    """Each cap is rounded down, since a bucket closes only when it reaches it. The last holds for those after it."""
    digits = Context(4, ROUND_DOWN)
    caps = [f"{digits.create_decimal(f'{(size - 0.5) / MIB:.9f}').normalize():f}" for size in sizes_bytes]
    while len(caps) > 1 and caps[-1] == caps[-2]:
        caps.pop()
    return "/".join(caps)


def merged_buckets(replicas: Replicas) -> str:
    """The value of `buckets` that merges DDP's gradients best."""
    return caps_text(bucketing.summed(replicas.sizes_bytes, merged_ends(replicas)))


def with_best_buckets(step: Step, target: Target) -> Step:
    """The step with the bucket sizes that make it fastest, if they gain enough."""
    pricing, best = step.pricing, step
    queued_s = max(stage.reduce_s + stage.gather_s for stage in step.stages)
    if queued_s < WORTH * step.time_s or {"bucket_mib", "buckets"} & pricing.job.fix.keys():
        return step
    for layout in _candidates(step, target):
        trial = price(pricing, replace(step.assignment, layout=layout))
        needed_s = step.time_s * (1 - WORTH) if best is step else best.time_s * (1 - TIE)
        if trial.time_s < needed_s and trial.fits(pricing.job.memory_margin):
            best = trial
    return best


def _candidates(step: Step, target: Target) -> Iterator[Layout]:
    pricing = step.pricing
    job = pricing.job.model_copy(update={"attention": pricing.asked_attention})

    def is_legal(layout: Layout) -> bool:
        return not objections(target, Case(pricing.model, pricing.cluster, job, layout))

    yield from filter(is_legal, (replace(step.layout, bucket_mib=float(size)) for size in SIZES_MIB))
    if is_legal(replace(step.layout, buckets="1")):
        yield replace(step.layout, buckets=merged_buckets(Replicas(step, ReplicaNetwork(pricing), servers=1)))
