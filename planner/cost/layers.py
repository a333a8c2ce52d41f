"""The price of one layer under one strategy. A stage's time and memory are sums of these, and so is the ILP."""

from __future__ import annotations

from math import log, sqrt
from typing import NamedTuple

from planner.cost.pricing import Pricing
from planner.cost.sites import Call, Group, Site, algorithm_for
from planner.cost.state import gathers_each_pass, gradient_bytes, reduces_each_pass
from planner.cost.units import Unit
from planner.cost.work import Transfer, Work
from planner.plan.layout import Layout, Strategy

CAUSES = ("compute", "recompute", "host", "tensor", "context", "expert", "weights", "gradients", "offload")
SHARDING_LAUNCHES = 4  # a gather or a reduction of shards costs the host as much as so many collectives: hooks, copies


class Exposed(NamedTuple):
    """What one pass waits for on the network, and the calls behind it."""

    tensor_s: float = 0
    context_s: float = 0
    expert_s: float = 0
    network_s: float = 0  # of these calls' whole time, the part between nodes
    calls: tuple[Call, ...] = ()


class LayerCost(NamedTuple):
    forward_s: float
    backward_s: float
    deferrable_s: float  # of the backward pass: weight gradients that a zero-bubble schedule may put off
    held_bytes: float  # per micro-batch in flight
    resident_bytes: float  # whatever is in flight
    working_bytes: float  # only while this layer runs
    host_held_bytes: float
    causes_s: tuple[float, ...]  # of both passes, in the order of CAUSES
    network_s: float
    calls: tuple[Call, ...]

    @property
    def time_s(self) -> float:
        return self.forward_s + self.backward_s


def overlapped_s(transfer_s: float, cover_s: float, contention: float) -> float:
    """What a transfer adds to the compute that it runs beside: its overhang, and the slowing of that compute."""
    return max(0, transfer_s - cover_s) + contention * min(transfer_s, cover_s)


def contention_of(pricing: Pricing, group: Group) -> float:
    return min(1, pricing.constants.contention * group.sm_share)


