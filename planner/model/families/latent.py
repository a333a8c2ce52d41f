"""Decoders after DeepSeek's: latent, sparse or compressed attention, and many small experts."""

from __future__ import annotations

from dataclasses import replace

from planner.model.dimensions import Architecture, Compressed, Experts, Indexer, Latent
from planner.model.families.common import layer_kinds, rotary_fraction
from planner.model.families.llama import Defaults, base, biased
from planner.model.families.moe import fine_grained, grouped, routed_experts
from planner.model.keys import Keys

DEEPSEEK_LATENT = Latent(q_rank=1536, kv_rank=512, rope_dim=64, value_dim=128)
_V3 = Defaults(129280, 7168, 18432, 61, 128, head_dim=64, positions=4096)
_SPARSE = "compressed_sparse_attention"
_HEAVY = "heavily_compressed_attention"
_V4_KINDS = {0: "sliding_attention", 4: _SPARSE, 128: _HEAVY}


def with_latent(
    keys: Keys, shape: Architecture, experts: Experts, usual: Latent = DEEPSEEK_LATENT, unrotated: int = 128
) -> Architecture:
    latent = Latent(
        q_rank=keys.optional("q_lora_rank", usual.q_rank),
        kv_rank=keys.count("kv_lora_rank", usual.kv_rank),
        rope_dim=keys.count("qk_rope_head_dim", usual.rope_dim),
        value_dim=keys.count("v_head_dim", usual.value_dim),
    )
    head_dim = keys.count("qk_nope_head_dim", unrotated) + latent.rope_dim
    return replace(biased(keys, shape), kv_heads=shape.heads, head_dim=head_dim, latent=latent, experts=experts)


def _deepseek_v2(keys: Keys) -> Architecture:
    shape = replace(base(keys, "deepseek_v2", Defaults(vocab=102400, head_dim=64)), mlp_bias=keys.flag("mlp_bias"))
    experts = grouped(keys, routed_experts(keys, shape, 64, None), 1, 1)
    return with_latent(keys, shape, fine_grained(keys, experts, ffn=1407, shared=2, dense=0))


def deepseek_v3(keys: Keys, family: str = "deepseek_v3", defaults: Defaults = _V3) -> Architecture:
    shape = base(keys, family, defaults)
    experts = grouped(keys, routed_experts(keys, shape, 256, 8), 8, 4)
    return with_latent(keys, shape, fine_grained(keys, experts, ffn=2048, shared=1, dense=3))


def _mistral4(keys: Keys) -> Architecture:
    shape = base(keys, "mistral4", Defaults(131072, 4096, 12288, 36, 32, head_dim=128, positions=1048576))
    experts = fine_grained(keys, grouped(keys, routed_experts(keys, shape, 128, 4), 1, 1), ffn=2048, shared=1, dense=0)
    return with_latent(keys, shape, experts, replace(DEEPSEEK_LATENT, q_rank=1024, kv_rank=256), unrotated=64)


def _glm4_moe_lite(keys: Keys) -> Architecture:
    defaults = Defaults(154880, 2048, 10240, 47, 20, head_dim=64, positions=202752, norm_eps=1e-5)
    shape = base(keys, "glm4_moe_lite", defaults)
    experts = fine_grained(keys, grouped(keys, routed_experts(keys, shape, 64, 4), 1, 1), ffn=1536, shared=1, dense=1)
    if not keys.config.get("mlp_layer_types"):  # transformers does not read first_k_dense_replace
        experts = replace(experts, layers=tuple(index > 0 for index in range(shape.layers)))
    return with_latent(keys, shape, experts, replace(DEEPSEEK_LATENT, q_rank=768, value_dim=256), unrotated=192)


def _indexer(keys: Keys, heads: int, top_k: int) -> Indexer:
    return Indexer(
        heads=keys.count("index_n_heads", heads),
        head_dim=keys.count("index_head_dim", 128),
        top_k=keys.count("index_topk", top_k),
    )


def _deepseek_v32(keys: Keys) -> Architecture:
    shape = deepseek_v3(keys, "deepseek_v32", replace(_V3, positions=163840))
    return replace(shape, indexer=_indexer(keys, 64, 2048))


