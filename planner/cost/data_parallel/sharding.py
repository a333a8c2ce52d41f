"""What sharding a layer's state over the replicas adds to each of its passes, and what it leaves on the device."""

from __future__ import annotations

from typing import NamedTuple

from planner.cost.data_parallel import zeropp
from planner.cost.layer.layer_types import LayerType
from planner.cost.memory.model_state import (
    Sharding,
    gathers_each_pass,
    gradient_bytes,
    reduces_each_pass,
    spared_gather_bytes,
)
from planner.cost.network.process_groups import Call, Group, Placement
from planner.cost.workload import Workload, cached
from planner.plan.lossy import PERIODIC

WIDENING_COPIES = 1.75  # ZeRO++ reads a gathered weight in 8 bits and writes it in 16: 3 more bytes to the copy's 4
CAST_STREAMS = 1.5  # an fp32 shard is read, and written at half its size


class Sharded(NamedTuple):
    """Per micro-batch, whatever its size."""

    gather_s: float  # before the forward pass
    late_s: float  # beside the backward pass: the second gather and the reduction
    reduce_s: float
    forward_copy_s: float  # out of the gather's buffer
    backward_copy_s: float
    forward_host_s: float
    backward_host_s: float
    forward_host_bytes: float  # over the link to the host
    backward_host_bytes: float
    resident_bytes: float
    working_bytes: float
    late_gradient_bytes: float  # gradients that, in a step of one micro-batch, appear only as activations are freed
    calls: tuple[Call, ...]


class _Calls(NamedTuple):
    gather: list[Call]  # for the forward pass
    regather: list[Call]  # for the backward pass
    reduce: list[Call]


@cached
def sharded(
    workload: Workload, layer_type: LayerType, placement: Placement, sharding: Sharding, frees: bool
) -> Sharded:
    """The cost of sharding one layer. `frees` is whether gathered weights are freed after the forward pass."""
    software = workload.software
    kernels = workload.kernels(placement)
    state = workload.state(layer_type, placement, sharding)
    owned = workload.parameters(layer_type, sharding.split)
    has_backward = layer_type.training != "frozen"
    is_embedding_freed = layer_type.role == "input" and software.regathers_embedding and not workload.model.tied
    regathers = (
        frees and has_backward and (layer_type.role == "block" or software.sharding == "zero" or is_embedding_freed)
    )
    calls = _calls(workload, layer_type, placement, sharding, regathers)
    # A whole gradient in the type that it is computed in, and its copy in the type that it is reduced in.
    whole_gradient_bytes = owned.trained * (workload.element_bytes + gradient_bytes(software, workload.job, sharding))

    gather_copy_s = kernels.stream_s(2 * state.gathered_bytes, kernels=0)
    reduce_copy_s = 0.0
    if sharding.compression == "zero++":  # gradients are quantised twice and summed
        reduce_copy_s = gather_copy_s
        gather_copy_s *= WIDENING_COPIES
    if state.gathered_bytes and software.sharding == "fsdp":  # shards are cast to be gathered; gradients are packed
        gather_copy_s += kernels.stream_s(CAST_STREAMS * state.gradient_bytes, kernels=0)
        reduce_copy_s += kernels.stream_s(whole_gradient_bytes + 3 * state.gradient_bytes, kernels=0)

    forward_host_bytes = backward_host_bytes = 0.0
    if sharding.offloads_optimizer and reduces_each_pass(software, sharding):
        if sharding.offload == "parameters":
            forward_host_bytes = state.gathered_bytes / placement.dense.shards.ranks
        gradients = owned.dense.trained / placement.dense.shards.ranks
        gradients += owned.routed.trained / placement.routed.shards.ranks
        backward_host_bytes = forward_host_bytes * regathers + 4 * gradients

    working_bytes = 0.0
    if state.gathered_bytes:  # this layer's weights and the next one's
        working_bytes = state.gathered_bytes * (1 + regathers) + whole_gradient_bytes
    is_freed = regathers or (frees and not has_backward)
    kept_bytes = 0 if is_freed else state.gathered_bytes
    hooks_s = workload.constants.sharding_launch_s * workload.calibration.host_scale
    reduce_s = sum([call.time_s for call in calls.reduce])
    return Sharded(
        gather_s=sum([call.time_s for call in calls.gather]),
        late_s=sum([call.time_s for call in calls.regather]) + reduce_s,
        reduce_s=reduce_s,
        forward_copy_s=gather_copy_s,
        backward_copy_s=gather_copy_s * regathers + reduce_copy_s,
        forward_host_s=hooks_s * bool(state.gathered_bytes),
        backward_host_s=hooks_s * (bool(calls.reduce) + bool(calls.regather)),
        forward_host_bytes=forward_host_bytes,
        backward_host_bytes=backward_host_bytes,
        resident_bytes=state.lasting_bytes + kept_bytes,
        working_bytes=working_bytes,
        late_gradient_bytes=state.gradient_bytes if sharding.zero and not software.gradient_buffer else 0,
        calls=(*calls.gather, *calls.regather, *calls.reduce),
    )