def layer_cost(pricing: Pricing, unit: Unit, site: Site, layout: Layout, strategy: Strategy) -> LayerCost:
    work, state = pricing.work(unit, site.device, layout), pricing.state(unit, site, layout)
    forward, backward = _model_parallel(pricing, work, site, layout)
    trains = unit.training != "frozen"
    recompute = strategy.recompute if trains and unit.role == "block" else "none"
    redo_s, redo_launches, held_bytes = 0.0, 0.0, work.saved_bytes
    if recompute != "none":
        redo_s, redo_launches, held_bytes = work.full if recompute == "full" else work.selective
        held_bytes = min(held_bytes, work.saved_bytes)
    again = forward if recompute == "full" else Exposed()
    working_bytes = work.working_bytes + work.saved_bytes - held_bytes
    forward_s = work.forward_s + forward.tensor_s + forward.context_s + forward.expert_s
    backward_s = work.backward_s + redo_s + sum(backward[:3]) + sum(again[:3])

    reshard = strategy.reshard and trains and (unit.role == "block" or pricing.software.sharding == "zero")
    gather, regather, reduce = _sharding_calls(pricing, unit, site, layout, reshard)
    gather_s, regather_s, reduce_s = (sum([call.time_s for call in calls]) for calls in (gather, regather, reduce))
    contention = contention_of(pricing, site.dense.shards)
    copy_s = pricing.kernels(site.device).stream_s(2 * state.gathered_bytes, 0)  # out of the gather's buffer
    weights_s = overlapped_s(gather_s, forward_s, contention) + copy_s
    cover_s = backward_s if layout.overlap_grads else 0
    behind_s = overlapped_s(regather_s + reduce_s, cover_s, contention) + copy_s * reshard
    gradients_s = behind_s * reduce_s / (regather_s + reduce_s) if reduce_s else 0

    out_bytes = back_bytes = host_held_bytes = 0.0
    if strategy.offload:
        out_bytes = back_bytes = host_held_bytes = held_bytes
        working_bytes, held_bytes = working_bytes + 2 * held_bytes, 0
    if layout.offload in ("optimizer", "parameters") and reduces_each_pass(pricing.software, layout):
        shard_bytes = state.gathered_bytes / site.dense.shards.ranks * (layout.offload == "parameters")
        owned = pricing.parameters(unit, layout)
        gradients = owned[0].trained / site.dense.shards.ranks + owned[1].trained / site.routed.shards.ranks
        out_bytes, back_bytes = out_bytes + shard_bytes, back_bytes + shard_bytes * reshard + 4 * gradients
    host_link = site.device.host_gb_s * 1e9
    out_s, back_s = max(0, out_bytes / host_link - forward_s), max(0, back_bytes / host_link - backward_s)

    forward_s += weights_s + out_s
    backward_s += behind_s + back_s
    launch_s = pricing.launch_s(layout)
    call_s = pricing.constants.collective_launch_s * pricing.cluster.calibration.host_scale
    forward_calls = len(forward.calls) + SHARDING_LAUNCHES * bool(state.gathered_bytes)
    backward_calls = len(backward.calls) + len(again.calls) + SHARDING_LAUNCHES * (bool(reduce) + bool(regather))
    paced_forward_s = _paced_s(forward_s, work.forward_launches * launch_s + forward_calls * call_s)
    paced_backward_s = _paced_s(
        backward_s, (work.backward_launches + redo_launches) * launch_s + backward_calls * call_s
    )

    if state.gathered_bytes:  # this layer's and the next one's weights, and its whole gradient with the reduced copy
        trained = sum(counts.trained for counts in pricing.parameters(unit, layout))
        reduced_bytes = gradient_bytes(pricing.software, pricing.job, layout)
        working_bytes += state.gathered_bytes * (1 + reshard) + trained * (pricing.element_bytes + reduced_bytes)
    resident_bytes = state.weight_bytes + state.gradient_bytes + state.optimizer_bytes
    resident_bytes += 0 if reshard or (strategy.reshard and not trains) else state.gathered_bytes
    if not pricing.software.gradient_buffer and layout.zero and layout.micro_batches(pricing.global_batch) == 1:
        held_bytes = max(0, held_bytes - state.gradient_bytes)  # a gradient is born as its activations are freed
    return LayerCost(
        paced_forward_s,
        paced_backward_s,
        work.weight_s if recompute == "none" else 0,
        held_bytes,
        resident_bytes,
        working_bytes,
        host_held_bytes,
        (
            work.forward_s + work.backward_s,
            redo_s,
            paced_forward_s - forward_s + paced_backward_s - backward_s,
            forward.tensor_s + backward.tensor_s + again.tensor_s,
            forward.context_s + backward.context_s + again.context_s,
            forward.expert_s + backward.expert_s + again.expert_s,
            weights_s + behind_s - gradients_s,
            gradients_s,
            out_s + back_s,
        ),
        forward.network_s + backward.network_s + again.network_s,
        (*forward.calls, *backward.calls, *again.calls, *gather, *regather, *reduce),
    )


def _paced_s(device_s: float, host_s: float) -> float:
    """The slower of the device and the host that feeds it, rounded off: long and short kernels alternate."""
    return float((device_s**4 + host_s**4) ** 0.25)


def _model_parallel(pricing: Pricing, work: Work, site: Site, layout: Layout) -> tuple[Exposed, Exposed]:
    """The forward and the backward pass's waits for tensor, context and expert traffic."""
    key = (
        id(work), *site[1:5], layout.overlap_tp, layout.overlap_experts, layout.dispatcher,
        layout.all_reduce, layout.all_gather, layout.reduce_scatter,
    )  # fmt: skip
    if key not in pricing.memo:
        pricing.memo[key] = tuple(_exposed(pricing, work, site, layout, forward) for forward in (True, False))
    return pricing.memo[key]  # type: ignore[no-any-return]


