"""Smaller jobs that stand in for a plan: one that real ranks can run here, and one that fake ranks rehearse."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import gcd
from typing import Any

from planner.cluster.load import load_cluster
from planner.cluster.spec import Cluster
from planner.cost.pricing import Pricing
from planner.cost.software import software_named
from planner.cost.step import Step, price
from planner.model.graph import Model
from planner.model.shrink import shrunken
from planner.plan.document import Plan
from planner.plan.job import Job
from planner.plan.layout import Assignment, Layout
from planner.plan.split import split_text
from planner.targets.pytorch.rules import PYTORCH
from planner.targets.shared_rules import TRAINER_KEYS

MAX_LOCAL_RANKS = 8
SHORT_SEQ_LEN = 32
MAX_MICRO_BATCH, MAX_MICRO_BATCHES = 2, 8
MAX_ROUNDS = 2  # chunks per pipeline rank
# Every rank also trains a whole copy, for comparison. Summed over the ranks, these keep that to seconds on a CPU.
MAX_PARAMETERS, MAX_MULTIPLY_ADDS = 1e8, 2e10
MAX_FIXED_PARAMETERS, MAX_FIXED_MULTIPLY_ADDS = 5e8, 5e11  # for a model that cannot be shrunk
GPU_FACTOR = 5  # of those limits, for each GPU


@dataclass(frozen=True)
class StandIn:
    step: Step  # as the cost model prices it for the pytorch target
    changes: list[str]  # from the plan, in words


def _priced(model: Model, cluster: Cluster, job: Job, assignment: Assignment) -> Step:
    return price(Pricing(model, cluster, job, software_named(PYTORCH.software)), assignment)


def without_kernels(plan: Plan) -> tuple[Plan, list[str]]:
    """A fine-tuning plan less what only a GPU's libraries have, and those things in words. Its layout stays."""
    job = plan.job
    if not job.objective.fine_tunes:
        return plan, []
    plain: dict[str, Any] = {key: Job.model_fields[key].default for key in TRAINER_KEYS}
    plain |= {"adapter": "lora"} if job.adapter == "qlora" else {}
    plain |= {"optimizer": "adamw"} if job.updater.package or job.updater.step_copies else {}
    left_out = [f"job.{key}={getattr(job, key)}" for key, value in plain.items() if getattr(job, key) != value]
    left_out += ["the chunked loss"] * (plan.layout.loss == "chunked")
    changes = {"job": job.model_copy(update=plain), "layout": replace(plan.layout, loss="plain")}
    return plan.model_copy(update=changes), left_out


def _short_batch(layout: Layout, micro_batches: int) -> int:
    """The least batch that accumulates gradients, and has as many micro-batches in flight as the whole one."""
    enough = 2 if layout.pp == 1 else layout.pp + 1 if layout.schedule == "1f1b" else 2 * layout.pp
    return min(micro_batches, enough) * layout.dp * layout.micro_batch


def for_rehearsal(model: Model, cluster: Cluster, job: Job, assignment: Assignment) -> StandIn:
    layout, whole = assignment.layout, job.global_batch or 0
    holds_all = not layout.pipeline(whole).schedule.alternates
    batch = whole if holds_all else _short_batch(layout, layout.micro_batches(whole))
    changes = []
    if batch < whole:
        changes.append(f"{layout.micro_batches(batch)} of the {layout.micro_batches(whole)} micro-batches")
    if job.optimizer != "adamw":
        changes.append(f"AdamW in place of {job.optimizer}")
    if job.compile:
        changes.append("no compilation")
    job = job.model_copy(update={"global_batch": batch, "optimizer": "adamw", "compile": False})
    return StandIn(_priced(model, cluster, job, assignment), changes)


