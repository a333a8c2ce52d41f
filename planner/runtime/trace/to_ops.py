"""A node of a recording as an operator of the layer graph, per sample and at the traced sequence length."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from planner.model.graph import Attention, Extent, Op, Scan
from planner.runtime.trace import scans
from planner.runtime.trace.group_ops import MATMULS, Node, is_weight
from planner.runtime.trace.recorder import Call, Recording, Value


def savers(recording: Recording, nodes: list[Node]) -> dict[Node, list[Value]]:
    """Each saved tensor counts once: for the first matmul or attention that reads it, else for what saved it."""
    node_of = {event: node for node in nodes for event in node.events}
    saved: dict[Node, list[Value]] = {}
    for value, saver in recording.saved.items():
        readers = (node_of[reader] for reader in value.readers)
        owner = next((node for node in readers if node.kind in (*MATMULS, "attention")), node_of[saver])
        saved.setdefault(owner, []).append(value)
    return saved


def op_of(node: Node, name: str, batch: int, saved: list[Value]) -> Op:
    saved_bytes = sum(value.size_bytes for value in saved)
    if node.kind == "attention":
        return _attention(node, name, batch, saved)
    rows, width_in, width_out, kernel_area = _shape(node)
    if node.kind == "combine" and node.share < 1:  # it sums over the experts, and has their rows only in its input
        rows *= node.experts
    sizes = node.events[0].args[2] if node.events[0].name == scans.OPERATOR else None
    return Op(
        name,
        node.kind,
        max(width_in, 1),
        max(width_out, 1),
        Extent(fixed=max(rows, 1) * node.share / batch),
        node.split,
        shares_input=node.kind in MATMULS and not any(not is_weight(value) for value in saved),
        experts=node.experts,
        kernel_area=kernel_area,
        saved_bytes=saved_bytes / max(rows, 1),
        scan=Scan(*sizes) if sizes else None,
    )


def _shape(node: Node) -> tuple[float, int, int, float]:
    """Rows, the two widths and the kernel's area."""
    output, first = node.output.tensor, node.events[0]
    if node.kind == "matmul":
        return prod(output.shape[:-1]), node.operands[0].tensor.shape[-1], output.shape[-1], 1
    if node.kind == "conv":
        image, weight, is_transposed, groups = first.args[0], first.args[1], first.args[6], first.args[8]
        if is_transposed:  # each input position writes a whole kernel's area
            return image.numel() / image.shape[1], len(weight) // groups, prod(weight.shape[1:]) * groups, 1 / groups
        rows, width_in = output.numel() / len(weight), prod(weight.shape[1:])
        return rows, width_in, len(weight), rows * width_in / image.numel()
    if first.name == scans.OPERATOR:
        rows = prod(output.shape[:2])
        read = sum(each.tensor.numel() for each in node.reads if not is_weight(each.value))
        return rows, round(read / rows), output.numel() // rows, 1
    if node.kind == "embedding":
        return first.args[1].numel(), len(first.args[0]), output.shape[-1], 1
    if node.kind == "loss":
        scores = node.events[-1].args[0]
        return prod(scores.shape[:-1]), scores.shape[-1], 1, 1
    # The rest only stream memory, so their widths are in 16-bit elements: an fp32 tensor is twice as wide.
    features = max(output.shape[-1] if output.dim() else 1, 1)
    rows = max(output.numel() / features, 1)
    width_out = round(node.output.size_bytes / 2 / rows) if node.kind == "other" else features
    if node.kind not in ("other", "pool"):
        return rows, width_out, width_out, 1
    read_bytes = sum(read.size_bytes for read in node.reads)
    if node.events[0].name in ("index", "index_select", "gather"):  # a lookup reads only what it writes
        read_bytes = node.output.size_bytes
    return rows, round(read_bytes / 2 / rows), width_out, 1


def _declared(call: Call, name: str) -> object:
    """What the module that attends says of its mask, whose values a trace does not have."""
    return next((vars(each.module)[name] for each in call.lineage() if name in vars(each.module)), None)


def _attention(node: Node, name: str, batch: int, saved: list[Value]) -> Op:
    queries, keys, values = (operand.tensor for operand in node.operands)
    first, names = node.events[0], {event.name for event in node.events}
    length, key_count = queries.shape[-2], values.shape[-2]
    window, causal = _declared(node.call, "sliding_window"), _declared(node.call, "is_causal")
    if len(node.events) == 1:
        heads, kv_heads, groups = queries.shape[1], keys.shape[1], len(queries)
        settings = first.args[5:] if "efficient" in first.name else first.args[3:]
        dropout, is_causal = (*settings, *(0, False)[len(settings) :])[:2]
        causal = is_causal or (causal and len(first.reads) > 3)
        bias, score_bytes = any(read.value.is_activation for read in first.reads[3:]), None
    else:
        scores = first.writes[0].tensor.numel()
        softmax = next(event for event in node.events if "softmax" in event.name).writes[0].tensor
        heads = kv_heads = softmax.shape[1] if softmax.dim() == 4 else max(len(queries) // batch, 1)
        groups, dropout, bias = len(queries) // heads, "native_dropout" in names, first.name == "baddbmm"
        is_decoder = any(type(each.module).__name__.endswith("ForCausalLM") for each in node.call.lineage())
        causal = is_decoder or bool(names & {"masked_fill", "where"}) if causal is None else causal
        inner = [value for value in saved if value.writer in node.events[:-1]]
        saved, score_bytes = (
            [value for value in saved if value not in inner],
            round(sum(each.size_bytes for each in inner) / scores, 1),
        )
    attention = Attention(heads, kv_heads, queries.shape[-1], values.shape[-1], Extent(fixed=key_count))
    attention = replace(
        attention,
        causal=bool(causal) and length == key_count,
        window=window if type(window) is int and window > 0 and causal else None,
        dropout=bool(dropout),
        bias=bias,
        softcap="tanh" in names,
        score_bytes=score_bytes,
    )
    return Op(
        name,
        "attention",
        (heads + kv_heads) * attention.head_dim + kv_heads * attention.value_dim,
        heads * attention.value_dim,
        Extent(fixed=groups * length / batch),
        node.split,
        attention=attention,
        saved_bytes=sum(value.size_bytes for value in saved) / (groups * length),
    )
