"""The layer graph of any PyTorch module, from a forward pass on fake tensors."""

from __future__ import annotations

import sys
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal
from unittest.mock import patch

import torch
import torch.utils.checkpoint
from torch import nn
from torch._subclasses.fake_tensor import unset_fake_temporarily

from planner.errors import PlannerError
from planner.files import source_of
from planner.model.config import essential
from planner.model.graph import MAX_LAYERS, UNUSED, Body, Extent, Layer, Model, Op
from planner.runtime import hf_module, require
from planner.runtime.trace.fake_tensors import fake_mode, faking, gpu_kernels, known_value
from planner.runtime.trace.find_blocks import crossing_bytes, find_blocks, is_chain
from planner.runtime.trace.group_ops import KINDS, MATMULS, Node, nodes_of
from planner.runtime.trace.recorder import REPEAT, Call, Origin, Recording, record
from planner.runtime.trace.scans import fused_scans
from planner.runtime.trace.seq_scaling import NotLinear, for_any_length
from planner.runtime.trace.to_ops import op_of, savers
from planner.runtime.trace.tp_regions import mark_splits
from planner.runtime.user_module import FactoryFile, Inputs, Subject, at_length, batch_of, seq_len_of

_CHECKPOINT_OPTIONS = ("use_reentrant", "context_fn", "determinism_check", "debug", "early_stop", "preserve_rng_state")


@dataclass(frozen=True)
class Trace:
    model: Model
    recording: Recording
    blocks: list[Call]
    inputs: Inputs
    batch: int
    warnings: list[str]


def trace_config(config: Mapping[str, Any], name: str, seq_len: int | None = None) -> Trace:
    require("Tracing a config's model", "transformers")
    import transformers  # `faking` adapts it only once it is imported

    with _as_on_a_gpu(), faking(fake_mode()):
        with patch.object(transformers.PreTrainedModel, "initialize_weights"):  # a trace reads no weight
            module = hf_module.build(config, torch.bfloat16)
        inputs = hf_module.example_inputs(module, 1, seq_len)
        try:
            trace = _trace((module, inputs), name, batch=1, skip_repeats=True)
        except PlannerError:  # each tower takes its images in a form of its own, and the warnings name an idle one
            if not {"pixel_values", "input_ids"} <= inputs.keys():
                raise
            inputs = hf_module.example_inputs(module, 1, seq_len, images=False)
            trace = _trace((module, inputs), name, batch=1, skip_repeats=True)
    kept = essential(config) | {"architectures": [type(module).__name__]}
    return replace(trace, model=replace(trace.model, config=kept))


def trace_factory(file: FactoryFile, seq_len: int | None = None) -> Trace:
    """In bf16, so that the code's own casts to fp32 show. Code that cannot run so is traced as it is."""

    def traced() -> Trace:
        module, inputs = factory()
        if seq_len and not seq_len_of(inputs):
            raise PlannerError("bad_value", f"{file} has no input of token ids.", "Leave out --seq-len.")
        return _trace((module, at_length(inputs, seq_len) if seq_len else inputs), file.path.stem, batch_of(inputs))

    with _as_on_a_gpu():
        factory, trace = file.load(), None
        with faking(fake_mode()):
            with suppress(PlannerError), _default_dtype(torch.bfloat16):
                trace = traced()
            if trace is None or _mixes_dtypes(trace.recording):
                trace = traced()
    return replace(trace, model=replace(trace.model, factory=str(file), source=source_of(file.path)))


def _mixes_dtypes(recording: Recording) -> bool:
    matmuls = (event for event in recording.events if KINDS.get(event.name) in MATMULS)
    return any(len({read.tensor.dtype for read in event.reads[:2]}) > 1 for event in matmuls)


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def _as_on_a_gpu() -> Iterator[None]:
    """Recomputation is the plan's to choose, so the model's own is turned off."""

    def directly(function: Any, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **{key: value for key, value in kwargs.items() if key not in _CHECKPOINT_OPTIONS})

    with (
        gpu_kernels(),
        patch.object(torch.utils.checkpoint, "checkpoint", directly),
        redirect_stdout(sys.stderr),
        torch.random.fork_rng(devices=[]),
        patch("logging.Logger.exception"),  # PyTorch logs a failed operator
    ):
        torch.default_generator.manual_seed(0)
        yield


def _trace(subject: Subject, name: str, batch: int, *, skip_repeats: bool = False) -> Trace:
    with fused_scans(subject[0]):
        if skip_repeats:
            with suppress(_NotRepeated):
                return _traced(subject, name, batch, _record_distinct)
        return _traced(subject, name, batch, record)


class _NotRepeated(Exception):
    """What was skipped as a repeat is no block, or the model's code needs more of it than its output."""


def _record_distinct(module: nn.Module, inputs: Inputs) -> Recording:
    try:
        recording = record(module, inputs, skip_repeats=True)
    except PlannerError as error:
        raise _NotRepeated from error
    blocks = set(find_blocks(recording))
    if any(event.name == REPEAT and event.call not in blocks for event in recording.events):
        raise _NotRepeated
    return recording