def for_trial(model: Model, job: Job, assignment: Assignment, *, keep_ranks: bool, gpus: int) -> StandIn | None:
    """In fp32, where a wrong gradient stands out from rounding. None if the model is too large and cannot shrink."""
    planned = assignment.layout
    layout = planned if keep_ranks or planned.devices <= MAX_LOCAL_RANKS else _fewer_ranks(planned)
    on_gpus = gpus >= layout.devices
    layout = replace(layout, all_reduce="default", all_gather="default", reduce_scatter="default", in_network="none")
    micro_batches = planned.micro_batches(job.global_batch or 0)
    if layout.virtual_stages > 1 and micro_batches > layout.pp:
        micro_batches -= micro_batches % layout.pp
    batch = micro_batches * layout.dp * layout.micro_batch
    precision = job.precision if layout.cp > 1 and on_gpus else "fp32"  # their flash kernels are 16-bit
    job = job.model_copy(update={"global_batch": batch, "precision": precision, "compile": False})
    changes, scale = [], GPU_FACTOR * layout.devices if on_gpus else 1
    if job.images or (job.audio_seconds and model.media[-1].tokens):
        job = job.model_copy(update={"images": 0, "audio_seconds": 0})
        changes.append("text alone")
    limits = MAX_PARAMETERS * scale, MAX_MULTIPLY_ADDS * scale
    if micro_batches > MAX_MICRO_BATCHES or not _is_within(model, job, layout, *limits):
        layout = replace(layout, micro_batch=min(layout.micro_batch, MAX_MICRO_BATCH))
        batch = _short_batch(layout, micro_batches)
        job = job.model_copy(update={"global_batch": batch, "seq_len": _short_length(model, job, layout)})
        if not _is_within(model, job, layout, *limits):
            if small := shrunken(model, layout.tp, layout.shard_size):
                changes.append(f"a narrow copy of the model, with {small.parameters:,} parameters")
                model = small
            elif not _is_within(model, job, layout, MAX_FIXED_PARAMETERS, MAX_FIXED_MULTIPLY_ADDS * scale):
                return None
        changes.append(f"{batch} {f'sequences of {job.seq_len} tokens' if job.seq_len else 'samples'} a step")
    blocks = _merged(assignment.blocks, layout.chunks)
    layout = replace(layout, split=split_text(blocks, layout))
    cluster = load_cluster("dgx-h100", nodes=layout.devices, devices_per_node=1)  # traffic is the same on any
    step = _priced(model, cluster, job, Assignment(layout, blocks, assignment.strategies))
    return StandIn(step, [*_differences(planned, layout), *changes])


def _is_within(model: Model, job: Job, layout: Layout, parameters: float, multiply_adds: float) -> bool:
    matmuls = (op for layer in model.layers for op in layer.body.ops if op.kind in ("matmul", "conv"))
    work = sum(op.rows.at(job.seq_len or 0) * op.width_in * op.width_out for op in matmuls) * (job.global_batch or 0)
    return model.parameters * layout.devices <= parameters and work * layout.devices <= multiply_adds


def _short_length(model: Model, job: Job, layout: Layout) -> int | None:
    if not job.seq_len or model.fixed_seq_len:
        return job.seq_len
    return min(job.seq_len, SHORT_SEQ_LEN * layout.cp)


def _least_factor(degree: int) -> int:
    return next((factor for factor in range(2, degree + 1) if degree % factor == 0), 1)


def _fewer_ranks(layout: Layout) -> Layout:
    """Each kind of parallelism at its least degree, while there are ranks for it. Shards come before copies."""
    tp, pp, ranks = _least_factor(layout.tp), min(layout.pp, 2), MAX_LOCAL_RANKS
    tp = tp if tp * pp <= ranks else 1
    cp = min(layout.cp, 2, ranks // (tp * pp))
    shards = min(layout.shard_size // gcd(layout.shard_size, layout.cp), 2, ranks // (tp * pp * cp))
    copies = min(layout.replicas // layout.shard_size, 2, ranks // (tp * pp * cp * shards))
    dp, etp, virtual_stages = shards * copies, min(layout.etp, tp), min(layout.virtual_stages, MAX_ROUNDS)
    return replace(layout, dp=dp, tp=tp, etp=etp, pp=pp, cp=cp, shard_size=shards * cp, virtual_stages=virtual_stages)


def _merged(blocks: tuple[int, ...], chunks: int) -> tuple[int, ...]:
    """Neighbouring chunks joined, so that the cuts that remain are the plan's own."""
    ends = [len(blocks) * number // chunks for number in range(chunks + 1)]
    return tuple(sum(blocks[ends[number] : ends[number + 1]]) for number in range(chunks))


def _differences(planned: Layout, layout: Layout) -> Iterator[str]:
    for key in ("dp", "tp", "pp", "cp", "shard_size", "virtual_stages"):
        if getattr(layout, key) != getattr(planned, key):
            yield f"{key}={getattr(layout, key)} for {getattr(planned, key)}"
