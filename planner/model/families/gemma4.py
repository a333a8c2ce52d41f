"""Gemma 4's decoder, whose local and global blocks differ in their heads."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from planner.model.dimensions import Architecture, Experts
from planner.model.families.common import FULL, layer_kinds
from planner.model.families.llama import Defaults, base, biased
from planner.model.keys import Keys

_SLIDING = "sliding_attention"


def _experts(keys: Keys, shape: Architecture) -> Experts:
    """They run beside the dense MLP, which is thus a shared expert."""
    count = keys.count("num_experts", None)
    top_k = keys.count("top_k_experts", None)
    if top_k > count:
        keys.refuse(f"top_k_experts is {top_k}, but there are {count} experts", "Correct one of the two.")
    ffn = keys.count("moe_intermediate_size", None)
    layers = (True,) * shape.layers
    return Experts(count=count, top_k=top_k, ffn=ffn, layers=layers, shared_ffn=shape.ffn, own_norms=True)


def _global_block(keys: Keys, local: Architecture) -> Architecture:
    values_are_keys = keys.flag("attention_k_eq_v")
    head_dim = keys.count("global_head_dim", 512)
    kv_heads = keys.optional("num_global_key_value_heads") if values_are_keys else None
    if "per_layer_config" in keys.config:  # transformers saves the same two keys for each global block
        saved = keys.part("per_layer_config")
        last = saved.part(str(next(reversed(list(saved.config)), "none")))
        head_dim = last.count("head_dim", local.head_dim)
        kv_heads = last.optional("num_key_value_heads")
    kv_projections = 1 if values_are_keys else 2
    return replace(local, head_dim=head_dim, kv_heads=kv_heads or local.kv_heads, kv_projections=kv_projections)


def gemma4_text(keys: Keys) -> Architecture:
    defaults = Defaults(262144, 2304, 9216, 30, 8, 4, 256, 131072, tied=True, activation="gelu_pytorch_tanh")
    shape = biased(keys, base(keys, "gemma4_text", defaults))
    kinds = layer_kinds(keys, shape.layers, lambda index: _SLIDING if (index + 1) % 6 else FULL, (FULL, _SLIDING))
    kinds[-1] = FULL
    window = keys.count("sliding_window", 512)
    local = replace(
        shape,
        norm_placement="sandwich",
        qk_norm="head",
        value_norm=True,
        causal=keys.text("use_bidirectional_attention", "") != "all",
        windows=tuple(window if kind == _SLIDING else None for kind in kinds),
        logit_softcap=keys.number("final_logit_softcapping", 0) or None,
        layer_embedding=keys.optional("hidden_size_per_layer_input", 256, least=0) or 0,
        layer_vocab=keys.count("vocab_size_per_layer_input", 262144, least=0),
        experts=_experts(keys, shape) if keys.flag("enable_moe_block") else None,
    )
    own = {_SLIDING: local, FULL: _global_block(keys, local)}
    first_borrower = shape.layers - keys.count("num_kv_shared_layers", 0, least=0)
    ffn = shape.ffn * (2 if keys.flag("use_double_wide_mlp") else 1)

    @cache
    def borrowing(kind: str) -> Architecture:
        experts = local.experts and replace(local.experts, shared_ffn=ffn)
        return replace(own[kind], kv_projections=0, ffn=ffn, experts=experts)

    variants = (own[kind] if index < first_borrower else borrowing(kind) for index, kind in enumerate(kinds))
    return replace(local, variants=tuple(variants))


READERS = {"gemma4_text": gemma4_text}
