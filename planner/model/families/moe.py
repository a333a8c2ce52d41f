"""Decoders with routed experts."""

from __future__ import annotations

from dataclasses import replace

from planner.model.dimensions import Architecture, Experts
from planner.model.families.common import layer_kinds, windows
from planner.model.families.llama import Defaults, all_sliding, base, biased, qwen_window
from planner.model.keys import Keys


def routed_experts(keys: Keys, shape: Architecture, count: int, top_k: int | None) -> Experts:
    """Experts in every block, as wide as the MLP."""
    count = keys.count("n_routed_experts num_local_experts num_experts", count)
    top_k = keys.count("num_experts_per_tok num_experts_per_token", top_k)
    if top_k > count:
        keys.refuse(f"num_experts_per_tok is {top_k}, but there are {count} experts", "Correct one of the two.")
    return Experts(count=count, top_k=top_k, ffn=shape.ffn, layers=(True,) * shape.layers)


_MIXTRAL = Defaults(ffn=14336, kv_heads=8, positions=131072, rope_theta=1e6, norm_eps=1e-5)


def _mixtral(keys: Keys) -> Architecture:
    shape = all_sliding(base(keys, "mixtral", _MIXTRAL), keys.optional("sliding_window"))
    return replace(shape, experts=routed_experts(keys, shape, 8, 2))


def _phimoe(keys: Keys) -> Architecture:
    shape = biased(keys, base(keys, "phimoe", replace(_MIXTRAL, vocab=32064, ffn=6400)))
    return replace(
        all_sliding(shape, keys.optional("sliding_window")),
        norm="layer_norm",
        norm_vectors=2,
        head_bias=keys.flag("lm_head_bias"),
        experts=routed_experts(keys, shape, 16, 2),
    )


def _olmoe(keys: Keys) -> Architecture:
    shape = biased(keys, base(keys, "olmoe", Defaults(50304, 2048, 2048, 16, 16, positions=4096, norm_eps=1e-5)))
    return replace(shape, qk_norm="full", experts=routed_experts(keys, shape, 64, 8))


def qwen_experts(keys: Keys, shape: Architecture, count: int, top_k: int, ffn: int) -> Experts:
    dense, step = set(keys.items("mlp_only_layers", int)), keys.count("decoder_sparse_step", 1)
    layers = tuple(index not in dense and (index + 1) % step == 0 for index in range(shape.layers))
    return replace(
        routed_experts(keys, shape, count, top_k), ffn=keys.count("moe_intermediate_size", ffn), layers=layers
    )


def _qwen2_moe(keys: Keys) -> Architecture:
    shape = base(keys, "qwen2_moe", Defaults(151936, 2048, 5632, 24, 16, 16, positions=32768))
    shared_ffn = keys.count("shared_expert_intermediate_size", 5632, least=0)
    last = keys.count("max_window_layers", 28, least=0)
    return replace(
        shape,
        qkv_bias=keys.flag("qkv_bias", True),
        windows=windows(keys, shape.layers, qwen_window(keys), lambda index: index % 2 == 0 and index < last),
        experts=replace(qwen_experts(keys, shape, 60, 4, 1408), shared_ffn=shared_ffn, shared_gate=True),
    )


def _qwen3_moe(keys: Keys) -> Architecture:
    shape = biased(keys, base(keys, "qwen3_moe", Defaults(151936, 2048, 6144, 24, 32, 4, positions=32768)))
    return replace(
        all_sliding(shape, qwen_window(keys)), qk_norm="head", experts=qwen_experts(keys, shape, 128, 8, 768)
    )


def fine_grained(keys: Keys, experts: Experts, ffn: int, shared: int, dense: int) -> Experts:
    """DeepSeek's keys: narrow experts, some of them shared, after the first dense blocks."""
    ffn = keys.count("moe_intermediate_size", ffn)
    dense = keys.count("first_k_dense_replace", dense, least=0)
    period = keys.count("moe_layer_freq", 1)

    def usual(index: int) -> str:
        return "sparse" if index >= dense and index % period == 0 else "dense"

    kinds = layer_kinds(keys, len(experts.layers), usual, ("dense", "sparse"), "mlp_layer_types")
    shared = keys.optional("n_shared_experts num_shared_experts", shared, least=0) or 0
    return replace(experts, ffn=ffn, shared_ffn=ffn * shared, layers=tuple(kind == "sparse" for kind in kinds))


def grouped(keys: Keys, experts: Experts, groups: int, chosen: int) -> Experts:
    reach = (keys.optional("topk_group", chosen) or 1) / (keys.optional("n_group num_expert_group", groups) or 1)
    return replace(experts, reach=min(1, reach))


def _gpt_oss(keys: Keys) -> Architecture:
    defaults = Defaults(201088, 2880, 2880, 36, 64, 8, 64, 131072, rope_theta=150_000, norm_eps=1e-5)
    shape = biased(keys, base(keys, "gpt_oss", defaults), True)
    return replace(
        shape,
        sinks=True,
        windows=windows(keys, shape.layers, keys.optional("sliding_window", 128), lambda index: index % 2 == 0),
        experts=replace(routed_experts(keys, shape, 128, 4), bias=True),
    )


READERS = {
    "mixtral": _mixtral,
    "phimoe": _phimoe,
    "olmoe": _olmoe,
    "qwen2_moe": _qwen2_moe,
    "qwen3_moe": _qwen3_moe,
    "gpt_oss": _gpt_oss,
}
