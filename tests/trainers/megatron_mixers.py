"""Megatron's parsed config against transformers', for the layers that only Transformer Engine and a GPU can build."""

from checking import same
from megatron.core.transformer.experimental_attention_variant.dsa import is_dsa_skip_topk_layer

# Megatron's field, and the attribute of transformers' config where a family has it.
FIELDS = {
    "hidden_size": "hidden_size", "num_attention_heads": "num_attention_heads", "moe_latent_size": "moe_latent_size",
    "moe_ffn_hidden_size": "moe_intermediate_size", "moe_router_topk": "num_experts_per_tok",
    "moe_router_topk_scaling_factor": "routed_scaling_factor", "q_lora_rank": "q_lora_rank",
    "mamba_num_heads": "mamba_num_heads", "mamba_head_dim": "mamba_head_dim", "mamba_num_groups": "n_groups",
    "mamba_state_dim": "ssm_state_size", "linear_num_key_heads": "linear_num_key_heads",
    "linear_num_value_heads": "linear_num_value_heads", "linear_key_head_dim": "linear_key_head_dim",
    "linear_value_head_dim": "linear_value_head_dim", "linear_conv_kernel_dim": "linear_conv_kernel_dim",
    "dsa_indexer_n_heads": "index_n_heads", "dsa_indexer_head_dim": "index_head_dim", "dsa_indexer_topk": "index_topk",
    "qk_pos_emb_head_dim": "qk_rope_head_dim", "output_projection_groups": "o_groups",
    "output_projection_lora_rank": "o_lora_rank", "mhc_num_residual_streams": "hc_mult",
    "csa_compress_rotary_base": "compress_rope_theta", "activation_func_clamp_value": "swiglu_limit",
    "moe_router_score_function": "scoring_func",
}  # fmt: skip
LETTERS = {
    "linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E", "sliding_attention": "WE",
    "compressed_sparse_attention": "CE", "heavily_compressed_attention": "HE",
}  # fmt: skip


def check_mixer(arguments, config, theirs):
    for field, name in FIELDS.items():
        if getattr(theirs, name, None) is not None:
            # A factor that is not set is 1.
            same(getattr(config, field) or 1, getattr(theirs, name), field)
    if arguments.hybrid_layer_pattern:
        same(arguments.hybrid_layer_pattern, "".join(LETTERS[kind] for kind in theirs.layer_types), "the blocks")
        same(config.moe_num_hash_layers, getattr(theirs, "mlp_layer_types", []).count("hash_moe"), "hashed blocks")
    elif config.experimental_attention_variant == "gdn":
        same(config.linear_attention_freq, [kind == "linear_attention" for kind in theirs.layer_types], "the blocks")
    else:
        rule = config.dsa_indexer_skip_topk_offset, config.dsa_indexer_topk_freq
        shared = [is_dsa_skip_topk_layer(number + 1, *rule) for number in range(config.num_layers)]
        kinds = getattr(theirs, "indexer_types", ["full"] * theirs.num_hidden_layers)
        same(shared, [kind == "shared" for kind in kinds], "the blocks that share an indexer")
