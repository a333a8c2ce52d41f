"""The operators of a block's attention: grouped-query, latent, compressed, and across to an encoder."""

from __future__ import annotations

from dataclasses import replace

from planner.model.dimensions import Architecture, Compressed, Indexer, Latent
from planner.model.graph import Attention, Extent, Op, Sparsity
from planner.model.parts import linear, norm, sharing


def self_attention(shape: Architecture, window: int | None) -> list[Op]:
    if shape.compressed:
        return _compressed_attention(shape, shape.compressed, window)
    projections = _latent_projections(shape, shape.latent) if shape.latent else _projections(shape)
    core = _core(shape, window)
    if shape.latent and (indexer := shape.indexer):
        latent = shape.latent
        sparsity = Sparsity(indexer.top_k, 1, latent.kv_rank + latent.rope_dim, latent.kv_rank)
        core = replace(core, kind="sparse_attention", sparsity=sparsity)
        if not indexer.borrowed:
            keys = sharing(linear("index_keys", shape.hidden, indexer.head_dim, False))
            keys_norm = norm(replace(shape, norm="layer_norm", norm_vectors=2), "index_keys_norm", indexer.head_dim)
            projections += [keys, keys_norm, *_index(shape, indexer, latent.q_rank or shape.hidden, 1)]
    gate = [Op("attention_gate", "gate", 2 * core.width_out, core.width_out, split="local")] * shape.attention_gate
    return [*projections, core, *gate, _output(shape, core.width_out)]


def cross_attention(shape: Architecture) -> list[Op]:
    """Every decoder block reads the same encoder output, so none saves a copy of its own."""
    width = shape.heads * shape.head_dim
    keys_and_values = linear("kv", shape.hidden, 2 * width, shape.qkv_bias, "column", parts=2)
    ops = [
        linear("q", shape.hidden, width, shape.qkv_bias, "column"),
        sharing(_less_key_bias(shape, keys_and_values)),
        _core(replace(shape, causal=False, position="learned"), None),
        _output(shape, width),
    ]
    return [replace(op, name=f"cross_{op.name}") for op in ops]


def _less_key_bias(shape: Architecture, op: Op) -> Op:
    return op if shape.key_bias else replace(op, parameters=op.parameters - shape.kv_heads * shape.head_dim)


def _output(shape: Architecture, width: int) -> Op:
    return linear("attention_out", width, shape.hidden, shape.out_bias, "row")


def _core(shape: Architecture, window: int | None) -> Op:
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
        chunked=shape.chunked and window is not None,
    )
    width_in = (shape.heads + shape.kv_heads) * shape.head_dim + shape.kv_heads * value_dim
    sinks = shape.heads * shape.sinks
    width_out = shape.heads * value_dim
    return Op("attention", "attention", width_in, width_out, split="local", parameters=sinks, attention=attention)


def _projections(shape: Architecture) -> list[Op]:
    queries = shape.heads * shape.head_dim
    keys = shape.kv_heads * shape.head_dim
    width = queries * (1 + shape.attention_gate) + shape.kv_projections * keys
    parts = 1 if shape.fused_qkv else 1 + shape.kv_projections
    ops = [_less_key_bias(shape, linear("qkv", shape.hidden, width, shape.qkv_bias, "column", parts))]
    has_keys = shape.kv_projections > 0
    qk = queries + keys * has_keys
    if shape.qk_norm != "none":
        scales = {"full": qk, "head": (1 + has_keys) * shape.head_dim, "unscaled": 0}[shape.qk_norm]
        ops.append(Op("qk_norm", shape.norm, qk, qk, split="local", parameters=shape.norm_vectors * scales, parts=2))
    if shape.value_norm and has_keys:
        ops.append(Op("value_norm", shape.norm, keys, keys, split="local"))
    if shape.position == "rope":
        rotated = max(1, int(qk * min(shape.rotary_fraction, 1)))
        ops.append(Op("rope", "rope", rotated, rotated, split="local"))
    return ops


