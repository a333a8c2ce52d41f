"""The operators of a transformer block. They count rows in tokens; a stack of patches rescales them."""

from __future__ import annotations

from dataclasses import replace

from planner.model.dimensions import Architecture, Experts, Latent
from planner.model.eager import with_eager_saves
from planner.model.families.common import COMPOSITE_ACTIVATIONS
from planner.model.graph import Attention, Extent, Op, OpKind, Split


def linear(name: str, width_in: int, width_out: int, bias: bool, split: Split = "none", parts: int = 1) -> Op:
    return Op(name, "matmul", width_in, width_out, split=split, parameters=(width_in + bias) * width_out, parts=parts)


def norm(shape: Architecture, name: str, width: int | None = None) -> Op:
    width = width or shape.hidden
    return Op(name, shape.norm, width, width, parameters=shape.norm_vectors * width)


def dropout(name: str, share: float, width: int, split: Split = "none") -> list[Op]:
    return [Op(name, "dropout", width, width, split=split)] if share else []


def activation_kind(name: str) -> OpKind:
    return "relu" if name == "relu" else "gelu_composite" if name in COMPOSITE_ACTIVATIONS else "gelu"


def _sharing(op: Op) -> Op:
    return replace(op, shares_input=True)


def _attend(shape: Architecture, window: int | None) -> list[Op]:
    value_dim = shape.latent.value_dim if shape.latent else shape.head_dim
    attention = Attention(
        shape.heads,
        shape.kv_heads,
        shape.head_dim,
        value_dim,
        causal=shape.causal,
        window=window,
        dropout=shape.attention_dropout > 0,
        bias=shape.position in ("alibi", "relative"),
        softcap=shape.attention_softcap is not None,
        sinks=shape.sinks,
    )
    width_in = (shape.heads + shape.kv_heads) * shape.head_dim + shape.kv_heads * value_dim
    width_out, sinks = shape.heads * value_dim, shape.heads * shape.sinks
    return [
        Op("attention", "attention", width_in, width_out, split="local", parameters=sinks, attention=attention),
        linear("attention_out", width_out, shape.hidden, shape.out_bias, "row"),
    ]


def _projections(shape: Architecture) -> list[Op]:
    qk = (shape.heads + shape.kv_heads) * shape.head_dim
    width = qk + shape.kv_heads * shape.head_dim
    ops = [linear("qkv", shape.hidden, width, shape.qkv_bias, "column", parts=1 if shape.fused_qkv else 3)]
    if shape.qk_norm != "none":
        parameters = shape.norm_vectors * (qk if shape.qk_norm == "full" else 2 * shape.head_dim)
        ops.append(Op("qk_norm", shape.norm, qk, qk, split="local", parameters=parameters, parts=2))
    if shape.position == "rope":
        rotated = max(1, int(qk * min(shape.rotary_fraction, 1)))
        ops.append(Op("rope", "rope", rotated, rotated, split="local"))
    return ops


def _latent_projections(shape: Architecture, latent: Latent) -> list[Op]:
    queries, rotated = shape.heads * shape.head_dim, (shape.heads + 1) * latent.rope_dim
    keys_and_values = shape.heads * (shape.head_dim - latent.rope_dim + latent.value_dim)
    ops = [linear("q", shape.hidden, queries, False, "column")]
    if latent.q_rank:
        ops = [
            linear("q_down", shape.hidden, latent.q_rank, shape.qkv_bias),
            norm(shape, "q_norm", latent.q_rank),
            linear("q_up", latent.q_rank, queries, False, "column"),
        ]
    return [
        *ops,
        _sharing(linear("kv_down", shape.hidden, latent.kv_rank + latent.rope_dim, shape.qkv_bias)),
        norm(shape, "kv_norm", latent.kv_rank),
        linear("kv_up", latent.kv_rank, keys_and_values, False, "column"),
        Op("rope", "rope", rotated, rotated, split="local"),
    ]