def _calls(
    workload: Workload, layer_type: LayerType, placement: Placement, sharding: Sharding, regathers: bool
) -> _Calls:
    """The collectives of one micro-batch."""
    software = workload.software
    owned = workload.parameters(layer_type, sharding.split)
    algorithm = sharding.algorithms.all_gather
    if sharding.compression == "zero++":
        dense = placement.dense
        second_group = dense.local if sharding.local_weights else dense.shards
        return _Calls(
            gather=zeropp.gathers(dense.shards, owned.trained, algorithm),
            regather=zeropp.gathers(second_group, owned.trained, algorithm) * regathers,
            reduce=zeropp.reductions(workload, layer_type, placement, sharding),
        )
    calls = _Calls([], [], [])
    if not reduces_each_pass(software, sharding):
        return calls
    if workload.companions and gathers_each_pass(software, sharding):  # the second forward pass gathers too
        own_bytes = workload.companion_bytes(layer_type, sharding.zero)
        size_bytes = own_bytes * workload.shards_companion(sharding.zero)
        if not own_bytes and sharding.zero == 3:
            size_bytes = owned.dense.frozen_bytes + owned.routed.frozen_bytes
        if size_bytes:
            calls.gather.append(Call("weights", "all_gather", placement.dense.shards, size_bytes, algorithm))
    for counts, sharing in zip(owned, (placement.dense, placement.routed), strict=True):
        whole_bytes = counts.trained * workload.element_bytes + counts.frozen_bytes
        whole_bytes -= spared_gather_bytes(counts, software, workload.job, sharding)
        if whole_bytes and gathers_each_pass(software, sharding):
            calls.gather.append(Call("weights", "all_gather", sharing.shards, whole_bytes, algorithm))
            if regathers:
                group = sharing.local if sharding.local_weights else sharing.shards
                calls.regather.append(Call("weights", "all_gather", group, whole_bytes, algorithm))
            if layer_type.has_loss and sharding.chunked_loss:
                calls.regather.extend(calls.gather[-1:] * software.chunked_head_gathers)
        if counts.trained:
            size_bytes = counts.trained * gradient_bytes(software, workload.job, sharding)
            calls.reduce.append(shards_reduction(workload, sharding, sharing.shards, size_bytes))
            sums_copies = software.sharding == "fsdp" and not software.defers_copies_reduction
            if sums_copies and sharing.copies.ranks > 1 and sharding.sync not in PERIODIC:
                calls.reduce.append(copies_reduction(sharding, sharing.copies, size_bytes / sharing.shards.ranks))
    return calls


def shards_reduction(workload: Workload, sharding: Sharding, group: Group, size_bytes: float) -> Call:
    """The call that sums gradients over the ranks that share one copy of the state."""
    scatters = workload.software.scatters_gradients and not workload.job.updater.updates_whole_matrices
    op = "reduce_scatter" if scatters or sharding.zero == 3 or workload.software.sharding == "fsdp" else "all_reduce"
    algorithm = "in-network" if sharding.in_network in ("shards", "both") else sharding.algorithms.for_op(op)
    return Call("gradients", op, group, size_bytes, algorithm)


def copies_reduction(sharding: Sharding, group: Group, size_bytes: float) -> Call:
    """The call that sums a shard of the gradients over the copies of the state."""
    algorithm = "in-network" if sharding.in_network in ("replicas", "both") else sharding.algorithms.all_reduce
    return Call("gradients", "all_reduce", group, size_bytes, algorithm)
