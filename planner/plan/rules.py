"""What a layout must satisfy under any trainer."""

from __future__ import annotations

import re
from collections.abc import Iterator
from math import gcd
from typing import Any

from planner.model.graph import Model
from planner.plan.activations import MODULE_KEYS, module_names, modules_in
from planner.plan.layout import DEFAULT_RANK_ORDER, FORCEABLE, RANK_ORDERS, TUNED, TWO_LEVEL, Layout
from planner.plan.lossy import LOSSY, PERIODIC
from planner.plan.schedules import SCHEDULES

COUNTS = (
    "dp", "tp", "pp", "cp", "cp_inner", "ep", "etp", "virtual_stages", "micro_batch", "shard_size", "sync_period",
)  # fmt: skip
AMOUNTS = ("recompute_layers", "offload_layers", "bucket_mib", "micro_batch_group", "segment")
MAX_COUNT = 2**31
_LOSSY_VALUES = {key: [name for name in LOSSY if LOSSY[name].key == key] for key in ("compression", "sync")}
_SIZE = r"(?=[0.]*[1-9])\d{1,9}(\.\d{1,9})?"


def value_objection(key: str, value: object) -> str | None:
    """Why a key can never have this value."""
    if isinstance(value, int | float):
        least = 1 if key in COUNTS else 0
        if (key in COUNTS or key in AMOUNTS) and not least <= value <= MAX_COUNT:
            return f"{key} is {value}. Use a number from {least} to {MAX_COUNT:,}."
        if key == "zero" and value not in range(4):
            return f"zero is {value}. Use 0, 1, 2 or 3."
        if key == "offload_fraction" and not 0 < value <= 1:
            return f"offload_fraction is {value}. Use a share above 0, and at most 1."
    if key in MODULE_KEYS and value and (unknown := module_names(str(value)) - MODULE_KEYS[key].keys()):
        return f"{key} has no module '{min(unknown):.40}'. Join some of {', '.join(MODULE_KEYS[key])} with +."
    if key == "rank_order" and value not in RANK_ORDERS:
        return f"rank_order is '{value}'. Use {' or '.join(RANK_ORDERS)}."
    if key in FORCEABLE:
        names = ("default", *FORCEABLE[key], TUNED, *[TWO_LEVEL] * (key == "all_reduce"))
        if value not in names:
            return f"{key} is {value!r:.60}, which NCCL has no setting for. Use one of {', '.join(names)}."
    if key == "split" and not re.fullmatch(r"(\d{1,5}(/\d{1,5})*)?", str(value)):
        return f"split is '{value}'. Write the blocks of each chunk, as in 9/10/10/11."
    if key == "buckets" and value and not re.fullmatch(rf"{_SIZE}(/{_SIZE})*", str(value)):
        return f"buckets is '{value}'. Write each bucket's MiB, above 0, as in 2/30/120."
    if key in _LOSSY_VALUES and value != getattr(Layout, key) and value not in _LOSSY_VALUES[key]:
        return f"{key} is '{value}'. Use {getattr(Layout, key)}, or one of {', '.join(_LOSSY_VALUES[key])}."
    return None


def nearest_batches(global_batch: int, multiple: int) -> list[int]:
    below = global_batch // multiple * multiple
    return [batch for batch in (below, below + multiple) if batch]


def shape_objections(model: Model, devices: int, global_batch: int, layout: Layout) -> Iterator[str]:
    """Why the layout cannot even be priced."""
    if wrong := next(filter(None, (value_objection(*item) for item in vars(layout).items())), None):
        yield wrong
        return
    degrees = f"dp × tp × pp × cp is {layout.dp} × {layout.tp} × {layout.pp} × {layout.cp} = {layout.devices}"
    if layout.devices != devices:
        yield f"{degrees}, but the cluster has {devices} devices. Choose degrees that multiply to {devices}."
        return
    if global_batch % (multiple := layout.dp * layout.micro_batch):
        batches = " or ".join(map(str, nearest_batches(global_batch, multiple)))
        yield (
            f"A global batch of {global_batch} is not a multiple of dp × micro_batch = {layout.dp} × "
            f"{layout.micro_batch}. Use a global batch of {batches}."
        )
    if layout.replicas % layout.shard_size:
        yield f"shard_size={layout.shard_size} does not divide dp × cp = {layout.replicas}. Use a divisor of it."
    if layout.cp % layout.cp_inner:
        yield f"cp_inner={layout.cp_inner} does not divide cp={layout.cp}. Use a divisor of it."
    if layout.zero == 0 and layout.shard_size > 1:
        yield "zero=0 shards nothing. Use shard_size=1, or a higher zero."
    yield from _expert_objections(model, layout)
    if layout.chunks > model.blocks + 2:
        yield (
            f"pp × virtual_stages makes {layout.chunks} chunks, and {model.name} has only {model.blocks} blocks. "
            "Use fewer stages."
        )
    if layout.split:
        counts = list(map(int, layout.split.split("/")))
        if len(counts) != layout.chunks or sum(counts) != model.blocks:
            yield (
                f"split={layout.split} has {sum(counts)} blocks in {len(counts)} chunks. It needs "
                f"{model.blocks} blocks in pp × virtual_stages = {layout.chunks} chunks."
            )


