"""What sharding a layer's state over the replicas adds to each of its passes, and what it leaves on the device."""

from __future__ import annotations

from typing import NamedTuple

from planner.cost.data_parallel import zeropp
from planner.cost.layer.kinds import Unit
from planner.cost.memory.model_state import gathers_each_pass, gradient_bytes, reduces_each_pass
from planner.cost.network.process_groups import Call, Group, Site, algorithm_for
from planner.cost.pricing import Pricing
from planner.plan.layout import Layout
from planner.plan.lossy import PERIODIC


class Sharded(NamedTuple):
    """Per micro-batch, whatever its size."""

    gather_s: float
    regather_s: float
    reduce_s: float
    forward_copy_s: float  # out of the gather's buffer
    backward_copy_s: float
    forward_host_s: float
    backward_host_s: float
    forward_host_bytes: float  # over the link to the host
    backward_host_bytes: float
    resident_bytes: float
    working_bytes: float
    unborn_bytes: float  # gradients that, in a step of one micro-batch, appear only as the activations are freed
    calls: tuple[Call, ...]


def sharded(pricing: Pricing, unit: Unit, site: Site, layout: Layout, reshard: bool) -> Sharded:
    state = pricing.state(unit, site, layout)
    key = (
        id(state), reshard, layout.all_reduce, layout.all_gather, layout.reduce_scatter, layout.in_network,
        layout.compression,
    )  # fmt: skip
    if (known := pricing.memo.get(key)) is None:
        known = pricing.memo[key] = _sharded(pricing, unit, site, layout, reshard)
    return known


def _sharded(pricing: Pricing, unit: Unit, site: Site, layout: Layout, frees: bool) -> Sharded:
    software, state, owned = pricing.software, pricing.state(unit, site, layout), pricing.parameters(unit, layout)
    trains = unit.training != "frozen"
    reshard = frees and trains and (unit.role == "block" or software.sharding == "zero")
    gather, regather, reduce = _calls(pricing, unit, site, layout, reshard)
    copy_s = pricing.kernels(site.device).stream_s(2 * state.gathered_bytes, 0)
    quantising_s = 0.0
    if layout.compression == "zero++":  # gathered weights are widened again; gradients are quantised twice and summed
        copy_s, quantising_s = 1.75 * copy_s, copy_s
    hooks_s = pricing.constants.sharding_launch_s * pricing.cluster.calibration.host_scale
    cast_s = packing_s = 0.0
    if state.gathered_bytes and software.sharding == "fsdp":  # shards are cast to be gathered; gradients are packed
        trained, kernels = owned[0].trained + owned[1].trained, pricing.kernels(site.device)
        packed_bytes = trained * (pricing.element_bytes + gradient_bytes(software, pricing.job, layout))
        cast_s = kernels.stream_s(1.5 * state.gradient_bytes, 0)
        packing_s = kernels.stream_s(packed_bytes + 3 * state.gradient_bytes, 0)

    out_bytes = back_bytes = working_bytes = 0.0
    if layout.offload in ("optimizer", "parameters") and reduces_each_pass(software, layout):
        out_bytes = state.gathered_bytes / site.dense.shards.ranks * (layout.offload == "parameters")
        gradients = owned[0].trained / site.dense.shards.ranks + owned[1].trained / site.routed.shards.ranks
        back_bytes = out_bytes * reshard + 4 * gradients
    if state.gathered_bytes:  # this layer's and the next one's weights, and its whole gradient with the reduced copy
        gradient_size = pricing.element_bytes + gradient_bytes(software, pricing.job, layout)
        working_bytes = state.gathered_bytes * (1 + reshard) + (owned[0].trained + owned[1].trained) * gradient_size
    kept_bytes = 0 if reshard or (frees and not trains) else state.gathered_bytes
    return Sharded(
        sum([call.time_s for call in gather]),
        sum([call.time_s for call in regather]),
        sum([call.time_s for call in reduce]),
        copy_s + cast_s,
        (copy_s + cast_s) * reshard + packing_s + quantising_s,
        hooks_s * bool(state.gathered_bytes),
        hooks_s * (bool(reduce) + bool(regather)),
        out_bytes,
        back_bytes,
        state.weight_bytes + state.gradient_bytes + state.optimizer_bytes + kept_bytes,
        working_bytes,
        state.gradient_bytes if layout.zero and not software.gradient_buffer else 0,
        (*gather, *regather, *reduce),
    )


def _calls(
    pricing: Pricing, unit: Unit, site: Site, layout: Layout, reshard: bool
) -> tuple[list[Call], list[Call], list[Call]]:
    """Per micro-batch: the gather for the forward pass, that for the backward pass, and the gradients' reduction."""
    gather, regather, reduce = [], [], []
    software = pricing.software
    if layout.compression == "zero++":
        elements, (shards, _, local) = sum(each.trained for each in pricing.parameters(unit, layout)), site.dense
        again = zeropp.gathers(layout, local if layout.local_weights else shards, elements) * reshard
        return zeropp.gathers(layout, shards, elements), again, zeropp.reductions(pricing, unit, layout, shards)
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
                if software.sharding == "fsdp" and sharing.copies.ranks > 1 and layout.sync not in PERIODIC:
                    reduce.append(copies_reduction(layout, sharing.copies, size_bytes / sharing.shards.ranks))
    return gather, regather, reduce


def shards_reduction(pricing: Pricing, layout: Layout, group: Group, size_bytes: float) -> Call:
    op = "reduce_scatter" if pricing.software.scatters_gradients or layout.zero == 3 else "all_reduce"
    algorithm = "in-network" if layout.in_network in ("shards", "both") else algorithm_for(layout, op)
    return Call("gradients", op, group, size_bytes, algorithm)


def copies_reduction(layout: Layout, group: Group, size_bytes: float) -> Call:
    algorithm = "in-network" if layout.in_network in ("replicas", "both") else layout.all_reduce
    return Call("gradients", "all_reduce", group, size_bytes, algorithm)
