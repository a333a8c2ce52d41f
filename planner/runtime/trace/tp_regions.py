"""Which matmuls tensor parallelism can split: those that open and close a region that acts on each feature or head."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from unittest.mock import patch

import torch
from torch import nn

from planner.runtime.trace.group_ops import Node, is_weight
from planner.runtime.trace.recorder import Call, Event

HEAD_COUNTS = (
    "heads", "n_head", "n_heads", "nhead", "num_heads", "num_attention_heads", "kv_heads", "n_kv_heads",
    "num_kv_heads", "num_key_value_heads", "all_head_size",
)  # fmt: skip
_FEATURE_WISE = {"mul", "div", "sub", "neg", "pow", "tanh", "sigmoid", "erf", "exp", "clamp", "clone", "_to_copy"}
_FEATURE_WISE_KINDS = ("relu", "gelu", "dropout", "add")


def local_head_counts(module: nn.Module, ways: int) -> dict[str, int]:
    """The attributes by which an attention module reshapes, as one of so many tensor ranks needs them."""
    return {name: count // ways for name in HEAD_COUNTS if type(count := vars(module).get(name)) is int}


def mark_splits(nodes: list[Node], block: Call, tried: dict[object, bool]) -> None:
    """`nodes` are the block's own. `tried` remembers the regions whose code has been run on halved weights."""
    node_of = {event: node for node in nodes for event in node.events}
    for row in filter(_is_linear, nodes):
        found = _region(row, node_of) if row.split == "none" else None
        if not found or not _is_closed(row, *found, node_of) or not _acts_locally(*found):
            continue
        columns, inner = found
        key = (
            type(block.module),
            *((each.call.path.removeprefix(block.path), str(each.call.module)) for each in (row, *columns)),
        )
        if key not in tried:
            tried[key] = _runs_when_split(block, columns, inner, row)
        if tried[key]:
            row.split = "row"
            for node in (*columns, *inner):
                node.split = "column" if node in columns else "local"


def _is_linear(node: Node) -> bool:
    return node.kind == "matmul" and type(node.call.module) is nn.Linear


def _region(row: Node, node_of: dict[Event, Node]) -> tuple[list[Node], list[Node]] | None:
    """The linear layers that `row`'s input is computed from, and the operators between."""
    columns: list[Node] = []
    inner: list[Node] = []
    waiting = [row.operands[0].value]
    while waiting:
        value = waiting.pop()
        node = node_of.get(value.writer) if value.writer else None
        if node is None or node.split != "none":
            return None
        if node not in columns and node not in inner:
            (columns if _is_linear(node) else inner).append(node)
            waiting += [read.value for read in node.reads if read.value.is_activation and node in inner]
    return columns, inner


def _is_closed(row: Node, columns: list[Node], inner: list[Node], node_of: dict[Event, Node]) -> bool:
    readers = (reader for node in (*columns, *inner) for reader in node.output.value.readers)
    return bool(inner) and all(node_of.get(reader) in (row, *inner) for reader in readers)


def _acts_locally(columns: list[Node], inner: list[Node]) -> bool:
    """A fused projection fails here: a rank's share of it would hold the queries alone, or the gate alone."""
    attends = any(node.kind == "attention" for node in inner)
    if attends and len(columns) < 3:
        return False
    narrowest = min(column.output.tensor.shape[-1] for column in columns)
    for node in inner:
        if node.kind in ("layer_norm", "rms_norm"):  # over one head, it may stay
            is_local = attends and not node.call.children and node.output.tensor.dim() == 4
            is_local = is_local and node.output.tensor.shape[-1] <= narrowest
        else:
            name = node.events[0].name
            is_local = (
                node.kind in ("attention", *_FEATURE_WISE_KINDS)
                or name in _FEATURE_WISE
                or (attends and name in ("cat", "stack"))
            )
            is_sliced = any(read.size_bytes < read.value.size_bytes for read in node.reads if read.value.is_activation)
            is_local = is_local and (attends or not is_sliced) and not any(is_weight(read.value) for read in node.reads)
        if not is_local:
            return False
    return True


def _halved(linear: nn.Module, axis: int) -> Iterator[tuple[str, nn.Parameter]]:
    for name, parameter in linear.named_parameters():
        if parameter.dim() > axis:
            yield name, nn.Parameter(parameter.chunk(2, axis)[0])


def _runs_when_split(block: Call, columns: list[Node], inner: list[Node], row: Node) -> bool:
    """Code that reshapes to a width it has stored, or read from its input, cannot run on a share of the features."""
    with ExitStack() as stack, torch.no_grad():
        for node in (*columns, row):
            stack.enter_context(patch.dict(node.call.module._parameters, _halved(node.call.module, int(node is row))))
        if any(node.kind == "attention" for node in inner) and columns[0].call.parent:
            attention = columns[0].call.parent.module
            stack.enter_context(patch.dict(vars(attention), local_head_counts(attention, 2)))
        shapes: list[torch.Size] = []
        stack.enter_context(row.call.module.register_forward_hook(lambda _, __, output: shapes.append(output.shape)))
        try:
            block.module(*block.args, **block.kwargs)
        except Exception:
            return False
    return shapes == [row.call.output.shape]
