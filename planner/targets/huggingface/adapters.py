"""A job's adapters in PEFT's terms, so that it adapts the modules that the plan priced and no others."""

from __future__ import annotations

import re
from typing import Any

from planner.model.graph import Model
from planner.model.modules import ALL_LINEAR, is_linear, is_named_in_full, is_pattern, modules_of, pattern_of
from planner.plan.job import Job


def lora_config(model: Model, job: Job) -> dict[str, Any]:
    """The arguments of `peft.LoraConfig`."""
    config = {
        "r": job.adapter_rank,
        "lora_alpha": 2 * job.adapter_rank,
        "lora_dropout": float(job.adapter_dropout),
        "target_modules": target_modules(model, job),
    }
    return config | ({"modules_to_save": job.trained} if job.trained else {}) | ({"use_dora": True} if job.dora else {})


def target_modules(model: Model, job: Job) -> str | list[str]:
    """`all-linear`, names or one regular expression. PEFT's `all-linear` would also take towers and stacked experts."""
    names = job.adapter_targets or [ALL_LINEAR]
    if ALL_LINEAR in names:
        is_enough = names == [ALL_LINEAR] and not (model.experts or model.media)
        if is_enough or not is_named_in_full(model):
            return ALL_LINEAR
        names = [*_linear_names(model, in_full=bool(model.media)), *(name for name in names if name != ALL_LINEAR)]
    if len(names) == 1 and is_pattern(names[0]):
        return names[0]
    return pattern_of(names) if any(map(is_pattern, names)) else names


def adapts_more_than_priced(model: Model, job: Job) -> bool:
    is_all = job.adapter != "none" and target_modules(model, job) == ALL_LINEAR
    return is_all and bool(model.experts or model.media or len(job.adapter_targets) > 1)


def _linear_names(model: Model, *, in_full: bool) -> list[str]:
    """The blocks' linear layers: by their paths within a block, or else as a pattern of their whole paths."""
    blocks = [layer for layer in model.layers if layer.role == "block"]
    names = dict.fromkeys(
        module.path.removeprefix(f"{layer.module}.")
        for layer in blocks
        for op in filter(is_linear, layer.body.ops)
        for module in modules_of(model, layer, op)
    )
    if not in_full:
        return list(names)
    stack = re.escape(blocks[0].module.rpartition(".")[0])
    return [rf"{stack}\.\d+\.({'|'.join(map(re.escape, names))})"]
