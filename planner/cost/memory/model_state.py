"""A layer's weights, gradients and optimizer state on one rank, and the optimizer's step over them."""

from __future__ import annotations

from typing import NamedTuple

from planner.cost.data_parallel.compression import STATE_BYTES
from planner.cost.layer.kinds import Unit, adapter_parameters
from planner.cost.layer.operators import NF4_BYTES
from planner.cost.layer.roofline import Kernels
from planner.cost.network.process_groups import Sharing
from planner.cost.software import Software
from planner.model.graph import Op
from planner.plan.job import Job
from planner.plan.layout import Layout

MOMENT_BYTES = {"adamw": 8, "adamw-8bit": 2.03, "adafactor": 0.01, "sgd": 4, "muon": 4}  # per parameter
UPDATE_BYTES = 28  # moved per parameter beside the moments: the master weight, its gradient, its norm and clipping
NEWTON_SCHULZ_FLOPS = 30  # per parameter and row of a matrix's short side: five rounds of three matmuls
HOST_UPDATE_S = 0.22e-9  # per parameter on one two-socket host (ZeRO-Offload, arXiv 2101.06840, table 4)


class Parameters(NamedTuple):
    """Counts on one rank after tensor and expert splitting, before data-parallel sharding."""

    trained: float
    frozen: float
    frozen_bytes: float
    fp8: float  # of either kind, in fp8 matmuls
    short_side: float  # of the matrices, weighted by their size


class State(NamedTuple):
    weight_bytes: float  # between steps
    gathered_bytes: float  # the whole weights, when they are gathered
    gradient_bytes: float
    optimizer_bytes: float
    host_bytes: float
    update_s: float


def parameters_of(ops: tuple[Op, ...], unit: Unit, job: Job, ways: int, pipelined: bool, ep: int = 1) -> Parameters:
    """A tied weight counts again when a pipeline puts its second use on another stage."""
    total = adapters = matrices = short_side = 0.0
    for op in ops:
        share = 1 / (ep * (1 if op.split == "none" else ways))
        count = (op.parameters + op.tied_parameters * pipelined) * share
        total += count
        adapters += adapter_parameters(op, job.adapter_rank) * share
        if op.kind == "matmul" and unit.role == "block":
            matrices += count
            short_side += count * min(op.width_in, op.width_out / op.parts)
    fp8 = matrices if job.precision == "fp8" else 0
    if unit.training == "trained":
        return Parameters(total, 0, 0, fp8, short_side / total if total else 0)
    packed = matrices if job.adapter == "qlora" else 0
    frozen_bytes = packed * NF4_BYTES + (total - packed) * (4 if job.precision == "fp32" else 2)
    return Parameters(adapters if unit.training == "adapted" else 0, total, frozen_bytes, fp8, job.adapter_rank)


def uses_autocast(software: Software, job: Job, layout: Layout) -> bool:
    """Without FSDP to cast them, the weights stay in fp32."""
    return software.sharding == "fsdp" and layout.zero == 0 and job.precision != "fp32"


def gradient_bytes(software: Software, job: Job, layout: Layout) -> int:
    """Per element, as gradients are reduced."""
    if layout.compression == "bf16" and software.gradient_buffer:  # the buffer itself is narrower
        return 2
    wide = job.precision == "fp32" or job.precision in software.fp32_gradients or uses_autocast(software, job, layout)
    return 4 if wide else 2


def gathers_each_pass(software: Software, layout: Layout) -> bool:
    """FSDP in a pipeline keeps weights gathered for the whole step."""
    return layout.zero == 3 if software.sharding == "zero" else layout.zero >= 1 and layout.pp == 1


def reduces_each_pass(software: Software, layout: Layout) -> bool:
    return layout.zero >= 2 if software.sharding == "zero" else layout.zero >= 1 and layout.pp == 1


def state_of(
    counts: Parameters, sharing: Sharing, kernels: Kernels, software: Software, job: Job, layout: Layout, per_host: int
) -> State:
    shards, element_bytes, trained = sharing.shards.ranks, kernels.element_bytes, counts.trained
    moment_bytes, reduced_bytes = MOMENT_BYTES[job.optimizer], gradient_bytes(software, job, layout)
    whole_bytes = trained * element_bytes + counts.frozen_bytes
    each_pass = gathers_each_pass(software, layout)
    if software.sharding == "fsdp":
        weights, gradients = (4 * trained + counts.frozen_bytes) / shards, 4 * trained / shards
        optimizer = moment_bytes * trained / shards
        if layout.zero and not each_pass:
            weights, gradients = weights + whole_bytes, gradients + reduced_bytes * trained
        elif not layout.zero and layout.pp > 1 and layout.dp > 1:  # FSDP replicates a stage, and keeps its copy
            weights *= 2
    else:
        weights = whole_bytes / (shards if each_pass else 1) + 2 * counts.fp8 * software.transformer_engine
        weights += whole_bytes / sharing.local.ranks if layout.local_weights else 0
        kept_bytes = reduced_bytes + element_bytes * (software.second_gradients and reduced_bytes > element_bytes)
        gradients = kept_bytes * trained / (shards if layout.zero >= 2 else 1)
        widened_bytes = 4 * (element_bytes < 4) + 4 * (reduced_bytes < 4)  # the master weight, and its gradient
        optimizer = (moment_bytes + widened_bytes) * trained / shards
    owned = trained / shards
    optimizer += owned * (STATE_BYTES.get(layout.compression, 0) + STATE_BYTES.get(layout.sync, 0))
    update_s = kernels.stream_s(owned * (UPDATE_BYTES + 2 * moment_bytes) + gradients, 0)
    if job.optimizer == "muon":
        update_s += owned * NEWTON_SCHULZ_FLOPS * counts.short_side / kernels.flops_per_s
    host = 0.0
    if layout.offload in ("optimizer", "parameters"):
        host, optimizer = owned * (moment_bytes + 8), 0
        gradients = 0 if reduces_each_pass(software, layout) else gradients
        copied_s = (
            owned * (reduced_bytes + element_bytes) / (kernels.device.host_gb_s * 1e9 * kernels.constants.host_link)
        )
        update_s = copied_s + owned * per_host * HOST_UPDATE_S
        if layout.offload == "parameters" and each_pass:
            host, weights = host + (whole_bytes if software.sharding == "zero" else counts.frozen_bytes) / shards, 0
    return State(weights, whole_bytes if each_pass else 0, gradients, optimizer, host, update_s)
