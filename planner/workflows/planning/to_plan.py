"""Writes a priced step up as a plan."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from planner import __version__
from planner.cluster.load import assumptions
from planner.cost import confidence
from planner.cost.memory.overhead import GIB
from planner.cost.network.collectives import chosen_algorithm, resolved
from planner.cost.network.process_groups import Call
from planner.cost.pricing import Pricing
from planner.cost.software import software_named
from planner.cost.step import Step
from planner.model.record import record_of
from planner.plan.document import Collective, PlacedLayer, Plan, Prediction, Stage
from planner.plan.split import chunk_ranges
from planner.targets.frontends.registry import FRONTENDS
from planner.targets.registry import target_named
from planner.targets.target import Target
from planner.workflows.inputs.profile import traced_note
from planner.workflows.inputs.resolve import Inputs
from planner.workflows.planning.budget import budget_of
from planner.workflows.planning.consent import lossy_of

TRAFFIC = ("tensor", "context", "expert", "pipeline", "weights", "gradients", "embedding")


def pricing_for(inputs: Inputs, target: Target) -> Pricing:
    job = inputs.job
    if job.target in FRONTENDS:  # their configs have no key for it
        job = job.model_copy(update={"bucket_views": False})
    return Pricing(inputs.model, inputs.cluster, job, software_named(target.software_for(inputs.job)))


def plan_of(inputs: Inputs, trainer: str, step: Step) -> Plan:
    prediction = prediction_of(step)
    return Plan(
        planner_version=__version__,
        model=record_of(inputs.model),
        cluster=inputs.cluster,
        job=inputs.job.model_copy(update={"trainer_version": target_named(trainer).release(inputs.job).version}),
        assumed=[f"job.{key}" for key in inputs.assumed],
        overrides=inputs.overrides,
        trainer=trainer,
        layout=step.layout,
        stages=list(_stages(step)),
        collectives=_collectives(step),
        prediction=prediction,
        budget=budget_of(inputs.job, inputs.cluster, prediction),
        lossy=lossy_of(step),
        notes=[*assumptions(inputs.cluster), *_notes(step)],
    )


def prediction_of(step: Step) -> Prediction:
    pricing, cluster = step.pricing, step.pricing.cluster
    fullest = step.stages[step.fullest]
    reserved_bytes = fullest.peak_bytes - fullest.memory_bytes["context"]
    least_bytes, most_bytes = confidence.likely_peak_bytes(step)
    samples_per_s = pricing.global_batch / step.time_s
    peak_flops = 1e12 * cluster.devices * cluster.mean_fp16_tflops
    return Prediction(
        step_time_s=step.time_s,
        step_time_range_s=confidence.likely_range_s(step),
        samples_per_s=samples_per_s,
        tokens_per_s=samples_per_s * pricing.job.sample_tokens if pricing.seq_len else None,
        mfu=samples_per_s * pricing.model_flops() / peak_flops,
        peak_memory_gib=fullest.peak_bytes / GIB,
        peak_memory_range_gib=(least_bytes / GIB, most_bytes / GIB),
        peak_reserved_gib=reserved_bytes / GIB,
        peak_allocated_gib=(reserved_bytes - fullest.memory_bytes["slack"]) / GIB,
        headroom_gib=(step.capacity_bytes(step.fullest) - fullest.peak_bytes) / GIB,
        host_memory_gib=max(stage.host_bytes for stage in step.stages) * cluster.devices_per_node / GIB,
        fits=step.fits(),
        time_s=dict(sorted(step.causes_s().items(), key=lambda cause: -cause[1])),
        caveats=list(confidence.caveats(step)),
    )


def _stages(step: Step) -> Iterator[Stage]:
    model, assignment = step.pricing.model, step.assignment
    spans = chunk_ranges(model, assignment.blocks)
    for rank, stage in enumerate(step.stages):
        layers = [
            PlacedLayer(
                name=model.layers[index].name,
                role=model.layers[index].role,
                chunk=chunk,
                recompute=assignment.strategies[index].recompute,
                reshard=assignment.strategies[index].reshard,
                offload=assignment.strategies[index].offload,
            )
            for chunk in step.pipeline.chunks_of(rank)
            for index in spans[chunk]
        ]
        yield Stage(
            device=stage.placement.device.name,
            layers=layers,
            micro_batch_s=stage.micro_batch_s,
            peak_memory_gib=stage.peak_bytes / GIB,
            capacity_gib=step.capacity_bytes(rank) / GIB,
            memory_gib={kind: size_bytes / GIB for kind, size_bytes in stage.memory_bytes.items()},
        )


def _collectives(step: Step) -> list[Collective]:
    """Each kind of call, from the stage that spends longest on it."""
    busiest: dict[tuple[str, str, int], Collective] = {}
    for stage in step.stages:
        kinds: dict[tuple[str, str, int], list[Call]] = defaultdict(list)
        for call in step.calls(stage):
            kinds[call.traffic, call.op, call.group.ranks].append(call)
        for kind, calls in kinds.items():
            if kind not in busiest or sum(call.time_s for call in calls) > busiest[kind].time_s * (1 + 1e-9):
                busiest[kind] = _collective(calls)
    return sorted(busiest.values(), key=lambda each: (TRAFFIC.index(each.traffic), each.op, each.ranks))


def _collective(calls: list[Call]) -> Collective:
    main, times = max(calls, key=lambda call: call.time_s), sum(call.times for call in calls)
    return Collective(
        traffic=main.traffic,
        op=main.op,
        algorithm=chosen_algorithm(main.group.span, main.op, main.size_bytes, main.algorithm),
        forced=resolved(main.group.span, main.op, main.size_bytes, main.algorithm) != "default",
        link=main.group.span.link,
        ranks=main.group.ranks,
        bytes=round(sum(call.size_bytes * call.times for call in calls) / times),
        calls=times,
        time_s=sum(call.time_s for call in calls),
    )


def _notes(step: Step) -> Iterator[str]:
    job = step.pricing.job
    if traced := traced_note(step.pricing.model):
        yield traced
    if idle := step.pricing.model.idle_parameters:
        yield f"{idle:,} parameters never ran in the trace, as a tower's without its inputs. They are given no time."
    if job.has_quantised_base and step.pricing.model.experts:
        yield "bitsandbytes leaves the routed experts in 16 bits, so quantising saves little."
    if step.layout.ep > 1:
        yield f"The busiest expert rank is taken to get {job.router_imbalance:g}× the mean load (job.router_imbalance)."
    if step.host_fill > 1:
        yield f"The offloaded tensors need {step.host_fill:.1f}× the host memory that there is."
    elif step.fits() and not step.fits(job.memory_margin):
        yield f"It leaves less than the margin of {job.memory_margin:.0%} free, and so may still run out of memory."