def _low_rank_queries(shape: Architecture, rank: int) -> list[Op]:
    return [
        linear("q_down", shape.hidden, rank, shape.qkv_bias),
        norm(shape, "q_norm", rank),
        linear("q_up", rank, shape.heads * shape.head_dim, False, "column"),
    ]


def _latent_projections(shape: Architecture, latent: Latent) -> list[Op]:
    rotated = (shape.heads + 1) * latent.rope_dim
    keys_and_values = shape.heads * (shape.head_dim - latent.rope_dim + latent.value_dim)
    queries = [linear("q", shape.hidden, shape.heads * shape.head_dim, False, "column")]
    return [
        *(_low_rank_queries(shape, latent.q_rank) if latent.q_rank else queries),
        sharing(linear("kv_down", shape.hidden, latent.kv_rank + latent.rope_dim, shape.qkv_bias)),
        norm(shape, "kv_norm", latent.kv_rank),
        linear("kv_up", latent.kv_rank, keys_and_values, False, "column"),
        *[Op("rope", "rope", rotated, rotated, split="local")] * (shape.position == "rope"),
    ]


def _index(shape: Architecture, indexer: Indexer, q_rank: int, compression: int) -> list[Op]:
    """The indexer's queries, its weight for each head, and its choice of keys. tp splits none of them."""
    queries = indexer.heads * indexer.head_dim
    sparsity = Sparsity(indexer.top_k, compression, indexer.head_dim, 1)
    return [
        sharing(linear("index_queries", q_rank, queries, False)),
        sharing(linear("index_weights", shape.hidden, indexer.heads, False)),
        Op("indexer", "indexer", queries, indexer.top_k, sparsity=sparsity),
    ]


def _compressor(shape: Architecture, name: str, width: int, rate: int) -> list[Op]:
    """Pools each `rate` tokens into one key by learned weights. Beside an indexer, neighbouring pools overlap."""
    projected = width * (2 if shape.indexer else 1)
    return [
        sharing(linear(name, shape.hidden, 2 * projected, False, parts=2)),
        Op(f"{name}_pool", "gate", 2 * projected, projected, parameters=rate * projected),
        replace(norm(shape, f"{name}_norm", width), rows=Extent(per_token=1 / rate)),
    ]


def _compressed_attention(shape: Architecture, layer: Compressed, window: int | None) -> list[Op]:
    """One key, which is the value too, serves all heads: those of a window, and pooled ones from before it."""
    queries = shape.heads * shape.head_dim
    rotated = max(1, int(2 * queries * min(shape.rotary_fraction, 1)))  # the output is rotated back
    ops = [
        *_low_rank_queries(shape, layer.q_rank),
        Op("qk_norm", shape.norm, queries, queries, split="local"),
        sharing(linear("kv_down", shape.hidden, shape.head_dim, False)),
        norm(shape, "kv_norm", shape.head_dim),
        Op("rope", "rope", rotated, rotated, split="local"),
    ]
    core = _core(shape, window)
    if layer.rate:
        ops += _compressor(shape, "compress", shape.head_dim, layer.rate)
        sparsity = Sparsity(shape.indexer.top_k if shape.indexer else None, layer.rate, shape.head_dim, shape.head_dim)
        core = replace(core, kind="sparse_attention", sparsity=sparsity)
    if shape.indexer:
        ops += _compressor(shape, "index_keys", shape.indexer.head_dim, layer.rate)
        ops += _index(shape, shape.indexer, layer.q_rank, layer.rate)
    # Each group of heads has a matrix of its own, which is as much work as one matrix from all of them.
    grouped = linear("attention_groups", queries, layer.out_rank, False, "row")
    return [*ops, core, grouped, linear("attention_out", layer.out_groups * layer.out_rank, shape.hidden, False)]
