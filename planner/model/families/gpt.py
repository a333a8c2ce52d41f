"""GPT-2 and the decoders of its generation: layer norms and a two-matmul MLP."""

from __future__ import annotations

from dataclasses import replace

from planner.model.dimensions import Architecture, NormPlacement
from planner.model.families.common import activation, head_size, refuse_cross_attention, rope_number
from planner.model.keys import Keys


def classic(keys: Keys, family: str, layers: int, hidden: int, heads: int, vocab: int, tied: bool) -> Architecture:
    """The original block: biases everywhere, learned positions and an MLP four times as wide."""
    return Architecture(
        family=family,
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=heads,
        head_dim=head_size(keys, hidden, heads),
        ffn=4 * hidden,
        vocab=keys.count("vocab_size", vocab),
        max_positions=2048,
        tied=keys.flag("tie_word_embeddings", tied),
        activation="gelu",
        gated=False,
        norm="layer_norm",
        norm_vectors=2,
        norm_eps=keys.number("layer_norm_epsilon layer_norm_eps", 1e-5),
        position="learned",
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        fused_qkv=True,
        block_path="transformer.h",
    )


def _gpt2(keys: Keys) -> Architecture:
    refuse_cross_attention(keys)
    layers, hidden = keys.layers("num_hidden_layers n_layer", 12), keys.count("hidden_size n_embd", 768)
    return replace(
        classic(keys, "gpt2", layers, hidden, keys.count("num_attention_heads n_head", 12), 50257, tied=True),
        ffn=keys.optional("n_inner") or 4 * hidden,
        max_positions=keys.count("max_position_embeddings n_positions", 1024),
        activation=activation(keys, "activation_function", "gelu_new"),
        embedding_dropout=keys.share("embd_pdrop", 0.1),
        attention_dropout=keys.share("attn_pdrop", 0.1),
        residual_dropout=keys.share("resid_pdrop", 0.1),
    )


def _gpt_neox(keys: Keys) -> Architecture:
    layers, hidden = keys.layers("num_hidden_layers", 44), keys.count("hidden_size", 6144)
    bias, dropout = keys.flag("attention_bias", True), keys.share("hidden_dropout")
    return replace(
        classic(keys, "gpt_neox", layers, hidden, keys.count("num_attention_heads", 64), 50432, tied=False),
        ffn=keys.count("intermediate_size", 24576),
        max_positions=keys.count("max_position_embeddings", 2048),
        activation=activation(keys, "hidden_act", "gelu"),
        norm_placement="parallel" if keys.flag("use_parallel_residual", True) else "pre",
        position="rope",
        rope_theta=rope_number(keys, "rope_theta rotary_emb_base", 10_000),
        rotary_fraction=rope_number(keys, "partial_rotary_factor rotary_pct", 0.25),
        qkv_bias=bias,
        out_bias=bias,
        embedding_dropout=dropout,
        attention_dropout=keys.share("attention_dropout"),
        residual_dropout=dropout,
        block_path="gpt_neox.layers",
    )


def _opt(keys: Keys) -> Architecture:
    layers, hidden = keys.layers("num_hidden_layers", 12), keys.count("hidden_size", 768)
    bias, norm_first = keys.flag("enable_bias", True), keys.flag("do_layer_norm_before", True)
    embedding_width = keys.optional("word_embed_proj_dim")
    return replace(
        classic(keys, "opt", layers, hidden, keys.count("num_attention_heads", 12), 50272, tied=True),
        ffn=keys.count("ffn_dim", 3072),
        max_positions=keys.count("max_position_embeddings", 2048),
        position_offset=2,
        embedding_width=None if embedding_width == hidden else embedding_width,
        activation=activation(keys, "activation_function", "relu"),
        norm_vectors=2 if keys.flag("layer_norm_elementwise_affine", True) else 0,
        norm_placement="pre" if norm_first else "post",
        final_norm=not keys.flag("_remove_final_layer_norm") and norm_first,
        qkv_bias=bias,
        out_bias=bias,
        mlp_bias=bias,
        fused_qkv=False,
        attention_dropout=keys.share("attention_dropout"),
        residual_dropout=keys.share("dropout", 0.1),
        block_path="model.decoder.layers",
    )


def _bloom(keys: Keys) -> Architecture:
    layers, hidden = keys.layers("num_hidden_layers n_layer", 2), keys.count("n_embed hidden_size", 64)
    return replace(
        classic(keys, "bloom", layers, hidden, keys.count("num_attention_heads n_head", 8), 250880, tied=True),
        position="alibi",
        embedding_norm=True,
        attention_dropout=keys.share("attention_dropout"),
        residual_dropout=keys.share("hidden_dropout"),
    )


def _falcon(keys: Keys) -> Architecture:
    layers, hidden = keys.layers("num_hidden_layers n_layer", 32), keys.count("n_embed hidden_size", 4544)
    heads, bias = keys.count("num_attention_heads n_head", 71), keys.flag("bias")
    grouped, kv_heads = keys.flag("new_decoder_architecture"), keys.optional("num_kv_heads") or heads
    if not grouped:
        kv_heads = 1 if keys.flag("multi_query", True) else heads
    keys.quotient(heads, kv_heads, "num_kv_heads must divide the heads")
    norms = keys.optional("num_ln_in_parallel_attn") or (2 if grouped else 1)
    parallel: NormPlacement = "parallel" if norms == 2 else "parallel-shared"
    return replace(
        classic(keys, "falcon", layers, hidden, heads, 65024, tied=True),
        kv_heads=kv_heads,
        ffn=keys.optional("ffn_hidden_size") or 4 * hidden,
        max_positions=keys.count("max_position_embeddings", 2048),
        activation=activation(keys, "activation", "gelu"),
        norm_placement=parallel if keys.flag("parallel_attn", True) else "pre",
        position="alibi" if keys.flag("alibi") else "rope",
        rope_theta=rope_number(keys, "rope_theta", 10_000),
        qkv_bias=bias,
        out_bias=bias,
        mlp_bias=bias,
        attention_dropout=keys.share("attention_dropout"),
        residual_dropout=keys.share("hidden_dropout"),
    )


def _mpt(keys: Keys) -> Architecture:
    """transformers' port always has ALiBi and no biases. A config that asks otherwise is read as LLM Foundry does."""
    layers, hidden = keys.layers("num_hidden_layers n_layers", 24), keys.count("hidden_size d_model", 2048)
    attention, bias = keys.part("attn_config"), not keys.flag("no_bias", True)
    alibi = attention.flag("alibi", not keys.flag("learned_pos_emb"))
    return replace(
        classic(keys, "mpt", layers, hidden, keys.count("num_attention_heads n_heads", 16), 50368, tied=True),
        ffn=max(1, int(keys.number("expansion_ratio", 4, most=1024) * hidden)),
        max_positions=keys.count("max_seq_len", 2048),
        position="alibi" if alibi else "learned",
        norm_vectors=2 if bias else 1,
        qkv_bias=bias,
        out_bias=bias,
        mlp_bias=bias,
        attention_dropout=attention.share("attn_pdrop"),
        residual_dropout=keys.share("resid_pdrop"),
        block_path="transformer.blocks",
    )


READERS = {"gpt2": _gpt2, "gpt_neox": _gpt_neox, "opt": _opt, "bloom": _bloom, "falcon": _falcon, "mpt": _mpt}