def _traced(subject: Subject, name: str, batch: int, record: Callable[[nn.Module, Inputs], Recording]) -> Trace:
    module, inputs = subject
    frozen = {name for name, each in module.named_parameters() if not each.requires_grad}
    if len(frozen) == len(list(module.parameters())):  # it was made for inference, and says nothing about training
        frozen = set()
    for parameter in module.train().parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    tried: dict[object, bool] = {}
    recording = record(module, inputs)
    if not recording.events:
        raise PlannerError("untraceable", f"{name} computes nothing from its parameters.", "Check its forward method.")
    blocks = find_blocks(recording)
    if len(blocks) > MAX_LAYERS:
        raise PlannerError("over_limit", f"{name} has over {MAX_LAYERS:,} layers.", "Group them into larger blocks.")
    layers, seq_len, is_fixed = _layers(recording, blocks, batch, tried, frozen), seq_len_of(inputs), False
    limit = None
    if seq_len:
        is_fixed, step = True, max(seq_len // 4, 1)
        for other in filter(None, (seq_len - step, seq_len + step)):
            with suppress(PlannerError):
                again = record(module, at_length(inputs, other))
                with suppress(NotLinear):
                    others = _layers(again, find_blocks(again), batch, tried, frozen)
                    layers = for_any_length(layers, others, (seq_len, other))
                    is_fixed, limit = False, _position_limit(again, other)
                break
    distinct: dict[Body, Body] = {}
    layers = [replace(layer, body=distinct.setdefault(layer.body, layer.body)) for layer in layers]
    model = Model(name, tuple(layers), seq_len, limit, is_fixed, chained=is_chain(recording, blocks))
    return Trace(model, recording, blocks, inputs, batch, list(_warnings(model, recording)))


def _layers(
    recording: Recording, blocks: list[Call], batch: int, tried: dict[object, bool], frozen: set[str]
) -> list[Layer]:
    """What lies between two blocks joins the later one."""
    nodes, crossing = nodes_of(recording), crossing_bytes(recording)
    saved, ends = savers(recording, nodes), [blocks[0].start, *(block.end for block in blocks), len(recording.events)]
    groups: list[list[Node]] = [[] for _ in ends]
    for node in nodes:
        groups[bisect_right(ends, node.events[-1].index)].append(node)
    counted: set[str] = set()
    inside: dict[Call, list[Op]] = defaultdict(list)
    layers: list[Layer] = []
    for number, (group, block, end) in enumerate(zip(groups, [None, *blocks, None], ends, strict=True)):
        if block:
            mark_splits([node for node in group if node.events[0].index >= block.start], block, tried)
        ops, seen = [], set[str]()
        for node in group:
            if block and block.twin and node.events[0].name == REPEAT:
                ops += inside[block.twin]
                seen |= {name for name, _ in block.module.named_parameters(block.path)}
                continue
            weights = {read.value.parameter for read in node.reads if read.value.parameter} - seen
            op = op_of(node, _name(node, block), batch, saved.get(node, []))
            own, tied = (
                sum(recording.parameters[each] for each in part) for part in (weights - counted, weights & counted)
            )
            ops.append(replace(op, parameters=own, tied_parameters=tied, is_frozen=bool(weights) and weights <= frozen))
            seen |= weights
            if block and node.events[-1].index >= block.start:
                inside[block].append(ops[-1])
        counted |= seen
        role: Literal["input", "block", "head"] = "block" if block else "head" if number else "input"
        if ops:
            body = Body(tuple(ops), Extent(fixed=crossing[end] / 2 / batch))
            layers.append(Layer(_layer_name(block, role, layers), role, body, block.path if block else ""))
    if unused := sum(recording.parameters.values()) - sum(layer.body.parameters for layer in layers):
        holder = Op(UNUSED, "other", 1, 1, Extent(fixed=1), parameters=unused, saved_bytes=0)
        layers[0] = replace(layers[0], body=replace(layers[0].body, ops=(*layers[0].body.ops, holder)))
    return layers


def _layer_name(block: Call | None, role: str, earlier: list[Layer]) -> str:
    if not block:
        return role
    name = block.path if block.path not in ("", "input", "head") else f"model.{block.path}".rstrip(".")
    calls = sum(layer.module == block.path for layer in earlier if layer.role == "block")
    return f"{name}#{calls + 1}" if calls else name


def _name(node: Node, block: Call | None) -> str:
    """With weights, the path of their module, or of the weight itself; within a block, from the block."""
    weight = next((read.value.parameter for read in node.reads if read.value.parameter), "")
    path = node.call.path if weight and not node.call.children and node.call.path else weight
    path = path or f"{node.call.path}:{node.events[0].name if node.kind == 'other' else node.kind}"
    if block and (path + ".").replace(":", ".").startswith(block.path + "."):
        path = path[len(block.path) + 1 :]
    return path.lstrip(":") or node.kind


def _position_limit(recording: Recording, seq_len: int) -> int | None:
    """The length of a table that is looked up by consecutive positions."""
    limits = []
    for event in recording.events:
        is_by_position = event.name == "embedding" and Origin.INPUT not in event.reads[1].value.origin
        if is_by_position and (ids := known_value(event.args[1])) is not None and ids.dim():
            with unset_fake_temporarily():
                if ids.shape[-1] == seq_len > 1 and bool((ids.diff() == 1).all()):
                    limits.append(len(event.args[0]) - int(ids.min()))
    return min(limits, default=None)


def _warnings(model: Model, recording: Recording) -> Iterator[str]:
    if model.idle_parameters:
        yield f"{model.idle_parameters:,} parameters never ran on the example inputs. They take memory, but no time."
    if frozen := sum(op.parameters for layer in model.layers for op in layer.body.ops if op.is_frozen):
        yield f"{frozen:,} parameters are planned as frozen, since the code turns their requires_grad off."
    if opaque := sorted({event.name for event in recording.events if "rnn" in event.name or "lstm" in event.name}):
        yield f"The arithmetic inside {', '.join(opaque)} is not counted; --measure times it."