def _expert_objections(model: Model, layout: Layout) -> Iterator[str]:
    if not model.experts:
        if layout.ep > 1:
            yield f"{model.name} has no experts. Use ep=1."
        return
    stage = layout.devices // layout.pp
    if model.experts % layout.ep:
        yield f"ep={layout.ep} does not divide the {model.experts} experts. Use a divisor of {model.experts}."
    if stage % (layout.ep * layout.etp):
        most = gcd(stage // layout.etp, model.experts) if stage % layout.etp == 0 else 1
        yield (
            f"The experts need etp × ep × pp = {layout.etp * layout.ep * layout.pp} ranks, which must divide the "
            f"{layout.devices} devices. Make etp × ep a divisor of {stage}, as with ep={most}."
        )


def meaning_objections(model: Model, layout: Layout) -> Iterator[str]:
    """Keys that contradict each other."""
    yield from _schedule_objections(layout)
    if layout.recompute_layers and layout.recompute != "mixed":
        yield f"recompute_layers contradicts recompute={layout.recompute}. Use recompute=mixed, or leave it out."
    if layout.offload_layers and layout.offload != "activations":
        yield "offload_layers counts the blocks whose activations are offloaded. Use offload=activations."
    yield from _module_objections(model, layout)
    if layout.offload_fraction < 1 and layout.offload != "optimizer":
        yield "offload_fraction is a share of the optimizer's state. Use offload=optimizer."
    if layout.delay_weight_grads and not layout.overlap_experts:
        yield "delay_weight_grads serves only the experts' overlap. Use overlap_experts=true."
    if layout.cp_inner > 1 and (layout.cp_kind != "ring" or layout.cp_inner == layout.cp):
        yield "cp_inner puts all-to-all groups inside a ring. Use cp_kind=ring and a cp_inner below cp, or cp_inner=1."
    if layout.offload == "checkpoints" and layout.recompute != "full":
        yield "offload=checkpoints moves the inputs of recomputed blocks to the host. Use recompute=full."
    if layout.offload_layers > model.blocks:
        yield f"offload_layers is {layout.offload_layers}, and there are {model.blocks} blocks. Use fewer."
    if (layout.sync_period > 1) != (layout.sync in PERIODIC):
        remedy = f"Use a period above 1 with {' or '.join(PERIODIC)}, and only there."
        yield f"sync={layout.sync} contradicts sync_period={layout.sync_period}. {remedy}"
    if layout.cp > 1 and not model.attentions:
        yield f"Context parallelism splits attention, and {model.name} has none. Use cp=1."


def _module_objections(model: Model, layout: Layout) -> Iterator[str]:
    if layout.recompute_modules and layout.recompute != "selective":
        yield f"recompute_modules contradicts recompute={layout.recompute}. Use recompute=selective, or leave it out."
    if layout.offload_modules and (layout.offload == "activations" or layout.recompute in ("full", "mixed")):
        yield "offload_modules is for blocks that are neither offloaded nor recomputed whole. Use one or the other."
    for key, known in MODULE_KEYS.items():
        for name in sorted(module_names(getattr(layout, key))):
            if name not in modules_in(model, known):
                yield f"No block of {model.name} has the module {name}. Take it out of {key}."


def _schedule_objections(layout: Layout) -> Iterator[str]:
    if layout.virtual_stages > 1 and layout.pp == 1:
        yield "virtual_stages above 1 needs pp above 1. Change one of them."
    elif layout.virtual_stages not in (taken := SCHEDULES[layout.schedule].virtual_stages):
        counts = f"{taken.start}" if len(taken) == 1 else f"{taken.start} or more"
        others = [name for name, schedule in SCHEDULES.items() if layout.virtual_stages in schedule.virtual_stages]
        yield (
            f"The {layout.schedule} schedule cannot run virtual_stages={layout.virtual_stages}. "
            f"Use virtual_stages={counts}, or schedule={' or '.join(others)}."
        )


def idle_keys(model: Model, layout: Layout) -> dict[str, Any]:
    """The keys that have no effect in this layout, each with the default that it is written as."""
    idle: dict[str, Any] = {}
    if layout.tp == 1:
        idle |= {"sequence_parallel": False, "overlap_tp": False}
    if layout.cp == 1:
        idle |= {"cp_kind": "ring", "cp_inner": 1}
    if layout.virtual_stages == 1:
        idle |= {"micro_batch_group": 0}
    if layout.pp == 1:
        idle |= {"schedule": "1f1b", "rank_order": DEFAULT_RANK_ORDER}
    if not model.experts:
        idle |= {"etp": 1, "fused_experts": False}
    if layout.tp * layout.cp * layout.pp * layout.ep == 1:
        idle |= {"priority_streams": False}
    if layout.ep == 1:
        idle |= {"overlap_experts": False, "delay_weight_grads": False, "dispatcher": "all-to-all"}
    return idle
