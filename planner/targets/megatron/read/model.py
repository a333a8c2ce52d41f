"""The model that Megatron's flags describe, as the Hugging Face config of the family with the same structure."""

from __future__ import annotations

import re
from typing import Any

from planner.model.graph import MAX_LAYERS
from planner.targets.importing.reading import Reading, Settings
from planner.targets.importing.shell.unknown import readable

# For a tokenizer: the setting with its file, the usual names of the released one, and that one's size.
_TOKENIZERS = {
    "GPT2BPETokenizer": ("vocab_file", r"gpt-?2.*|vocab\.json", 50257),
    "Llama2Tokenizer": ("tokenizer_model", r"tokenizer\.model", 32000),
    "BertWordPieceLowerCase": ("vocab_file", r"bert.*vocab\.\w+", 30522),
}
_HYBRID = ("is_hybrid_model", "hybrid_override_pattern", "hybrid_layer_pattern", "experimental_attention_variant")
_SIZES = (
    "num_layers", "hidden_size", "num_attention_heads", "ffn_hidden_size", "num_query_groups", "kv_channels",
    "num_experts", "moe_ffn_hidden_size", "moe_router_topk", "moe_layer_freq", "moe_shared_expert_intermediate_size",
)  # fmt: skip


def config_from_flags(flags: Settings, reading: Reading, program: str) -> dict[str, Any] | None:
    """None if the flags leave a size open, or describe a model that no family has."""
    layers, hidden, heads = (flags.optional(name) for name in _SIZES[:3])
    if not (layers and hidden and heads) or any(map(flags.is_open, _SIZES)) or flags.get("decoder_num_layers"):
        return None
    if "t5" in program or any(flags.values.get(name) not in (None, False, "False") for name in _HYBRID):
        return None
    gated = flags.flag("swiglu") or flags.flag("quick_geglu")
    groups = flags.count("num_query_groups", 1)
    kv_heads = groups if flags.flag("group_query_attention") else heads
    ffn = flags.count("ffn_hidden_size", int(8 * hidden / 3 / 64) * 64 if gated else 4 * hidden)
    config: dict[str, Any] = {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "max_position_embeddings": flags.optional("max_position_embeddings") or flags.count("seq_length", 2048),
        "tie_word_embeddings": not flags.flag("untie_embeddings_and_output_weights"),
    }
    if vocabulary := _vocabulary(flags, reading, program):
        config["vocab_size"] = vocabulary
    dropouts = flags.number("attention_dropout", 0.1), flags.number("hidden_dropout", 0.1)
    rope = flags.flag("use_rotary_position_embeddings") | (flags.get("position_embedding_type") in ("rope", "yarn"))
    usual = (flags.get("normalization") == "RMSNorm") == rope == gated
    head_dim, epsilon = flags.count("kv_channels", hidden // heads), flags.number("layernorm_epsilon", 1e-5)
    if not gated and (kv_heads != heads or head_dim * heads != hidden or flags.get("num_experts")):
        return None
    if not usual or (gated and dropouts[1]):
        like = "Llama's: RMSNorm, rope and no hidden dropout" if gated else "GPT-2's: LayerNorm and learned positions"
        reading.doubt("architecture", f"is priced with the file's sizes, but with blocks like {like}", "model")
    if not gated:
        return config | _classic(flags, program, ffn, *dropouts)
    config |= {"intermediate_size": ffn, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    config |= {"attention_dropout": dropouts[0], "rms_norm_eps": epsilon}
    config["rope_theta"] = flags.number("rotary_base", 10_000)
    family = _with_experts(flags, layers, ffn) if flags.optional("num_experts", least=0) else _dense(flags)
    return config | family if family else None


def _vocabulary(flags: Settings, reading: Reading, program: str) -> int | None:
    """The size that the flags give, or else that of the released tokenizer, which a file of another name may not be."""
    if size := flags.optional("vocab_size") or flags.optional("padded_vocab_size"):
        return size
    usual = "BertWordPieceLowerCase" if "bert" in program else "GPT2BPETokenizer" * ("merge_file" in flags.values)
    kind = str(flags.get("tokenizer_type") or usual)
    if kind not in _TOKENIZERS:
        return None
    setting, usual_name, size = _TOKENIZERS[kind]
    file = readable(str(flags.values.get(setting, "not given"))).rpartition("/")[2]
    if re.fullmatch(usual_name, file):
        reading.notes.append(f"{file} is taken to have the usual {size:,} tokens (--set model.vocab_size=N).")
    else:
        reading.doubt(flags.spelt(setting), f"is {file}, and is taken to have {size:,} tokens", "model.vocab_size")
    return size


def _classic(flags: Settings, program: str, ffn: int, attention_dropout: float, dropout: float) -> dict[str, Any]:
    binary_head = flags.flag("bert_binary_head", True)
    if not binary_head or "bert" in f"{program} {flags.get('tokenizer_type')}".lower():
        head = "PreTraining" if binary_head else "MaskedLM"
        return {"model_type": "bert", "architectures": [f"BertFor{head}"], "intermediate_size": ffn} | {
            "attention_probs_dropout_prob": attention_dropout,
            "hidden_dropout_prob": dropout,
        }
    dropouts = {"attn_pdrop": attention_dropout, "resid_pdrop": dropout, "embd_pdrop": dropout}
    return {"model_type": "gpt2", "n_inner": ffn, **dropouts}


def _window(flags: Settings) -> int | None:
    left = re.search(r"\d{1,9}", str(flags.get("window_size")))
    return int(left[0]) + 1 if left else None


def _dense(flags: Settings) -> dict[str, Any] | None:
    if flags.flag("multi_latent_attention"):
        return None
    if flags.flag("add_bias_linear", True):
        return {"model_type": "llama", "attention_bias": True, "mlp_bias": True}
    if flags.flag("qk_layernorm"):
        return {"model_type": "qwen3"}
    if flags.flag("add_qkv_bias"):
        return {"model_type": "qwen2"}
    return {"model_type": "mistral", "sliding_window": size} if (size := _window(flags)) else {"model_type": "llama"}


def _with_experts(flags: Settings, layers: int, ffn: int) -> dict[str, Any] | None:
    width, shared = flags.count("moe_ffn_hidden_size", ffn), flags.count("moe_shared_expert_intermediate_size", 0, 0)
    dense = [index for index, routed in enumerate(_routed_blocks(flags, layers)) if not routed]
    config = {"num_experts": flags.optional("num_experts"), "num_experts_per_tok": flags.count("moe_router_topk", 2)}
    normed = flags.flag("qk_layernorm")
    if flags.flag("multi_latent_attention"):
        if dense != list(range(len(dense))) or shared % width:
            return None
        return config | {
            "model_type": "deepseek_v3" if flags.get("moe_router_score_function") == "sigmoid" else "deepseek_v2",
            "moe_intermediate_size": width,
            "n_shared_experts": shared // width,
            "first_k_dense_replace": len(dense),
            "q_lora_rank": flags.optional("q_lora_rank"),
            "kv_lora_rank": flags.count("kv_lora_rank", 32),
            "qk_nope_head_dim": flags.count("qk_head_dim", 128),
            "qk_rope_head_dim": flags.count("qk_pos_emb_head_dim", 64),
            "v_head_dim": flags.count("v_head_dim", 128),
        }
    if flags.flag("quick_geglu"):
        flags.get("window_attn_skip_freq")
        return config | {"model_type": "gpt_oss", "intermediate_size": width, "sliding_window": _window(flags)}
    qwen = config | {"moe_intermediate_size": width, "mlp_only_layers": dense}
    if shared or flags.flag("add_qkv_bias") or (dense and not normed):
        flags.get("moe_shared_expert_gate")
        bias = flags.flag("add_qkv_bias")
        return qwen | {"model_type": "qwen2_moe", "shared_expert_intermediate_size": shared, "qkv_bias": bias}
    if normed:
        return qwen | {"model_type": "qwen3_moe"}
    return config | {"model_type": "mixtral", "intermediate_size": width, "sliding_window": _window(flags)}


def _routed_blocks(flags: Settings, layers: int) -> list[bool]:
    """From a period, a logged list, or a sum of repeated lists such as `([0]*3+[1]*58)`."""
    name, layers = "moe_layer_freq", min(layers, MAX_LAYERS + 1)
    text = re.sub(r"[\s()'\"\\]", "", str(flags.get(name) or 1))
    if text.isdecimal():
        period = flags.count(name, 1)
        return [index % period == 0 for index in range(layers)]
    terms = [re.fullmatch(r"\[?([01](?:,[01])*)\]?(?:\*(\d{1,5}))?", term) for term in text.split("+")]
    runs = [([bit == "1" for bit in term[1].split(",")], int(term[2] or 1)) for term in terms if term]
    if not all(terms) or sum(len(bits) * times for bits, times in runs) != layers:
        flags.refuse(
            name, f"Write a period, or one 0 or 1 for each of the {layers} layers, as ([0]*1+[1]*{layers - 1})."
        )
    return [bit for bits, times in runs for bit in bits * times]
