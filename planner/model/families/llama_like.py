"""Decoders that differ from Llama, Mixtral or DeepSeek-V3 in a few keys."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from planner.model.dimensions import Architecture
from planner.model.families.common import rotary_fraction, windows
from planner.model.families.llama import Defaults, all_sliding, base, biased
from planner.model.families.moe import fine_grained, grouped, routed_experts
from planner.model.keys import Keys


def _has_rope(keys: Keys, layers: int) -> list[bool]:
    """By block. Despite its name, no_rope_layers is 1 where a block has rotary positions."""
    listed = keys.items("no_rope_layers", int)
    interval = keys.count("no_rope_layer_interval", 4)
    if listed and len(listed) < layers:
        keys.refuse(f"no_rope_layers names {len(listed)} layers of {layers}", "Name every layer, or remove it.")
    return [bool(each) for each in listed[:layers]] or [(index + 1) % interval != 0 for index in range(layers)]


def _with_rope_in(shape: Architecture, has_rope: Sequence[bool]) -> Architecture:
    plain = replace(shape, position="none", qk_norm="none")
    return replace(shape, variants=tuple(shape if each else plain for each in has_rope))


def _smollm3(keys: Keys) -> Architecture:
    defaults = Defaults(128256, 2048, 11008, 36, 16, 4, positions=32768, tied=True, rope_theta=2e6)
    shape = replace(biased(keys, base(keys, "smollm3", defaults)), mlp_bias=keys.flag("mlp_bias"))
    has_rope = _has_rope(keys, shape.layers)
    slides = keys.flag("use_sliding_window")
    local = windows(keys, shape.layers, keys.optional("sliding_window"), lambda index: slides and not has_rope[index])
    return _with_rope_in(replace(shape, windows=local), has_rope)


def llama4_text(keys: Keys) -> Architecture:
    defaults = Defaults(202048, 5120, 8192, 48, 40, 8, 128, 131072, rope_theta=5e5, norm_eps=1e-5)
    shape = biased(keys, base(keys, "llama4_text", defaults))
    has_rope = _has_rope(keys, shape.layers)
    step = keys.count("interleave_moe_layer_step", 1)
    listed = set(keys.items("moe_layers", int))
    routed = listed if keys.config.get("moe_layers") is not None else range(step - 1, shape.layers, step)
    layers = tuple(index in routed for index in range(shape.layers))
    chunk = keys.optional("attention_chunk_size", 8192)
    shape = replace(
        shape,
        ffn=keys.count("intermediate_size_mlp", 16384),
        qk_norm="unscaled" if keys.flag("use_qk_norm", True) else "none",
        windows=windows(keys, shape.layers, chunk, has_rope.__getitem__, "chunked_attention"),
        chunked=True,
        experts=replace(routed_experts(keys, shape, 16, 1), shared_ffn=shape.ffn, layers=layers),
    )
    return _with_rope_in(shape, has_rope)


def _ministral3(keys: Keys) -> Architecture:
    defaults = Defaults(131072, 4096, 14336, 34, 32, 8, 128, 262144, rope_theta=1e6, norm_eps=1e-5)
    return all_sliding(base(keys, "ministral3", defaults), keys.optional("sliding_window"))


def _nemotron(keys: Keys) -> Architecture:
    shape = base(keys, "nemotron", Defaults(256000, 6144, 24576, 32, 48, positions=4096, activation="relu2"))
    return replace(
        biased(keys, shape),
        gated=False,
        norm="layer_norm",
        norm_vectors=2,
        norm_eps=keys.number("norm_eps", 1e-5),
        mlp_bias=keys.flag("mlp_bias"),
        rotary_fraction=rotary_fraction(keys, 0.5),
    )


def _granite(keys: Keys) -> Architecture:
    return replace(biased(keys, base(keys, "granite", Defaults())), mlp_bias=keys.flag("mlp_bias"))


def _granite_moe(keys: Keys, family: str = "granitemoe", shared_ffn: int = 0) -> Architecture:
    shape = replace(biased(keys, base(keys, family, Defaults())), fused_gate_up=True)
    return replace(shape, experts=replace(routed_experts(keys, shape, 8, 2), shared_ffn=shared_ffn))


def _granite_moe_shared(keys: Keys) -> Architecture:
    return _granite_moe(keys, "granitemoeshared", keys.count("shared_intermediate_size", 0, least=0))


def _glm4(keys: Keys) -> Architecture:
    return replace(
        base(keys, "glm4", Defaults(151552, 4096, 13696, 40, 32, 2, 128, 131072, norm_eps=1.5625e-7)),
        qkv_bias=keys.flag("attention_bias", True),
        norm_placement="sandwich",
        fused_gate_up=True,
        rotary_fraction=rotary_fraction(keys, 0.5),
    )


def _glm4_moe(keys: Keys) -> Architecture:
    heads = keys.count("num_attention_heads", 96)
    head_dim = max(1, keys.count("hidden_size", 4096) // heads)  # they need not divide
    shape = base(keys, "glm4_moe", Defaults(151552, 4096, 10944, 46, heads, 8, head_dim, 131072, norm_eps=1e-5))
    experts = grouped(keys, routed_experts(keys, shape, 128, 8), 1, 1)
    return replace(
        shape,
        qkv_bias=keys.flag("attention_bias"),
        qk_norm="head" if keys.flag("use_qk_norm") else "none",
        rotary_fraction=rotary_fraction(keys, 0.5),
        experts=fine_grained(keys, experts, ffn=1408, shared=1, dense=1),
    )


def _minimax_m2(keys: Keys) -> Architecture:
    shape = base(keys, "minimax_m2", Defaults(200064, 3072, 1536, 62, 48, 8, 128, 196608, rope_theta=5e6))
    fraction = rotary_fraction(keys, keys.count("rotary_dim", shape.head_dim) / shape.head_dim)
    return replace(shape, qk_norm="full", rotary_fraction=fraction, experts=routed_experts(keys, shape, 256, 8))


READERS = {
    "smollm3": _smollm3,
    "llama4_text": llama4_text,
    "ministral3": _ministral3,
    "nemotron": _nemotron,
    "granite": _granite,
    "granitemoe": _granite_moe,
    "granitemoeshared": _granite_moe_shared,
    "glm4": _glm4,
    "glm4_moe": _glm4_moe,
    "minimax_m2": _minimax_m2,
}
