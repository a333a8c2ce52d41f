"""What a chunk pays to pass activations on and gradients back."""

from __future__ import annotations

from planner.cost.layer.layer_cost import contention_of, overlapped_s
from planner.cost.network.process_groups import Call, Site
from planner.cost.pipeline.schedules import Shape, shape_of
from planner.cost.pricing import Pricing
from planner.plan.layout import Layout


def send_call(pricing: Pricing, layout: Layout, boundary: int, elements: float) -> Call:
    """Across the cut after chunk `boundary`, which has so many elements per sample."""
    size_bytes = pricing.cut_bytes(elements, layout) / (layout.tp if _scatters(pricing, layout) else 1)
    return Call("pipeline", "send_recv", pricing.placement.sends(layout)[boundary % layout.pp], size_bytes)


def send_wait_s(pricing: Pricing, layout: Layout, site: Site, call: Call) -> float:
    """A send blocks both ends, unless an interleaved schedule has another chunk's pass to run meanwhile."""
    time_s = call.time_s * pricing.constants.send_slowdown
    if _scatters(pricing, layout):
        time_s += site.tensor.time_s("all_gather", call.size_bytes * layout.tp)
    if not (pricing.software.overlap_sends and layout.virtual_stages > 1):
        return time_s
    forward_s = sum(n * pricing.work(unit, site.device, layout).forward_s for unit, n in pricing.unit_counts.items())
    in_fill = fill_share(shape_of(layout, pricing.global_batch))
    return overlapped_s(time_s, forward_s / layout.chunks, min(1, contention_of(pricing, call.group) + in_fill))


def fill_share(shape: Shape) -> float:
    """Of the sends, those in the fill and the drain, when a rank has nothing else to run."""
    return shape.stages / (shape.stages + shape.micro_batches * shape.rounds)


def bookkeeping_s(pricing: Pricing) -> float:
    """The host's work around each pass of a chunk, during which the device idles."""
    return pricing.constants.micro_batch_s * pricing.cluster.calibration.host_scale


def _scatters(pricing: Pricing, layout: Layout) -> bool:
    return pricing.software.scatter_sends and not layout.sequence_parallel
