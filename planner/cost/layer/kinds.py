"""The model as a job trains it: its distinct layers, each with what is done to its weights."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from planner.model.graph import Body, Extent, Model, Op
from planner.plan.job import Job

# "adapted": frozen weights beside trained adapters; "passed": frozen, but gradients flow through; "frozen": neither.
Training = Literal["trained", "adapted", "passed", "frozen"]


@dataclass(frozen=True, eq=False)
class Unit:
    """Layers that cost the same."""

    role: Literal["input", "block", "head"]
    body: Body
    training: Training
    input: Extent  # elements that come in

    @cached_property
    def dense_ops(self) -> tuple[Op, ...]:
        return tuple(op for op in self.body.ops if not op.experts)

    @cached_property
    def routed_ops(self) -> tuple[Op, ...]:
        return tuple(op for op in self.body.ops if op.experts)

    @cached_property
    def has_loss(self) -> bool:
        return any(op.kind == "loss" for op in self.body.ops)


def units_of(model: Model, job: Job) -> tuple[Unit, ...]:
    """One unit per layer; equal layers share one object."""
    known: dict[tuple[object, ...], Unit] = {}
    units, blocks, incoming = [], 0, Extent()
    for layer in model.layers:
        blocks += layer.role == "block"
        training: Training = "trained"
        if job.frozen_layers and layer.role != "head" and blocks <= job.frozen_layers:
            training = "frozen"
        elif job.adapter != "none":
            training = "frozen" if layer.role == "input" else "adapted" if layer.role == "block" else "passed"
        body = _with_extra_predictions(model, job.mtp_layers) if layer is model.layers[-1] else layer.body
        key = (layer.role, id(body), training, incoming)
        units.append(known.get(key) or known.setdefault(key, Unit(layer.role, body, training, incoming)))
        incoming = layer.body.output
    return tuple(units)


def _with_extra_predictions(model: Model, count: int) -> Body:
    """Multi-token prediction: per extra token a merging matmul, one more block, and the shared head once more."""
    last = model.layers[-1].body
    if not count:
        return last
    block = next(layer.body for layer in reversed(model.layers) if layer.role == "block")
    width = block.ops[0].width_in
    merge = Op("mtp_merge", "matmul", 2 * width, width, parameters=2 * width * width)
    heads = [op for layer in model.layers if layer.role == "head" for op in layer.body.ops]
    shared = [replace(op, parameters=0, tied_parameters=0) for op in heads]
    return Body(last.ops + (merge, *block.ops, *shared) * count, last.output)


def adapter_parameters(op: Op, rank: int) -> int:
    """LoRA adds two thin matrices beside each of a block's dense linear layers."""
    if op.kind != "matmul" or op.experts or op.name == "router":
        return 0
    return rank * (op.parts * op.width_in + op.width_out)


def mean_keys(op: Op, job: Job) -> float:
    """Keys that the mean query attends to, after the causal mask, the window and document boundaries."""
    assert op.attention
    keys = op.attention.keys.at(job.seq_len or 0)
    if job.mean_document_len and op.attention.keys.per_token:
        keys = min(keys, job.mean_document_len)
    window = min(op.attention.window or keys, keys)
    return window - window**2 / (2 * keys) if op.attention.causal else window


def model_flops(units: tuple[Unit, ...], job: Job) -> float:
    """Per sample, forward and backward, without recomputation: the numerator of MFU."""
    per_unit = {unit: sum(_op_flops(op, unit.training, job) for op in unit.body.ops) for unit in set(units)}
    return sum(per_unit[unit] for unit in units)


def _op_flops(op: Op, training: Training, job: Job) -> float:
    rows = op.rows.at(job.seq_len or 0)
    if op.kind in ("matmul", "conv"):
        passes = {"trained": 3, "frozen": 1}.get(training, 2)
        adapters = adapter_parameters(op, job.adapter_rank) if training == "adapted" else 0
        return 2 * rows * (passes * op.width_in * op.width_out + 3 * adapters)
    if heads := op.attention:
        forward = 2 * rows * mean_keys(op, job) * heads.heads * (heads.head_dim + heads.value_dim)
        return forward * (1 if training == "frozen" else 3)
    return 0
