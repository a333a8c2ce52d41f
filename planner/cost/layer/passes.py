"""A layer's two passes with the model-parallel traffic that they wait for: all that sharding does not change."""

from __future__ import annotations

from collections.abc import Sequence
from math import log, sqrt
from typing import NamedTuple

from planner.cost.layer.activations import Retained, retained
from planner.cost.layer.layer_types import LayerType
from planner.cost.layer.operators.kind import Transfer
from planner.cost.layer.roofline import Kernels
from planner.cost.layer.work import Work
from planner.cost.network.process_groups import Algorithms, Call, Group, ModelGroups
from planner.cost.overlap import overlapped_s
from planner.cost.workload import Workload, cached
from planner.plan.activations import KEEP_ALL, ActivationPolicy
from planner.plan.layout import Layout


class ModelTraffic(NamedTuple):
    """The keys of a layout that say how model-parallel transfers are made."""

    overlap_tp: bool
    overlap_experts: bool
    dispatcher: str
    algorithms: Algorithms
    several_queues: bool

    @classmethod
    def of(cls, layout: Layout) -> ModelTraffic:
        several_queues = layout.tp * layout.cp > 1 and (layout.zero > 1 or layout.overlap_experts)
        return cls(layout.overlap_tp, layout.overlap_experts, layout.dispatcher, Algorithms.of(layout), several_queues)


class Waits(NamedTuple):
    """What one pass waits for on the network, and the calls behind it."""

    tensor_s: float = 0
    context_s: float = 0
    expert_s: float = 0
    network_s: float = 0  # of these calls' whole time, the part between nodes
    calls: tuple[Call, ...] = ()

    @property
    def total_s(self) -> float:
        return self.tensor_s + self.context_s + self.expert_s


class LayerPasses(NamedTuple):
    """Of one micro-batch on one rank."""

    forward_s: float  # on the device, with its waits
    backward_s: float
    forward_host_s: float  # to launch them
    backward_host_s: float
    deferrable_s: float
    held_bytes: float
    working_bytes: float
    compute_s: float
    redo_s: float
    waits: tuple[Waits, ...]  # of the forward pass, the backward pass and the recomputation


def passes_of(
    workload: Workload,
    layer_type: LayerType,
    kernels: Kernels,
    groups: ModelGroups,
    layout: Layout,
    policy: ActivationPolicy,
) -> LayerPasses:
    """The layer's passes. The policy applies only to blocks that have a backward pass."""
    if layer_type.training == "frozen" or layer_type.role != "block":
        policy = KEEP_ALL
    work = workload.work(layer_type, kernels, layout)
    return _passes(workload, work, groups, ModelTraffic.of(layout), policy)


@cached
def _retained(workload: Workload, work: Work, policy: ActivationPolicy) -> Retained:
    return retained(work, policy)


@cached
def _both_waits(workload: Workload, work: Work, groups: ModelGroups, traffic: ModelTraffic) -> tuple[Waits, Waits]:
    forward = _waits(workload, work.forward_transfers, work.forward_s, groups, traffic)
    backward = _waits(workload, work.backward_transfers, work.backward_s, groups, traffic)
    return forward, backward


@cached
def _passes(
    workload: Workload, work: Work, groups: ModelGroups, traffic: ModelTraffic, policy: ActivationPolicy
) -> LayerPasses:
    forward, backward = _both_waits(workload, work, groups, traffic)
    kept = _retained(workload, work, policy)
    again = forward
    if len(kept.redo_transfers) != len(work.forward_transfers):
        again = _waits(workload, kept.redo_transfers, work.forward_s, groups, traffic)
    launch_s = workload.launch_s(groups.tensor.ranks)
    call_s = workload.collective_launch_s
    hooks_s = _hook_s(workload, policy) * work.forward_launches
    backward_launches = work.backward_launches + kept.redo_launches
    return LayerPasses(
        forward_s=work.forward_s + forward.total_s,
        backward_s=work.backward_s + kept.redo_s + backward.total_s + again.total_s,
        forward_host_s=work.forward_launches * launch_s + len(forward.calls) * call_s + hooks_s,
        backward_host_s=backward_launches * launch_s + (len(backward.calls) + len(again.calls)) * call_s + hooks_s,
        deferrable_s=work.weight_s if policy.recompute == "none" else 0,
        held_bytes=kept.held_bytes,
        working_bytes=work.working_bytes + work.saved_bytes - kept.held_bytes,
        compute_s=work.forward_s + work.backward_s,
        redo_s=kept.redo_s,
        waits=(forward, backward, again),
    )


def _hook_s(workload: Workload, policy: ActivationPolicy) -> float:
    """What PyTorch's checkpointing adds to a launch: a hook for every saved tensor, when first run and when redone."""
    if policy.recompute == "none" or not workload.software.early_stop:
        return 0
    constants = workload.constants
    hook_s = (constants.recorded_launches - 1) * constants.launch_s
    if policy.recompute == "selective" and not workload.job.compile:  # it dispatches in Python, as DTensor does
        hook_s += constants.dtensor_launch_s
    return hook_s * workload.calibration.host_scale


def _waits(
    workload: Workload, transfers: Sequence[Transfer], compute_s: float, groups: ModelGroups, traffic: ModelTraffic
) -> Waits:
    """What a pass with so much compute waits for these transfers."""
    constants = workload.constants
    waits_s = {"tensor": 0.0, "context": 0.0, "expert": 0.0}
    blocking: dict[str, Group] = {}
    calls = []
    network_s = 0.0
    for transfer in transfers:
        cause = transfer.axis.removesuffix("_tensor")
        group: Group = getattr(groups, transfer.axis)
        size_bytes = transfer.size_bytes * _sent_share(transfer, group, traffic)
        call = Call(cause, transfer.op, group, size_bytes, traffic.algorithms.for_op(transfer.op), transfer.times)
        time_s = call.time_s
        wait_s = overlapped_s(time_s, transfer.cover_s * transfer.times, workload.contention(group))
        if traffic.several_queues and workload.needs_one_queue and cause != "expert":
            wait_s = time_s  # nothing makes it start before the kernel that would cover it
        elif traffic.overlap_tp and workload.can_overlap_tp and transfer.matmul_s:
            wait_s = min(wait_s, overlapped_s(time_s, transfer.matmul_s, constants.tp_overlap_loss))
        waits_s[cause] += wait_s
        blocking[cause] = group
        network_s += time_s * group.span.crosses_network
        calls.append(call)
    if traffic.overlap_experts and "expert" in blocking:  # under the compute of another micro-batch
        waits_s["expert"] = overlapped_s(waits_s["expert"], compute_s, constants.tp_overlap_loss)
    for cause, group in blocking.items():  # a blocking call also waits for the group's slowest rank
        waits_s[cause] += constants.rendezvous * sqrt(2 * log(group.ranks)) * compute_s
    return Waits(waits_s["tensor"], waits_s["context"], waits_s["expert"], network_s, tuple(calls))


def _sent_share(transfer: Transfer, group: Group, traffic: ModelTraffic) -> float:
    """The share of the routed rows that are sent.

    DeepEP sends a token once to each node, or within one domain to each rank, that holds any of its experts.
    """
    if transfer.axis != "expert" or traffic.dispatcher != "deepep":
        return 1
    places = max(1, transfer.reach * (group.span.nodes if group.span.crosses_network else group.ranks))
    reached = places * (1 - (1 - 1 / places) ** transfer.fan_out)
    return float(min(1, reached / transfer.fan_out))
