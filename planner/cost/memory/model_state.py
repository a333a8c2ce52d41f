"""A layer's weights, gradients and optimizer state on one rank, and the optimizer's step over them."""

from __future__ import annotations

from typing import NamedTuple

from planner.cost.data_parallel.compression import STATE_BYTES
from planner.cost.layer.layer_types import LayerType
from planner.cost.layer.operators.matmul import NF4_BYTES, adapter_parameters
from planner.cost.layer.roofline import Kernels
from planner.cost.network.process_groups import Algorithms, Sharing
from planner.cost.software import Software
from planner.model.graph import Op
from planner.plan.job import Job
from planner.plan.layout import Layout

MOMENT_BYTES = {"adamw": 8, "adamw-8bit": 2.03, "adafactor": 0.01, "sgd": 4, "muon": 4}  # per parameter
UPDATE_BYTES = 28  # moved per parameter beside the moments: the master weight, its gradient, its norm and clipping
NEWTON_SCHULZ_FLOPS = 30  # per parameter and row of a matrix's short side: five rounds of three matmuls
HOST_UPDATE_S = 0.22e-9  # per parameter on one two-socket host (ZeRO-Offload, arXiv 2101.06840, table 4)


class WeightSplit(NamedTuple):
    """The keys of a layout that decide which of a layer's weights a rank works with."""

    tp: int
    ep: int
    etp: int
    pipelined: bool

    @classmethod
    def of(cls, layout: Layout) -> WeightSplit:
        return cls(layout.tp, layout.ep, layout.etp, layout.pp > 1)


class Sharding(NamedTuple):
    """The keys of a layout that decide how the replicas hold and exchange a layer's state."""

    split: WeightSplit
    replicated: bool
    zero: int
    local_weights: bool
    offload: str
    compression: str
    sync: str
    in_network: str
    algorithms: Algorithms
    chunked_loss: bool

    @classmethod
    def of(cls, layout: Layout) -> Sharding:
        return cls(
            WeightSplit.of(layout),
            layout.replicas > 1,
            layout.zero,
            layout.local_weights,
            layout.offload,
            layout.compression,
            layout.sync,
            layout.in_network,
            Algorithms.of(layout),
            layout.loss == "chunked",
        )

    @property
    def tp(self) -> int:
        return self.split.tp

    @property
    def offloads_optimizer(self) -> bool:
        return self.offload in ("optimizer", "parameters")


class Parameters(NamedTuple):
    """Counts on one rank after tensor and expert splitting, before data-parallel sharding."""

    trained: float
    frozen: float
    frozen_bytes: float
    quantised: float  # of either kind, in matmuls that narrow their operands
    short_side: float  # of the matrices, weighted by their size


class LayerParameters(NamedTuple):
    dense: Parameters
    routed: Parameters

    @property
    def trained(self) -> float:
        return self.dense.trained + self.routed.trained


class State(NamedTuple):
    weight_bytes: float  # between steps
    gathered_bytes: float  # the whole weights, when they are gathered
    gradient_bytes: float
    optimizer_bytes: float
    host_bytes: float
    update_s: float


class _Held(NamedTuple):
    weight_bytes: float
    gradient_bytes: float
    optimizer_bytes: float


def parameters_of(
    ops: tuple[Op, ...], layer_type: LayerType, job: Job, ways: int, pipelined: bool, ep: int = 1
) -> Parameters:
    """One rank's share of these operators' parameters. A pipeline holds a tied weight again where it is used again."""
    total = adapters = matrices = short_side = 0.0
    for op in ops:
        share = 1 / (ep * (1 if op.split == "none" else ways))
        count = (op.parameters + op.tied_parameters * pipelined) * share
        total += count
        adapters += adapter_parameters(op, job.adapter_rank) * share
        if op.kind == "matmul" and layer_type.role == "block":
            matrices += count
            short_side += count * min(op.width_in, op.width_out / op.parts)
    quantised = matrices if job.arithmetic.quantisation else 0
    if layer_type.training == "trained":
        return Parameters(total, 0, 0, quantised, short_side / total if total else 0)
    packed = matrices if job.adapter == "qlora" else 0
    frozen_bytes = packed * NF4_BYTES + (total - packed) * job.arithmetic.element_bytes
    trained = adapters if layer_type.training == "adapted" else 0
    return Parameters(trained, total, frozen_bytes, quantised, job.adapter_rank)


def is_under_fsdp(software: Software, zero: int) -> bool:
    return software.sharding == "fsdp" and (zero > 0 or software.always_fsdp)


def uses_autocast(software: Software, job: Job, zero: int) -> bool:
    """Whether the weights stay in fp32, as they do without FSDP to cast them."""
    return software.sharding == "fsdp" and not is_under_fsdp(software, zero) and job.arithmetic.is_mixed


def gradient_bytes(software: Software, job: Job, keys: Layout | Sharding) -> int:
    """The bytes of one element of the gradients, as they are reduced."""
    if keys.compression == "bf16" and software.gradient_buffer:  # the buffer itself is narrower
        return 2
    if software.tp_reduces_fp32 and keys.tp > 1:
        return 4
    return 4 if software.keeps_fp32_gradients(job) or uses_autocast(software, job, keys.zero) else 2