def _exposed(pricing: Pricing, work: Work, site: Site, layout: Layout, forward: bool) -> Exposed:
    constants, compute_s = pricing.constants, work.forward_s if forward else work.backward_s
    waits_s = {"tensor": 0.0, "context": 0.0, "expert": 0.0}
    calls, network_s, blocking = [], 0.0, {}
    for transfer in work.transfers:
        if transfer.forward != forward:
            continue
        traffic, group = transfer.axis.removesuffix("_tensor"), getattr(site, transfer.axis)
        size_bytes = transfer.size_bytes * _deduplicated(transfer, group, layout)
        call = Call(traffic, transfer.op, group, size_bytes, algorithm_for(layout, transfer.op), transfer.times)
        time_s, contention = call.time_s, contention_of(pricing, group)
        wait_s = overlapped_s(time_s, transfer.cover_s * transfer.times, contention)
        if layout.overlap_tp and transfer.matmul_s:
            wait_s = min(wait_s, overlapped_s(time_s, transfer.matmul_s, constants.tp_overlap_loss))
        waits_s[traffic] += wait_s
        blocking[traffic] = group
        network_s += time_s * group.span.crosses_network
        calls.append(call)
    if layout.overlap_experts and "expert" in blocking:  # under the compute of another micro-batch
        waits_s["expert"] = overlapped_s(waits_s["expert"], compute_s, constants.tp_overlap_loss)
    for traffic, group in blocking.items():
        waits_s[traffic] += constants.rendezvous * sqrt(2 * log(group.ranks)) * compute_s
    return Exposed(waits_s["tensor"], waits_s["context"], waits_s["expert"], network_s, tuple(calls))


def _deduplicated(transfer: Transfer, group: Group, layout: Layout) -> float:
    """DeepEP sends a token once to each node, or within one domain to each rank, that holds any of its experts."""
    if transfer.axis != "expert" or layout.dispatcher != "deepep":
        return 1
    places = group.span.nodes if group.span.crosses_network else group.ranks
    return float(min(1, places * (1 - (1 - 1 / places) ** transfer.fan_out) / transfer.fan_out))


def _sharding_calls(
    pricing: Pricing, unit: Unit, site: Site, layout: Layout, reshard: bool
) -> tuple[list[Call], list[Call], list[Call]]:
    """Per micro-batch: the gather for the forward pass, that for the backward pass, and the gradients' reduction."""
    gather, regather, reduce = [], [], []
    software = pricing.software
    if reduces_each_pass(software, layout):
        reduced_bytes = gradient_bytes(software, pricing.job, layout)
        for counts, sharing in zip(pricing.parameters(unit, layout), (site.dense, site.routed), strict=True):
            whole_bytes = counts.trained * pricing.element_bytes + counts.frozen_bytes
            whole_bytes -= counts.fp8 if counts.trained else 0  # fp8 weights are cast before they are gathered
            if whole_bytes and gathers_each_pass(software, layout):
                gather.append(Call("weights", "all_gather", sharing.shards, whole_bytes, layout.all_gather))
                if reshard:
                    group = sharing.local if layout.local_weights else sharing.shards
                    regather.append(Call("weights", "all_gather", group, whole_bytes, layout.all_gather))
            if counts.trained:
                size_bytes = counts.trained * reduced_bytes
                reduce.append(shards_reduction(pricing, layout, sharing.shards, size_bytes))
                if software.sharding == "fsdp" and sharing.copies.ranks > 1:
                    reduce.append(copies_reduction(layout, sharing.copies, size_bytes / sharing.shards.ranks))
    return gather, regather, reduce


def shards_reduction(pricing: Pricing, layout: Layout, group: Group, size_bytes: float) -> Call:
    op = "reduce_scatter" if pricing.software.scatters_gradients or layout.zero == 3 else "all_reduce"
    algorithm = "in-network" if layout.in_network in ("shards", "both") else algorithm_for(layout, op)
    return Call("gradients", op, group, size_bytes, algorithm)


def copies_reduction(layout: Layout, group: Group, size_bytes: float) -> Call:
    algorithm = "in-network" if layout.in_network in ("replicas", "both") else layout.all_reduce
    return Call("gradients", "all_reduce", group, size_bytes, algorithm)
