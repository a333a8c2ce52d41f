"""Recorded operators, grouped into those of the layer graph: a hand-written norm, attention or loss becomes one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import cast

from planner.model.graph import OpKind, Split
from planner.runtime.trace import scans
from planner.runtime.trace.recorder import Call, Event, Origin, Recording, Value, View

_NAMES: dict[OpKind, str] = {
    "matmul": "mm addmm bmm baddbmm _grouped_mm grouped_mm_fallback _addmm_activation",
    "conv": "convolution",
    "attention": "_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention"
    " _scaled_dot_product_flash_attention_for_cpu",
    "embedding": "embedding _embedding_bag",
    "layer_norm": "native_layer_norm native_group_norm",
    "rms_norm": "_fused_rms_norm",
    "batch_norm": "native_batch_norm _native_batch_norm_legit _batch_norm_with_update",
    "relu": "relu",
    "gelu": "gelu silu mish elu leaky_relu hardswish hardtanh softplus",
    "dropout": "native_dropout",
    "add": "add",
    "pool": "max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d _adaptive_avg_pool2d",
}
KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
MATMULS = ("matmul", "conv")
MAX_STEPS_BETWEEN_ATTENTION_MATMULS = 16  # scale, cap, bias, mask, sinks, softmax, casts and dropout


@dataclass(eq=False)
class Node:
    kind: OpKind
    events: list[Event]
    split: Split = "none"
    experts: int = 0
    share: float = 1  # of its rows that count: code that runs every expert on every token needs only the chosen

    @property
    def call(self) -> Call:
        return self.events[0].call

    @cached_property
    def reads(self) -> list[View]:
        return [read for event in self.events for read in event.reads if read.value.writer not in self.events]

    @property
    def output(self) -> View:
        return self.events[-1].writes[0]

    @property
    def operands(self) -> list[View]:
        """A matmul's two matrices, or attention's queries, keys and values."""
        first, last = self.events[0], self.events[-1]
        skipped = first.name in ("addmm", "baddbmm", "_addmm_activation")
        if self.kind == "attention" and first is last:
            return first.reads[:3]
        return first.reads[skipped : skipped + 2] + (last.reads[-1:] if self.kind == "attention" else [])


def is_weight(value: Value) -> bool:
    """A parameter, or something computed from parameters alone."""
    return value.origin == Origin.WEIGHT


def nodes_of(recording: Recording) -> list[Node]:
    """In the order in which their results are ready."""
    nodes: dict[Event, Node] = {}
    for kind, events in (*_attentions(recording), *_norms(recording.root, recording), *_losses(recording)):
        if not any(event in nodes for event in events):
            nodes |= dict.fromkeys(events, Node(kind, events))
    singles = (nodes.get(event) or Node(_kind(event), [event]) for event in recording.events)
    ordered = sorted(set(singles), key=lambda node: node.events[-1].index)
    _mark_experts(ordered)
    return ordered


def _kind(event: Event) -> OpKind:
    return cast(OpKind, event.args[1]) if event.name == scans.OPERATOR else KINDS.get(event.name, "other")


def _attentions(recording: Recording) -> Iterator[tuple[OpKind, list[Event]]]:
    """Two products of activations with a softmax between them."""
    for first in recording.events:
        if first.name not in ("bmm", "baddbmm") or any(read.value.parameter for read in first.reads):
            continue
        path, waiting = [first], set(first.writes[0].value.readers)
        while waiting and len(path) < MAX_STEPS_BETWEEN_ATTENTION_MATMULS:
            waiting.remove(event := min(waiting, key=lambda each: each.index))
            path.append(event)
            if KINDS.get(event.name) in MATMULS:
                if event.name == "bmm" and any(each.name in ("_softmax", "_safe_softmax") for each in path):
                    yield "attention", path
                break
            waiting.update(event.writes[0].value.readers)


def _norms(call: Call, recording: Recording) -> Iterator[tuple[OpKind, list[Event]]]:
    events = recording.events[call.start : call.end]
    if not call.children and type(call.module).__name__.endswith("Norm") and len(events) > 1:
        names = {event.name for event in events}
        if not any(KINDS.get(name) in (*MATMULS, "batch_norm") for name in names):
            yield "layer_norm" if names & {"native_layer_norm", "native_group_norm", "sub"} else "rms_norm", events
    for child in call.children:
        yield from _norms(child, recording)


def _losses(recording: Recording) -> Iterator[tuple[OpKind, list[Event]]]:
    for event in recording.events:
        if event.name == "nll_loss_forward":
            events = [event]
            while (before := events[0].reads[0].value.writer) and before.name in ("_log_softmax", "_to_copy", "clone"):
                events.insert(0, before)
            yield "loss", events


def _is_stack(weight: View) -> bool:
    """Of several matrices, and not of one that is broadcast over the batch."""
    tensor = weight.tensor
    return bool(weight.value.parameter and tensor.dim() == 3 and tensor.stride(0) and len(tensor) > 1)


def _mark_unchosen(nodes: list[Node], first: Node) -> list[Node]:
    """If every token goes through every expert in spite of a router's choice, the nodes that have all those rows."""
    rows = first.operands[0].tensor
    outer = first.call.parent or first.call
    around = [node for node in nodes if outer.start <= node.events[-1].index < outer.end]
    choices = (node.events[0] for node in around if node.events[0].name == "topk")
    choice = next((each for each in choices if each.args[0].shape[-1] == len(rows)), None)
    if rows.dim() != 3 or choice is None or choice.args[0].numel() != len(rows) * rows.shape[1]:
        return []

    def has_all_rows(node: Node) -> bool:
        views = (node.output, *node.reads)
        return any(view.value.is_activation and view.tensor.numel() == rows.numel() for view in views)

    # A shared expert, in a module of its own, may happen to be as wide as all the rows.
    wide = [node for node in around if first.call in node.call.lineage() or (node.call is outer and has_all_rows(node))]
    for node in wide:
        node.share = choice.args[1] / len(rows)
    return wide


def _mark_experts(nodes: list[Node]) -> None:
    """A matmul by a stack of weights is routed. In its module, rows are dispatched before it and combined after."""
    stacks: dict[Call, list[int]] = {}
    for index, node in enumerate(nodes):
        if node.kind == "matmul" and _is_stack(node.operands[1]):
            stacks.setdefault(node.call, []).append(index)
    for call, indices in stacks.items():
        first, last = nodes[indices[0]], nodes[indices[-1]]
        inside = [node for node in nodes if call.start <= node.events[-1].index < call.end]
        inside = _mark_unchosen(nodes, first) or inside
        weighted = [
            node for node in inside if call in node.call.lineage() and any(read.value.parameter for read in node.reads)
        ]
        for node in {*nodes[indices[0] : indices[-1] + 1], *weighted}:
            node.experts = len(first.operands[1].tensor)
        before = [node for node in inside if node.output.value is first.operands[0].value]
        after = [node for node in inside if node.events[0].index > last.events[0].index and not node.experts]
        after = [node for node in after if node.output.tensor.numel() == last.output.tensor.numel() or node.share < 1]
        if before and after and first is not last:
            before[0].kind, after[0].kind = "dispatch", "combine"
            before[0].experts = after[0].experts = first.experts
            for node in nodes[indices[0] : indices[-1] + 1]:
                node.split = "row" if node is last else "column" if node.kind == "matmul" else "local"
