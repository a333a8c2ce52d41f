"""The price of one layer under one strategy. A stage's time and memory are sums of these, and so is the ILP."""

from __future__ import annotations

from math import log, sqrt
from typing import NamedTuple

from planner.cost.data_parallel.sharding import sharded
from planner.cost.layer.kinds import Unit
from planner.cost.layer.work import Transfer, Work
from planner.cost.network.nccl_links import PCIE
from planner.cost.network.process_groups import Call, Group, Site, algorithm_for
from planner.cost.pricing import Pricing
from planner.plan.layout import Layout, Recompute, Strategy

CAUSES = ("compute", "recompute", "host", "tensor", "context", "expert", "weights", "gradients", "offload")


class Exposed(NamedTuple):
    """What one pass waits for on the network, and the calls behind it."""

    tensor_s: float = 0
    context_s: float = 0
    expert_s: float = 0
    network_s: float = 0  # of these calls' whole time, the part between nodes
    calls: tuple[Call, ...] = ()


NOT_EXPOSED = Exposed()


class Passes(NamedTuple):
    """A layer's kernels with the model-parallel traffic that they wait for: all that sharding does not change."""

    forward_s: float
    backward_s: float
    forward_host_s: float
    backward_host_s: float
    deferrable_s: float
    held_bytes: float
    working_bytes: float
    compute_s: float
    redo_s: float
    forward: Exposed
    backward: Exposed
    again: Exposed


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
    passes = passes_of(pricing, unit, site, layout, strategy.recompute)
    shards = sharded(pricing, unit, site, layout, strategy.reshard)
    forward, backward, again = passes.forward, passes.backward, passes.again
    held_bytes, working_bytes = passes.held_bytes, passes.working_bytes + shards.working_bytes
    if unit.has_loss:  # its peak has passed before the head's gradient is made
        working_bytes = max(passes.working_bytes, shards.working_bytes)

    contention = contention_of(pricing, site.dense.shards)
    weights_s = overlapped_s(shards.gather_s, passes.forward_s, contention) + shards.forward_copy_s
    cover_s, late_s = passes.backward_s if layout.overlap_grads else 0, shards.regather_s + shards.reduce_s
    behind_s = overlapped_s(late_s, cover_s, contention) + shards.backward_copy_s
    gradients_s = behind_s * shards.reduce_s / late_s if shards.reduce_s else 0

    host_held_bytes = held_bytes if strategy.offload else 0.0
    held_bytes, working_bytes = held_bytes - host_held_bytes, working_bytes + 2 * host_held_bytes
    host_link = site.device.host_gb_s * 1e9 * pricing.constants.host_link
    out_s = back_s = 0.0
    if layout.offload != "none":
        shares_bus = site.dense.shards.span.intra in PCIE  # the copies then queue behind the gathers and reductions
        out_s = (host_held_bytes + shards.forward_host_bytes) / host_link + shards.gather_s * shares_bus
        back_s = (host_held_bytes + shards.backward_host_bytes) / host_link + late_s * shares_bus
        out_s = max(0, out_s - passes.forward_s - weights_s * shares_bus)
        back_s = max(0, back_s - passes.backward_s - behind_s * shares_bus)

    forward_s, backward_s = passes.forward_s + weights_s + out_s, passes.backward_s + behind_s + back_s
    paced_forward_s = paced_s(forward_s, passes.forward_host_s + shards.forward_host_s)
    paced_backward_s = paced_s(backward_s, passes.backward_host_s + shards.backward_host_s)
    if layout.micro_batches(pricing.global_batch) == 1:
        held_bytes = max(0, held_bytes - shards.unborn_bytes)
    return LayerCost(
        paced_forward_s,
        paced_backward_s,
        passes.deferrable_s,
        held_bytes,
        shards.resident_bytes,
        working_bytes,
        host_held_bytes,
        (
            passes.compute_s,
            passes.redo_s,
            paced_forward_s - forward_s + paced_backward_s - backward_s,
            forward.tensor_s + backward.tensor_s + again.tensor_s,
            forward.context_s + backward.context_s + again.context_s,
            forward.expert_s + backward.expert_s + again.expert_s,
            weights_s + behind_s - gradients_s,
            gradients_s,
            out_s + back_s,
        ),
        forward.network_s + backward.network_s + again.network_s,
        (*forward.calls, *backward.calls, *again.calls, *shards.calls),
    )


def passes_of(pricing: Pricing, unit: Unit, site: Site, layout: Layout, recompute: Recompute) -> Passes:
    work = pricing.work(unit, site.device, layout)
    if unit.training == "frozen" or unit.role != "block":
        recompute = "none"
    key = (
        id(work), site.tensor, site.context, site.expert, site.expert_tensor, layout.overlap_tp,
        layout.overlap_experts, layout.dispatcher, layout.all_reduce, layout.all_gather, layout.reduce_scatter,
    )  # fmt: skip
    if (known := pricing.memo.get(key)) is None:
        known = pricing.memo[key] = {way: _exposed(pricing, work, site, layout, way) for way in (True, False)}
    if recompute not in known:
        again = known[True] if recompute == "full" else NOT_EXPOSED
        if recompute == "full" and not all(each.redone for each in work.transfers):
            redone = work._replace(transfers=tuple(each for each in work.transfers if each.redone))
            again = _exposed(pricing, redone, site, layout, True)
        known[recompute] = _passes(pricing, work, layout, recompute, known[True], known[False], again)
    passes: Passes = known[recompute]
    return passes


def _passes(
    pricing: Pricing,
    work: Work,
    layout: Layout,
    recompute: Recompute,
    forward: Exposed,
    backward: Exposed,
    again: Exposed,
) -> Passes:
    redo_s, redo_launches, held_bytes = 0.0, 0.0, work.saved_bytes
    if recompute != "none":
        redo_s, redo_launches, held_bytes = work.full if recompute == "full" else work.selective
        held_bytes = min(held_bytes, work.saved_bytes)
    # PyTorch's checkpointing runs a hook for every saved tensor, in the forward pass and when it is repeated.
    hooks = (pricing.constants.recorded_launches - 1) * pricing.software.early_stop * (recompute != "none")
    hook_s = hooks * pricing.constants.launch_s
    if (
        hooks and recompute == "selective" and not pricing.job.compile
    ):  # its policy dispatches in Python, as DTensor does
        hook_s += pricing.constants.dtensor_launch_s
    hooks_s = hook_s * work.forward_launches * pricing.cluster.calibration.host_scale
    launch_s, call_s = pricing.launch_s(layout), pricing.collective_launch_s
    return Passes(
        work.forward_s + sum(forward[:3]),
        work.backward_s + redo_s + sum(backward[:3]) + sum(again[:3]),
        work.forward_launches * launch_s + len(forward.calls) * call_s + hooks_s,
        (work.backward_launches + redo_launches) * launch_s
        + (len(backward.calls) + len(again.calls)) * call_s
        + hooks_s,
        work.weight_s if recompute == "none" else 0,
        held_bytes,
        work.working_bytes + work.saved_bytes - held_bytes,
        work.forward_s + work.backward_s,
        redo_s,
        forward,
        backward,
        again,
    )


def paced_s(device_s: float, host_s: float) -> float:
    """The slower of the device and the host that feeds it, rounded off: long and short kernels alternate."""
    return float((device_s**4 + host_s**4) ** 0.25)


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
    places = max(1, transfer.reach * (group.span.nodes if group.span.crosses_network else group.ranks))
    return float(min(1, places * (1 - (1 - 1 / places) ** transfer.fan_out) / transfer.fan_out))