def gathers_each_pass(software: Software, sharding: Sharding) -> bool:
    """Whether weights are gathered for every micro-batch. FSDP in a pipeline keeps them for the whole step."""
    if software.sharding == "zero":
        return sharding.zero == 3
    return is_under_fsdp(software, sharding.zero) and not sharding.split.pipelined


def reduces_each_pass(software: Software, sharding: Sharding) -> bool:
    """Whether gradients are reduced after every micro-batch."""
    return sharding.zero >= 2 if software.sharding == "zero" else gathers_each_pass(software, sharding)


def state_of(
    counts: Parameters,
    sharing: Sharing,
    kernels: Kernels,
    software: Software,
    job: Job,
    sharding: Sharding,
    ranks_per_host: int,
) -> State:
    """What one rank holds of these parameters, and the time of its optimizer step."""
    shards = sharing.shards.ranks
    owned = counts.trained / shards
    moment_bytes = MOMENT_BYTES[job.optimizer]
    whole_bytes = counts.trained * kernels.element_bytes + counts.frozen_bytes
    each_pass = gathers_each_pass(software, sharding)
    held = (_under_fsdp if software.sharding == "fsdp" else _under_zero)(counts, sharing, software, job, sharding)
    lossy_bytes = owned * (STATE_BYTES.get(sharding.compression, 0) + STATE_BYTES.get(sharding.sync, 0))
    update_s = kernels.stream_s(owned * (UPDATE_BYTES + 2 * moment_bytes) + held.gradient_bytes, kernels=0)
    if job.optimizer == "muon":
        update_s += owned * NEWTON_SCHULZ_FLOPS * counts.short_side / kernels.flops_per_s
    state = State(
        weight_bytes=held.weight_bytes,
        gathered_bytes=whole_bytes if each_pass else 0,
        gradient_bytes=held.gradient_bytes,
        optimizer_bytes=held.optimizer_bytes + lossy_bytes,
        host_bytes=0,
        update_s=update_s,
    )
    if not sharding.offloads_optimizer:
        return state

    copied_bytes = owned * (gradient_bytes(software, job, sharding) + kernels.element_bytes)
    state = state._replace(
        gradient_bytes=0 if reduces_each_pass(software, sharding) else held.gradient_bytes,
        optimizer_bytes=0,
        host_bytes=owned * (moment_bytes + 8),  # with the master weight and its gradient
        update_s=copied_bytes / kernels.host_bytes_per_s + owned * ranks_per_host * HOST_UPDATE_S,
    )
    if sharding.offload != "parameters" or not each_pass:
        return state
    moved_bytes = whole_bytes if software.sharding == "zero" else counts.frozen_bytes  # FSDP's are its master weights
    return state._replace(weight_bytes=0, host_bytes=state.host_bytes + moved_bytes / shards)


def _under_fsdp(counts: Parameters, sharing: Sharing, software: Software, job: Job, sharding: Sharding) -> _Held:
    """The weights are fp32 shards, which are cast when they are gathered."""
    shards = sharing.shards.ranks
    weight_bytes = (4 * counts.trained + counts.frozen_bytes) / shards
    gradients = 4 * counts.trained / shards
    if is_under_fsdp(software, sharding.zero) and not gathers_each_pass(software, sharding):
        weight_bytes += counts.trained * job.arithmetic.element_bytes + counts.frozen_bytes
        gradients += counts.trained * gradient_bytes(software, job, sharding)
    elif not sharding.zero and sharding.split.pipelined and sharding.replicated:
        weight_bytes *= 2  # FSDP replicates a stage, and keeps its copy
    return _Held(weight_bytes, gradients, MOMENT_BYTES[job.optimizer] * counts.trained / shards)


def _under_zero(counts: Parameters, sharing: Sharing, software: Software, job: Job, sharding: Sharding) -> _Held:
    """The weights are held in the type that they are used in, and the optimizer has a master copy."""
    shards = sharing.shards.ranks
    element_bytes = job.arithmetic.element_bytes
    whole_bytes = counts.trained * element_bytes + counts.frozen_bytes
    weight_bytes = whole_bytes / (shards if gathers_each_pass(software, sharding) else 1)
    if software.transformer_engine:  # it keeps each narrowed weight, plain and transposed
        weight_bytes += 2 * counts.quantised
    if sharding.local_weights:
        weight_bytes += whole_bytes / sharing.local.ranks

    reduced_bytes = gradient_bytes(software, job, sharding)
    kept_bytes = reduced_bytes + element_bytes * (software.second_gradients and reduced_bytes > element_bytes)
    gradients = kept_bytes * counts.trained / (shards if sharding.zero >= 2 else 1)
    widened_bytes = 4 * (element_bytes < 4) + 4 * (reduced_bytes < 4)  # the master weight, and its gradient
    return _Held(weight_bytes, gradients, (MOMENT_BYTES[job.optimizer] + widened_bytes) * counts.trained / shards)