def _indexer_kinds(keys: Keys, layers: int) -> list[str]:
    """By block, whether it has an indexer ("full") or takes the last one's choice ("shared")."""
    period = max(1, keys.count("index_topk_freq", 1, least=0))
    offset = keys.count("index_skip_topk_offset", 2, least=0)
    pattern = keys.text("index_topk_pattern", "")
    if pattern and (len(pattern) != layers or set(pattern) - set("FS")):
        keys.refuse(f"index_topk_pattern is {pattern!r:.60}", f"Write F or S for each of the {layers} blocks.")

    def usual(index: int) -> str:
        has_own = pattern[index] == "F" if pattern else max(index - offset + 1, 0) % period == 0
        return "full" if has_own else "shared"

    return layer_kinds(keys, layers, usual, ("full", "shared"), "indexer_types")


def _glm5(keys: Keys) -> Architecture:
    defaults = Defaults(154880, 6144, 12288, 78, 64, head_dim=64, positions=202752, norm_eps=1e-5)
    shape = base(keys, "glm_moe_dsa", defaults)
    experts = fine_grained(keys, grouped(keys, routed_experts(keys, shape, 256, 8), 1, 1), ffn=2048, shared=1, dense=3)
    indexer = _indexer(keys, 32, 2048)
    shape = with_latent(keys, shape, experts, replace(DEEPSEEK_LATENT, q_rank=2048, value_dim=256), unrotated=192)
    variants = {
        kind: replace(shape, indexer=replace(indexer, borrowed=kind == "shared")) for kind in ("full", "shared")
    }
    return replace(variants["full"], variants=tuple(variants[kind] for kind in _indexer_kinds(keys, shape.layers)))


def _compression_kinds(keys: Keys, layers: int) -> list[str]:
    """A list may go on to name the layers of multi-token prediction."""
    ratios = keys.items("compress_ratios", int)
    if ratios and (set(ratios) - set(_V4_KINDS) or len(ratios) < layers):
        keys.refuse(f"compress_ratios is {ratios!r:.60}", f"Write 0, 4 or 128 for each of the {layers} blocks.")

    def usual(index: int) -> str:
        return _V4_KINDS[ratios[index]] if ratios else _SPARSE if index > 2 and index % 2 else _HEAVY

    return layer_kinds(keys, layers, usual, tuple(_V4_KINDS.values()))


def _deepseek_v4(keys: Keys) -> Architecture:
    shape = base(keys, "deepseek_v4", Defaults(129280, 4096, 2048, 43, 64, 1, 512, 1048576))
    ffn = keys.count("moe_intermediate_size", shape.ffn)
    window = keys.count("sliding_window", 128)
    shape = replace(
        shape,
        kv_heads=1,
        sinks=True,
        streams=keys.count("hc_mult", 4, least=2),
        windows=(window,) * shape.layers,
        mlp_bias=keys.flag("mlp_bias"),
        rotary_fraction=rotary_fraction(keys, keys.count("qk_rope_head_dim", 64) / shape.head_dim),
        experts=replace(routed_experts(keys, shape, 256, 6), ffn=ffn, shared_ffn=ffn),
    )
    local = Compressed(
        rate=0,
        q_rank=keys.count("q_lora_rank", 1024),
        out_groups=keys.count("o_groups", 8),
        out_rank=keys.count("o_lora_rank", 1024),
    )
    keys.quotient(shape.heads * shape.head_dim, local.out_groups, "o_groups must divide the heads' width")
    rates = keys.part("compress_rates")
    sparse = replace(local, rate=keys.count("compress_rate_csa", rates.count(_SPARSE, 4)))
    heavy = replace(local, rate=keys.count("compress_rate_hca", rates.count(_HEAVY, 128)))
    variants = {
        "sliding_attention": replace(shape, compressed=local),
        _SPARSE: replace(shape, compressed=sparse, indexer=_indexer(keys, 64, 512)),
        _HEAVY: replace(shape, compressed=heavy),
    }
    return replace(variants[_SPARSE], variants=tuple(variants[kind] for kind in _compression_kinds(keys, shape.layers)))


READERS = {
    "deepseek_v2": _deepseek_v2,
    "deepseek_v3": deepseek_v3,
    "kimi_k2": deepseek_v3,
    "mistral4": _mistral4,
    "glm4_moe_lite": _glm4_moe_lite,
    "deepseek_v32": _deepseek_v32,
    "glm_moe_dsa": _glm5,
    "deepseek_v4": _deepseek_v4,
}
