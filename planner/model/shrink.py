"""A narrow copy of a config's model: the same layers, small enough to train on a CPU."""

from __future__ import annotations

from typing import Any

from planner.model.architecture import architecture_of
from planner.model.config import model_from_config, read_architecture
from planner.model.graph import Model
from planner.model.keys import Keys

HEAD_DIM = 16
VOCABULARY_ROWS = 16  # times a head's width
EXPERTS = 4
RESNET_WIDTH = 16
_OPTIONAL = ("moe_latent_size",)  # giving it a value would change the blocks


def shrunken(model: Model, tp: int, shards: int = 1) -> Model | None:
    """With heads that `tp` divides, and widths that `shards` does. None if no config reader knows the model."""
    config, odd = dict(model.config or {}), shards // (shards & -shards)
    if config.get("model_type") == "resnet":
        widths = [RESNET_WIDTH * odd * (stage + 1) for stage in range(len(config.get("depths") or range(4)))]
        config |= {"hidden_sizes": widths, "embedding_size": RESNET_WIDTH * odd, "image_size": 32}
    elif shape := architecture_of(model):
        heads = 2 * max(tp, 2)
        kv_heads = heads if shape.kv_heads == shape.heads else min(heads // 2, shape.kv_heads)
        keys = Keys(config, "")
        read_architecture(keys)
        config = _with_sizes(keys, _sizes(heads, kv_heads, HEAD_DIM * odd, shape.image.patch if shape.image else 0))
    else:
        return None
    small = model_from_config(config, model.name, model.name)
    return small if [x.role for x in small.layers] == [x.role for x in model.layers] else None


def _sizes(heads: int, kv_heads: int, head_dim: int, patch: int) -> dict[str, int]:
    hidden = heads * head_dim
    return {
        "hidden_size n_embd n_embed d_model word_embed_proj_dim embed_dim out_hidden_size": hidden,
        "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads": heads,
        "num_key_value_heads num_kv_heads num_global_key_value_heads": kv_heads,
        "head_dim d_kv qk_nope_head_dim qk_rope_head_dim v_head_dim kv_lora_rank global_head_dim": head_dim,
        "mamba_num_heads mamba_n_heads linear_num_value_heads linear_num_key_heads linear_num_heads": heads,
        "mamba_n_groups n_groups o_groups index_n_heads": heads // 2,
        "mamba_head_dim ssm_state_size state_size mamba_d_state linear_key_head_dim linear_value_head_dim": head_dim,
        "linear_head_dim o_lora_rank moe_latent_size": head_dim,
        "index_head_dim": 2 * head_dim,
        "projector_input_dim projector_output_dim vision_output_dim moe_shared_expert_intermediate_size": hidden,
        "intermediate_size n_inner ffn_dim ffn_hidden_size d_ff": 2 * hidden,
        "intermediate_size_mlp encoder_ffn_dim decoder_ffn_dim": 2 * hidden,
        "moe_intermediate_size shared_expert_intermediate_size": hidden,
        "n_routed_experts num_local_experts num_experts": EXPERTS,
        "num_experts_per_tok top_k_experts": 2,
        "vocab_size vocab_size_per_layer_input": VOCABULARY_ROWS * head_dim,
    } | ({"image_size": 4 * patch} if patch else {})


def _with_sizes(keys: Keys, sizes: dict[str, int]) -> dict[str, Any]:
    """Each size is set under every spelling that the family reads, in the decoder's and the towers' tables too."""
    config = keys.config
    small = {key: value for key, value in config.items() if not key.endswith("_token_id") and "rope_scaling" not in key}
    small.pop("rope_parameters", None)
    small.pop("per_layer_config", None)
    for names, size in sizes.items():
        for spellings in keys.asked:
            if spellings[0] in names.split() and (spellings[0] not in _OPTIONAL or config.get(spellings[0])):
                small |= dict.fromkeys(spellings, size)
    if "kv_lora_rank" in small or "n_group" in small:
        small |= {"n_group": 1, "topk_group": 1}
    if "kv_lora_rank" in small or "o_lora_rank" in small:
        small["q_lora_rank"] = config.get("q_lora_rank", 1) and HEAD_DIM
    for name, part in keys.parts.items():
        if name.endswith("_config") and name != "per_layer_config":
            small[name] = _with_sizes(part, sizes)
    return small | {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 0}
