"""The operators of a block: attention or a recurrent layer, then an MLP or experts, each on the residual stream.

They count rows in tokens; a stack of patches rescales them.
"""

from __future__ import annotations

from dataclasses import replace

from planner.model.attention import cross_attention, self_attention
from planner.model.dimensions import Architecture, Experts
from planner.model.eager import with_eager_saves
from planner.model.graph import Extent, Op
from planner.model.parts import activation_kind, dropout, linear, norm, sharing
from planner.model.recurrent import recurrent_mixer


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
    hidden = shape.hidden
    width = experts.latent or hidden
    rows = Extent(per_token=experts.top_k)
    expert = _mlp(replace(shape, hidden=width, mlp_bias=experts.bias, fused_gate_up=True), experts.ffn, "expert_")
    dispatch = Op("dispatch", "dispatch", width, width, reach=experts.reach)
    routed = [dispatch, *expert, replace(dispatch, name="combine", kind="combine")]
    routed = [replace(op, rows=rows, experts=experts.count, parameters=op.parameters * experts.count) for op in routed]
    if experts.latent:
        down = sharing(linear("latent_down", hidden, width, shape.mlp_bias))
        routed = [down, *routed, linear("latent_up", width, hidden, shape.mlp_bias)]
    ops = [linear("router", hidden, experts.count, experts.bias), *routed]
    if experts.own_norms:
        scales = replace(norm(shape, "router_norm"), parameters=hidden + experts.count)
        ops = [scales, ops[0], norm(shape, "routed_norm"), *routed, norm(shape, "routed_out_norm")]
    if experts.shared_gate:
        ops.append(sharing(linear("shared_gate", hidden, 1, False)))
    if experts.shared_ffn:
        up, *rest = _mlp(shape, experts.shared_ffn, "shared_")
        ops += [up, *rest, norm(shape, "shared_norm")] if experts.own_norms else [sharing(up), *rest]
        ops.append(Op("shared_add", "add", hidden, hidden))
    return ops


def stream_reader(shape: Architecture, name: str, weights: int, scales: int) -> list[Op]:
    """Hyper-connections: so many weights are made from all the residual streams, and some of them sum the streams."""
    width = shape.streams * shape.hidden
    return [
        linear(f"{name}_stream_weights", width, weights, True),
        Op(f"{name}_stream_read", "stream_mix", width, shape.hidden, parameters=scales),
    ]


def _residual(shape: Architecture, name: str, branch: list[Op]) -> list[Op]:
    placement = shape.norm_placement
    before = [] if placement in ("post", "output") else [norm(shape, f"{name}_norm")]
    inside = [norm(shape, f"{name}_out_norm")] if placement in ("output", "sandwich") else []
    after = [norm(shape, f"{name}_norm")] if placement == "post" else []
    if name == "mlp" and placement == "parallel":
        before = [sharing(before[0])]
    if name == "mlp" and placement == "parallel-shared":
        before = []
        branch = [sharing(branch[0]), *branch[1:]]
    dropped = dropout(f"{name}_dropout", shape.residual_dropout, shape.hidden)
    add = Op(f"{name}_add", "add", shape.hidden, shape.hidden)
    if shape.streams > 1:
        before = [*stream_reader(shape, name, (2 + shape.streams) * shape.streams, 3), *before]
        add = replace(add, kind="stream_mix", width_out=shape.streams * shape.hidden)
    return [*before, *branch, *inside, *dropped, add, *after]


def _layer_input(shape: Architecture) -> list[Op]:
    """Gates the block's own embedding of the token by the stream, and adds it."""
    width = shape.layer_embedding
    return [
        linear("layer_input_gate", shape.hidden, width, False),
        Op("layer_input_glu", "glu", 2 * width, width),
        linear("layer_input_up", width, shape.hidden, False),
        norm(shape, "layer_input_norm"),
        Op("layer_input_add", "add", shape.hidden, shape.hidden),
    ]


def block(shape: Architecture, window: int | None = None, routed: bool = False, cross: bool = False) -> list[Op]:
    ops = []
    if shape.recurrent:
        ops += _residual(shape, "attention", recurrent_mixer(shape, shape.recurrent))
    elif shape.has_attention:
        ops += _residual(shape, "attention", self_attention(shape, window))
    if cross:
        ops += _residual(shape, "cross", cross_attention(shape))
    if shape.has_mlp:
        mlp = _mixture(shape, shape.experts) if routed and shape.experts else _mlp(shape, shape.ffn)
        ops += _residual(shape, "mlp", mlp)
    if shape.layer_embedding:
        ops += _layer_input(shape)
    return [with_eager_saves(shape, op) for op in ops]
