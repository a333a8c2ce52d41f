"""What recomputation runs again, and what it still keeps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from planner.cost.layer.operators import OpCost, Setting
from planner.model.graph import Op

NORMS = ("layer_norm", "rms_norm")
LATENT = ("q_up", "kv_up")


class Redo(NamedTuple):
    time_s: float
    launches: float
    kept_bytes: float


def redone(ops: Sequence[Op], costs: Sequence[OpCost], setting: Setting) -> int:
    """How many of the operators full recomputation runs again. A matmul saves its input before it runs."""
    if not setting.software.early_stop:
        return len(ops)
    last = max((index for index, cost in enumerate(costs) if cost.saved_bytes), default=len(ops) - 1)
    return last + (ops[last].kind != "matmul")


def full(ops: Sequence[Op], costs: Sequence[OpCost], setting: Setting, input_bytes: float) -> Redo:
    """Only the layer's input is kept."""
    again = costs[: redone(ops, costs, setting)]
    return Redo(sum(cost.forward_s for cost in again), sum(cost.forward_launches for cost in again), input_bytes)


def selective(ops: Sequence[Op], costs: Sequence[OpCost], setting: Setting, input_bytes: float) -> Redo:
    if setting.software.selective in ("matmuls", "alternate"):
        shares, kept_bytes = _keep_outputs(ops, costs, setting)
        kept_bytes += input_bytes
    else:
        shares, kept_bytes = _drop_modules(ops, costs, setting)
    return Redo(
        sum(share * cost.forward_s for share, cost in zip(shares, costs, strict=True)),
        sum(share * cost.forward_launches for share, cost in zip(shares, costs, strict=True)),
        kept_bytes,
    )


def _keep_outputs(ops: Sequence[Op], costs: Sequence[OpCost], setting: Setting) -> tuple[list[float], float]:
    """PyTorch's policies keep the outputs of fused attention and of every matmul, or of every other one."""
    shares, kept_bytes, matmuls = [], 0.0, 0
    for op, cost in zip(ops, costs, strict=True):
        kept = float(op.kind == "attention" and not setting.is_unfused(op))
        if op.kind in ("matmul", "conv"):
            parts, every = setting.parts(op), 2 if setting.software.selective == "alternate" else 1
            kept = sum(index % every == 0 for index in range(matmuls, matmuls + parts)) / parts
            matmuls += parts
        scattered = op.split == "row" and setting.shard.sequence_parallel and not op.experts
        kept_bytes += kept * cost.output_bytes / (setting.shard.tp if scattered else 1)
        if op.split == "row" and setting.shard.tp > 1 and setting.software.dtensor and not scattered:
            kept_bytes += kept * cost.output_bytes  # before the sum over the ranks, and after it
        shares.append(1 - kept)
    return shares, kept_bytes


def _drop_modules(ops: Sequence[Op], costs: Sequence[OpCost], setting: Setting) -> tuple[list[float], float]:
    """Megatron drops unfused attention's scores and, with "modules", the outputs of its cheap modules."""
    shares, kept_bytes = [], 0.0
    modules = setting.software.selective == "modules"
    latent = modules and any(op.name in LATENT for op in ops)
    dropped_input = False
    for op, cost in zip(ops, costs, strict=True):
        scores = op.kind == "attention" and setting.job.attention == "unfused"
        cheap = modules and ((op.kind in NORMS and op.split == "none") or (bool(op.experts) and op.split == "local"))
        shares.append(float(scores or cheap or (latent and (op.name in LATENT or op.kind == "rope"))))
        if op.kind == "attention" and (scores or latent):
            kept_bytes += 0 if latent else 3 * cost.output_bytes
        elif not (dropped_input and op.kind == "matmul"):
            kept_bytes += cost.saved_bytes
        dropped_input = cheap
    return shares, kept_bytes