def _self_attention(shape: Architecture, window: int | None) -> list[Op]:
    projections = _latent_projections(shape, shape.latent) if shape.latent else _projections(shape)
    return projections + _attend(shape, window)


def _cross_attention(shape: Architecture) -> list[Op]:
    """Every decoder block reads the same encoder output, so none saves a copy of its own."""
    width = shape.heads * shape.head_dim
    ops = [
        linear("q", shape.hidden, width, shape.qkv_bias, "column"),
        _sharing(linear("kv", shape.hidden, 2 * width, shape.qkv_bias, "column", parts=2)),
        *_attend(replace(shape, causal=False, position="learned"), None),
    ]
    return [replace(op, name=f"cross_{op.name}") for op in ops]


def _mlp(shape: Architecture, ffn: int, prefix: str = "") -> list[Op]:
    if shape.gated:
        up = linear("gate_up", shape.hidden, 2 * ffn, shape.mlp_bias, "column", parts=1 if shape.fused_gate_up else 2)
        activation = Op("glu", "glu", 2 * ffn, ffn, split="local")
    else:
        up = linear("up", shape.hidden, ffn, shape.mlp_bias, "column")
        activation = Op("activation", activation_kind(shape.activation), ffn, ffn, split="local")
    inner = dropout("activation_dropout", shape.mlp_dropout, ffn, "local")
    ops = [up, activation, *inner, linear("down", ffn, shape.hidden, shape.mlp_bias, "row")]
    return [replace(op, name=prefix + op.name) for op in ops]


def _mixture(shape: Architecture, experts: Experts) -> list[Op]:
    hidden, rows = shape.hidden, Extent(per_token=experts.top_k)
    expert = _mlp(replace(shape, mlp_bias=experts.bias, fused_gate_up=True), experts.ffn, "expert_")
    dispatch = Op("dispatch", "dispatch", hidden, hidden, reach=experts.reach)
    routed = [dispatch, *expert, replace(dispatch, name="combine", kind="combine")]
    ops = [linear("router", hidden, experts.count, experts.bias)]
    ops += [replace(op, rows=rows, experts=experts.count, parameters=op.parameters * experts.count) for op in routed]
    if experts.shared_gate:
        ops.append(_sharing(linear("shared_gate", hidden, 1, False)))
    if experts.shared_ffn:
        up, *rest = _mlp(shape, experts.shared_ffn, "shared_")
        ops += [_sharing(up), *rest, Op("shared_add", "add", hidden, hidden)]
    return ops


def _residual(shape: Architecture, name: str, branch: list[Op]) -> list[Op]:
    placement = shape.norm_placement
    before = [] if placement in ("post", "output") else [norm(shape, f"{name}_norm")]
    inside = [norm(shape, f"{name}_out_norm")] if placement in ("output", "sandwich") else []
    after = [norm(shape, f"{name}_norm")] if placement == "post" else []
    if name == "mlp" and placement == "parallel":
        before = [_sharing(before[0])]
    if name == "mlp" and placement == "parallel-shared":
        before, branch = [], [_sharing(branch[0]), *branch[1:]]
    dropped = dropout(f"{name}_dropout", shape.residual_dropout, shape.hidden)
    return [*before, *branch, *inside, *dropped, Op(f"{name}_add", "add", shape.hidden, shape.hidden), *after]


def block(shape: Architecture, window: int | None = None, routed: bool = False, cross: bool = False) -> list[Op]:
    mlp = _mixture(shape, shape.experts) if routed and shape.experts else _mlp(shape, shape.ffn)
    ops = [
        *_residual(shape, "attention", _self_attention(shape, window)),
        *(_residual(shape, "cross", _cross_attention(shape)) if cross else ()),
        *_residual(shape, "mlp", mlp),
    ]
    return [with_eager_saves(shape, op) for op in ops]
