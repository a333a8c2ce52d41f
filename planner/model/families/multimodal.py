"""Models that join a decoder, in `text_config`, with towers for images and sound."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from planner.model.dimensions import Architecture
from planner.model.families import latent, llama, llama_like, towers
from planner.model.families.gemma4 import gemma4_text
from planner.model.families.hybrid import qwen3_5_moe_text, qwen3_5_text
from planner.model.families.llama import Defaults, base, biased
from planner.model.families.moe import qwen_experts
from planner.model.keys import Keys
from planner.model.tower import Tower

Reader = Callable[[Keys], Architecture]

_MISTRAL_SMALL = {
    "hidden_size": 5120,
    "intermediate_size": 32768,
    "num_hidden_layers": 40,
    "head_dim": 128,
    "vocab_size": 131072,
    "sliding_window": None,
}
_MISTRAL_DECODERS = {
    name: (llama.READERS | llama_like.READERS | latent.READERS)[name] for name in ("mistral", "ministral3", "mistral4")
}


def _joined(keys: Keys, family: str, text: Architecture, parts: list[Tower], tied: bool = False) -> Architecture:
    return replace(
        text,
        family=family,
        decoder_family=text.family,
        tied=keys.flag("tie_word_embeddings", tied),
        towers=tuple(layer for tower in parts for layer in tower.layers()),
        block_path="model.language_model.layers",
    )


def _qwen2_vl(keys: Keys, family: str, tower: Callable[[Keys], Tower]) -> Architecture:
    """Older configs have the decoder's keys at the top."""
    text_keys = keys.part("text_config") if keys.config.get("text_config") else keys
    defaults = Defaults(152064, 8192, 29568, 80, 64, 8, positions=32768, rope_theta=1e6, norm_eps=1e-5)
    text = replace(base(text_keys, "qwen2", defaults), qkv_bias=True)
    shape = _joined(keys, family, text, [tower(keys.part("vision_config"))])
    return replace(shape, tied=shape.tied or text.tied)


def _qwen3_vl_text(keys: Keys) -> Architecture:
    defaults = Defaults(151936, 4096, 22016, 32, 32, 32, 128, 128000, rope_theta=5e5)
    return replace(biased(keys, base(keys, "qwen3", defaults)), qk_norm="head")


def _qwen3_vl_moe_text(keys: Keys) -> Architecture:
    defaults = Defaults(151936, 2048, 5632, 24, 16, 16, positions=128000, rope_theta=5e5)
    shape = biased(keys, base(keys, "qwen3_moe", defaults))
    return replace(shape, qk_norm="head", experts=qwen_experts(keys, shape, 60, 4, 1408))


def _qwen3(keys: Keys, family: str, text: Reader, deep_stack: bool) -> Architecture:
    return _joined(keys, family, text(keys.part("text_config")), [towers.qwen3(keys.part("vision_config"), deep_stack)])


def _llama4(keys: Keys) -> Architecture:
    text = llama_like.llama4_text(keys.part("text_config"))
    shape = _joined(keys, "llama4", text, [towers.llama4(keys.part("vision_config"), text.hidden)])
    return replace(shape, tied=text.tied, block_path="language_model.model.layers")


def _gemma3(keys: Keys) -> Architecture:
    text = llama.gemma3_text(keys.part("text_config"))
    tower = towers.siglip(keys.part("vision_config"), text.hidden, keys.count("mm_tokens_per_image", 256))
    return _joined(keys, "gemma3", text, [tower], tied=True)


def _gemma4(keys: Keys) -> Architecture:
    text = gemma4_text(keys.part("text_config"))
    tokens = keys.count("vision_soft_tokens_per_image", 280)
    parts = []
    if keys.config.get("vision_config") is not None:
        parts.append(towers.gemma4_vision(keys.part("vision_config"), text.hidden, tokens))
    if keys.config.get("audio_config") is not None:
        parts.append(towers.gemma4_audio(keys.part("audio_config"), text.hidden))
    return _joined(keys, "gemma4", text, parts, tied=True)


def _mistral3(keys: Keys) -> Architecture:
    text_keys = keys.part("text_config") if keys.config.get("text_config") else Keys(_MISTRAL_SMALL, keys.where)
    text = _MISTRAL_DECODERS[text_keys.choice("model_type", "mistral", tuple(_MISTRAL_DECODERS))](text_keys)
    vision = keys.part("vision_config")
    merge = keys.count("spatial_merge_size", 2)
    bias = keys.flag("multimodal_projector_bias")
    tower = towers.pixtral(vision, text.hidden, merge, bias, patch=16 if vision.config else 14)
    return _joined(keys, "mistral3", text, [tower], tied=True)


def _kimi_k25(keys: Keys) -> Architecture:
    text = latent.deepseek_v3(keys.part("text_config"))
    return _joined(keys, "kimi_k25", text, [towers.moonvit(keys.part("vision_config"), text.hidden)], tied=True)


READERS: dict[str, Reader] = {
    "qwen2_vl": partial(_qwen2_vl, family="qwen2_vl", tower=towers.qwen2),
    "qwen2_5_vl": partial(_qwen2_vl, family="qwen2_5_vl", tower=towers.qwen2_5),
    "qwen3_vl": partial(_qwen3, family="qwen3_vl", text=_qwen3_vl_text, deep_stack=True),
    "qwen3_vl_moe": partial(_qwen3, family="qwen3_vl_moe", text=_qwen3_vl_moe_text, deep_stack=True),
    "qwen3_5": partial(_qwen3, family="qwen3_5", text=qwen3_5_text, deep_stack=False),
    "qwen3_5_moe": partial(_qwen3, family="qwen3_5_moe", text=qwen3_5_moe_text, deep_stack=False),
    "llama4": _llama4,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "mistral3": _mistral3,
    "kimi_k25": _kimi_k25,
}
