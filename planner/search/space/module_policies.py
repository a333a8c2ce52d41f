"""The few mixes of recomputed and offloaded modules that are worth a place in the tree.

Each kind of block is priced once, unsplit. Modules are taken up in the order of their time for each byte freed, which
walks along the lower edge of all mixes. The local search tries each single module again at the real shapes.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from planner.cluster.device import Device
from planner.cost.layer.activations import retained
from planner.cost.workload import Workload
from planner.plan.activations import (
    KEEP_ALL,
    OFFLOADABLE,
    RECOMPUTABLE,
    ActivationPolicy,
    modules_in,
    modules_text,
)
from planner.plan.layout import Layout

SHAPE = Layout(micro_batch=4)  # large enough that kernels' fixed costs do not decide the order
NEARLY_FREE = 0.015  # of the blocks' time: the modules that cost no more together are one step
LEAST_FREED = 0.1  # of the blocks' activations, by each further step
COHERENT_GB_S = 200  # a slower link to the host is PCIe, which the NICs share: offload is then a last resort
FUSED_AWAY = ("expert_input", "expert_activation")  # fused experts have no such parts
# Offloaded in this order, as far as the link carries them during the forward pass.
OFFLOAD_ORDERS = (("expert_activation", "expert_input"), ("attention", "projection", "qkv"))


class _Price(NamedTuple):
    """Of all blocks."""

    redo_s: float
    held_bytes: float
    offloaded_bytes: float


class _Blocks:
    def __init__(self, workload: Workload, device: Device, absent: tuple[str, ...]) -> None:
        self.kernels = workload.kernels_on(device)
        counts = {each: count for each, count in workload.type_counts.items() if each.role == "block"}
        self.recomputable = [name for name in modules_in(workload.model, RECOMPUTABLE) if name not in absent]
        self.offloadable = [name for name in modules_in(workload.model, OFFLOADABLE) if name not in absent]
        self.works = [(count, workload.work(layer_type, self.kernels, SHAPE)) for layer_type, count in counts.items()]
        self.forward_s = sum(count * work.forward_s for count, work in self.works)
        self.time_s = self.forward_s + sum(count * work.backward_s for count, work in self.works)
        self.saved_bytes = self.price(KEEP_ALL).held_bytes

    def price(self, policy: ActivationPolicy) -> _Price:
        kept = [(count, retained(work, policy)) for count, work in self.works]
        return _Price(*(sum(count * getattr(each, name) for count, each in kept) for name in _Price._fields))


def module_policies(workload: Workload, device: Device, *, wide: bool, fused_experts: bool) -> list[ActivationPolicy]:
    """Selective policies from the quickest to the leanest, and then those that offload."""
    blocks = _Blocks(workload, device, FUSED_AWAY if fused_experts else ())
    recomputing = list(_recomputing(blocks))
    is_first_free = recomputing and blocks.price(recomputing[0]).redo_s <= NEARLY_FREE * blocks.time_s
    base = recomputing[0] if is_first_free else KEEP_ALL
    offloads = wide or device.host_gb_s >= COHERENT_GB_S
    return [*recomputing, *(_offloading(blocks, base) if offloads else ())]


def _selective(names: list[str]) -> ActivationPolicy:
    return ActivationPolicy("selective", modules_text(names, RECOMPUTABLE))


def _lower_edge(blocks: _Blocks) -> Iterator[tuple[ActivationPolicy, _Price]]:
    """Ever larger sets of modules, while the next frees its bytes more cheaply than recomputing all would."""
    whole = blocks.price(ActivationPolicy("full"))
    taken: list[str] = []
    now = blocks.price(KEEP_ALL)

    def s_per_byte(price: _Price) -> float:
        return (price.redo_s - now.redo_s) / (now.held_bytes - price.held_bytes)

    while True:
        prices = {name: blocks.price(_selective([*taken, name])) for name in blocks.recomputable}
        freeing = {name: price for name, price in prices.items() if price.held_bytes < now.held_bytes * (1 - 1e-9)}
        best = min(freeing, key=lambda name: s_per_byte(freeing[name]), default=None)
        if best is None or (whole.held_bytes < now.held_bytes and s_per_byte(freeing[best]) > s_per_byte(whole)):
            return
        taken.append(best)
        now = freeing[best]
        yield _selective(taken), now


def _recomputing(blocks: _Blocks) -> Iterator[ActivationPolicy]:
    edge = list(_lower_edge(blocks))
    free = sum(price.redo_s <= NEARLY_FREE * blocks.time_s for _, price in edge)
    held_bytes = blocks.saved_bytes
    for policy, price in edge[max(0, free - 1) :]:
        if held_bytes - price.held_bytes >= LEAST_FREED * blocks.saved_bytes:
            held_bytes = price.held_bytes
            yield policy


def _offloading(blocks: _Blocks, base: ActivationPolicy) -> Iterator[ActivationPolicy]:
    carried_bytes = blocks.forward_s * blocks.kernels.host_bytes_per_s
    for order in OFFLOAD_ORDERS:
        names = [name for name in order if name in blocks.offloadable]
        for count in range(len(names), 0, -1):
            policy = base._replace(offload_modules=modules_text(names[:count], OFFLOADABLE))
            if LEAST_FREED * blocks.saved_bytes <= blocks.price(policy).offloaded_bytes <= carried_bytes:
                yield policy
                return
