"""Llama and the dense decoders that share its key names."""

from __future__ import annotations

from dataclasses import dataclass, replace

from planner.model.dimensions import Architecture
from planner.model.families.common import activation, head_size, rope_number, windows
from planner.model.keys import Keys


@dataclass(frozen=True)
class Defaults:
    """transformers' values for absent keys. These are Llama's."""

    vocab: int = 32000
    hidden: int = 4096
    ffn: int = 11008
    layers: int = 32
    heads: int = 32
    kv_heads: int | None = None  # as many as heads
    head_dim: int | None = None  # hidden over heads
    positions: int = 2048
    tied: bool = False
    rope_theta: float = 10_000.0
    norm_eps: float = 1e-6
    activation: str = "silu"


def base(keys: Keys, family: str, defaults: Defaults) -> Architecture:
    hidden, heads = keys.count("hidden_size", defaults.hidden), keys.count("num_attention_heads", defaults.heads)
    kv_heads = keys.optional("num_key_value_heads", defaults.kv_heads) or heads
    keys.quotient(
        heads, kv_heads, f"num_key_value_heads (by default {defaults.kv_heads or 'all'}) must divide the heads"
    )
    return Architecture(
        family=family,
        layers=keys.layers("num_hidden_layers", defaults.layers),
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=keys.optional("head_dim", defaults.head_dim) or head_size(keys, hidden, heads),
        ffn=keys.count("intermediate_size", defaults.ffn),
        vocab=keys.count("vocab_size", defaults.vocab),
        max_positions=keys.count("max_position_embeddings", defaults.positions),
        tied=keys.flag("tie_word_embeddings", defaults.tied),
        activation=activation(keys, "hidden_activation hidden_act", defaults.activation),
        norm_eps=keys.number("rms_norm_eps layer_norm_eps", defaults.norm_eps),
        rope_theta=rope_number(keys, "rope_theta", defaults.rope_theta),
        attention_dropout=keys.share("attention_dropout"),
    )


def biased(keys: Keys, shape: Architecture, default: bool = False) -> Architecture:
    bias = keys.flag("attention_bias", default)
    return replace(shape, qkv_bias=bias, out_bias=bias)


def all_sliding(shape: Architecture, window: int | None) -> Architecture:
    return replace(shape, windows=(window,) * shape.layers if window else ())


def qwen_window(keys: Keys) -> int | None:
    window = keys.optional("sliding_window", 4096, least=0)
    return window if keys.flag("use_sliding_window") else None


def _llama(keys: Keys) -> Architecture:
    return replace(biased(keys, base(keys, "llama", Defaults())), mlp_bias=keys.flag("mlp_bias"))


def _mistral(keys: Keys, family: str = "mistral") -> Architecture:
    shape = base(keys, family, Defaults(ffn=14336, kv_heads=8, positions=131072))
    return replace(shape, windows=windows(keys, shape.layers, keys.optional("sliding_window", 4096), lambda _: True))


def _qwen(keys: Keys, family: str, head_dim: int | None) -> Architecture:
    shape = base(keys, family, Defaults(vocab=151936, ffn=22016, kv_heads=32, head_dim=head_dim, positions=32768))
    first = keys.count("max_window_layers", 28, least=0)
    return replace(shape, windows=windows(keys, shape.layers, qwen_window(keys), lambda index: index >= first))


def _qwen2(keys: Keys) -> Architecture:
    return replace(_qwen(keys, "qwen2", None), qkv_bias=True)


def _qwen3(keys: Keys) -> Architecture:
    return replace(biased(keys, _qwen(keys, "qwen3", 128)), qk_norm="head")


_GEMMA = Defaults(256000, 3072, 24576, 28, 16, 16, 256, 8192, tied=True, activation="gelu_pytorch_tanh")
_GEMMA2 = replace(_GEMMA, hidden=2304, ffn=9216, layers=26, heads=8, kv_heads=4)


def _gemma(keys: Keys, family: str = "gemma", defaults: Defaults = _GEMMA) -> Architecture:
    return replace(biased(keys, base(keys, family, defaults)), causal=not keys.flag("use_bidirectional_attention"))


def _gemma2(keys: Keys) -> Architecture:
    shape = _gemma(keys, "gemma2", _GEMMA2)
    return replace(
        shape,
        norm_placement="sandwich",
        windows=windows(keys, shape.layers, keys.optional("sliding_window", 4096), lambda index: index % 2 == 0),
        attention_softcap=keys.number("attn_logit_softcapping", 50) or None,
        logit_softcap=keys.number("final_logit_softcapping", 30) or None,
    )


def gemma3_text(keys: Keys) -> Architecture:
    shape = _gemma(keys, "gemma3_text", replace(_GEMMA2, vocab=262208, positions=131072, rope_theta=1e6))
    window, period = (
        keys.optional("sliding_window", 4096),
        keys.count("sliding_window_pattern _sliding_window_pattern", 6),
    )
    return replace(
        shape,
        norm_placement="sandwich",
        qk_norm="head",
        windows=windows(keys, shape.layers, window, lambda index: (index + 1) % period != 0),
        logit_softcap=keys.number("final_logit_softcapping", 0) or None,
    )


def _with_phi_keys(keys: Keys, shape: Architecture, rotary_fraction: float) -> Architecture:
    fraction = rope_number(keys, "partial_rotary_factor", rotary_fraction)
    return replace(shape, rotary_fraction=fraction, residual_dropout=keys.share("resid_pdrop"))


def _phi(keys: Keys) -> Architecture:
    shape = base(keys, "phi", Defaults(51200, 2048, 8192, 24, norm_eps=1e-5, activation="gelu_new"))
    return replace(
        _with_phi_keys(keys, shape, 0.5),
        gated=False,
        norm="layer_norm",
        norm_vectors=2,
        norm_placement="parallel-shared",
        qk_norm="head" if keys.flag("qk_layernorm") else "none",
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        head_bias=True,
        embedding_dropout=keys.share("embd_pdrop"),
    )


def _phi3(keys: Keys) -> Architecture:
    shape = _with_phi_keys(keys, base(keys, "phi3", Defaults(32064, 3072, 8192, positions=4096, norm_eps=1e-5)), 1)
    return replace(all_sliding(shape, keys.optional("sliding_window")), fused_qkv=True, fused_gate_up=True)


_OLMO = Defaults(vocab=50304, norm_eps=1e-5)


def _olmo(keys: Keys) -> Architecture:
    return replace(biased(keys, base(keys, "olmo", _OLMO)), norm="layer_norm", norm_vectors=0)


def _olmo2(keys: Keys, family: str = "olmo2") -> Architecture:
    return replace(biased(keys, base(keys, family, _OLMO)), norm_placement="output", qk_norm="full")


def _olmo3(keys: Keys) -> Architecture:
    shape, window = _olmo2(keys, "olmo3"), keys.optional("sliding_window", 4096)
    return replace(shape, windows=windows(keys, shape.layers, window, lambda index: index % 4 != 3))


READERS = {
    "llama": _llama,
    "mistral": _mistral,
    "ministral": lambda keys: _mistral(keys, "ministral"),
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "gemma": _gemma,
    "gemma2": _gemma2,
    "gemma3_text": gemma3_text,
    "phi": _phi,
    "phi3": _phi3,
    "olmo": _olmo,
    "olmo2": _olmo2,
    "olmo3": _olmo3,
}
