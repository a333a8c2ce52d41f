"""The tables that say what each of Megatron's settings means. A new lever is a row here.

A setting that no table names, here or in `harmless`, is unknown. An absent one has Megatron's default.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from planner.plan.job import Choice
from planner.plan.layout import DEFAULT_RANK_ORDER
from planner.targets.importing.reading import Settings, names
from planner.targets.launch.parts import gradient_bytes
from planner.targets.megatron.read.pipeline import ROUND_SETTINGS, SPLIT_SETTINGS, chunk_blocks, virtual_stages
from planner.targets.megatron.rules import MEGATRON


class Lever(NamedTuple):
    key: str  # of the job or the layout
    settings: tuple[str, ...]  # that it prices
    value: Callable[[Settings], Choice | None]  # None leaves the key to its default
    is_needed: bool = False  # whether nothing can be priced while one of the settings is unresolved


class Caveat(NamedTuple):
    """A combination that a lever reads as the nearest that can be priced."""

    setting: str
    applies: Callable[[Settings], object]
    why: str


# Config fields, flags and older flags that are another name for an argument.
SYNONYMS = {
    "fp8_format": "fp8", "norm_epsilon": "layernorm_epsilon", "num_moe_experts": "num_experts",
    "bucket_size": "ddp_bucket_size", "average_in_collective": "ddp_average_in_collective",
    "grad_reduce_in_fp32": "accumulate_allreduce_grads_in_fp32", "encoder_seq_length": "seq_length",
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers", "encoder_num_layers": "num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers", "use_custom_fsdp": "use_megatron_fsdp",
    "model_parallel_size": "tensor_model_parallel_size", "batch_size": "micro_batch_size",
}  # fmt: skip
# Flags that switch an argument off.
NEGATIONS = {
    "bert_no_binary_head": "bert_binary_head", "disable_bias_linear": "add_bias_linear",
    "no_overlap_p2p_communication": "overlap_p2p_comm", "no_masked_softmax_fusion": "masked_softmax_fusion",
    "torch_fsdp2_no_reshard_after_forward": "torch_fsdp2_reshard_after_forward", "no_rope_fusion": "apply_rope_fusion",
    "no_gradient_accumulation_fusion": "gradient_accumulation_fusion", "no_bias_gelu_fusion": "bias_gelu_fusion",
}  # fmt: skip
_STAGES = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}
_KERNELS = {"flash": "flash2", "fused": "cudnn", "unfused": "unfused", "local": "unfused"}
_RECOMPUTE = ("recompute_granularity", "recompute_method", "recompute_num_layers")


def _degree(key: str, name: str) -> Lever:
    return Lever(key, (name,), lambda flags: flags.count(name, 1), is_needed=True)


def _size(key: str, name: str) -> Lever:
    return Lever(key, (name,), lambda flags: flags.optional(name, least=0) or None, is_needed=True)


def _switch(key: str, name: str) -> Lever:
    return Lever(key, (name,), lambda flags: flags.flag(name))


def _under_tp(key: str, name: str) -> Lever:
    """A switch that Megatron turns off at tp=1."""
    degree = "tensor_model_parallel_size"
    return Lever(key, (name,), lambda flags: flags.flag(name) and (flags.is_open(degree) or flags.count(degree, 1) > 1))


def _precision(flags: Settings) -> str:
    return "fp8" if flags.get("fp8") else "bf16" if flags.flag("bf16") else "fp16" if flags.flag("fp16") else "fp32"


def _is_local(flags: Settings) -> bool:
    """Whether the blocks are Megatron's own, as in the releases that had --data-impl and --DDP-impl."""
    is_old = flags.get("data_impl") or flags.get("DDP_impl")
    return bool(flags.get("transformer_impl") == "local" or (is_old and not flags.get("transformer_impl")))


def _attention(flags: Settings) -> str | None:
    if _is_local(flags):
        return "flash2" if flags.flag("use_flash_attn") else "unfused"
    return _KERNELS.get(str(flags.get("attention_backend")).rpartition(".")[2])


def _etp(flags: Settings) -> int | None:
    inherited = None if flags.is_open("tensor_model_parallel_size") else flags.count("tensor_model_parallel_size", 1)
    return flags.optional("expert_tensor_parallel_size") or inherited


def _cp_kind(flags: Settings) -> str | None:
    if flags.count("context_parallel_size", 1) == 1:
        return None
    return "all-to-all" if flags.get("cp_comm_type") == "a2a" else "ring"


def _schedule(flags: Settings) -> str | None:
    rounds = virtual_stages(flags)
    return None if rounds is None else "interleaved" if rounds > 1 else "1f1b"


def _zero(flags: Settings) -> int:
    if flags.flag("use_megatron_fsdp"):
        return flags.choice("data_parallel_sharding_strategy", _STAGES, 0)
    if flags.flag("use_torch_fsdp2"):
        return 3 if flags.flag("torch_fsdp2_reshard_after_forward", True) else 2
    return int(flags.flag("use_distributed_optimizer"))


def _overlaps_grads(flags: Settings) -> bool:
    return flags.flag("overlap_grad_reduce") or _zero(flags) > 1


def _narrowed(flags: Settings) -> str | None:
    """`bf16` where gradients that would be reduced in fp32 are not."""
    is_wide = flags.flag("accumulate_allreduce_grads_in_fp32", not flags.flag("grad_reduce_in_bf16"))
    return "bf16" if _precision(flags) in ("bf16", "fp8") and _zero(flags) < 2 and not is_wide else None


def _bucket_mib(flags: Settings) -> float | None:
    if not (elements := flags.optional("ddp_bucket_size")) or not _overlaps_grads(flags) or _zero(flags) > 1:
        return None
    return elements * (2 if _narrowed(flags) else gradient_bytes(_precision(flags), MEGATRON.software)) / 2**20


def _in_network(flags: Settings) -> str | None:
    if not flags.flag("use_sharp"):
        return None
    return "shards" if _zero(flags) and flags.get("sharp_enabled_group") != "dp_replica" else "replicas"


def _granularity(flags: Settings) -> str:
    if flags.flag("checkpoint_activations"):
        return "full"
    if flags.flag("recompute_activations"):
        return "selective"
    return flags.choice("recompute_granularity", {"selective": "selective", "full": "full"}, "none")


def _recomputed_blocks(flags: Settings) -> int | None:
    by_block = _granularity(flags) == "full" and flags.get("recompute_method") == "block"
    return flags.count("recompute_num_layers", 1, least=0) if by_block else None


def _recompute(flags: Settings) -> str:
    blocks = _recomputed_blocks(flags)
    return _granularity(flags) if blocks is None else "mixed" if blocks else "none"


def _offloaded_blocks(flags: Settings) -> int | None:
    return flags.count("cpu_offloading_num_layers", 0, least=0) or None


def _offload(flags: Settings) -> str:
    return "activations" if _offloaded_blocks(flags) else "optimizer" if flags.flag("optimizer_cpu_offload") else "none"


def _loss(flags: Settings) -> str:
    """Every fusion is priced as the native one, which an export uses."""
    return "fused" if flags.flag("cross_entropy_loss_fusion") else "plain"


_OPTIMIZERS = {"adam": "adamw", "sgd": "sgd", "muon": "muon"}
_NARROWING = ("grad_reduce_in_bf16", "accumulate_allreduce_grads_in_fp32")
JOB_LEVERS = (
    Lever("precision", ("bf16", "fp16", "fp8"), _precision),
    Lever("optimizer", ("optimizer",), lambda flags: flags.choice("optimizer", _OPTIMIZERS, "adamw")),
    Lever(
        "attention", ("attention_backend", "transformer_impl", "use_flash_attn", "data_impl", "DDP_impl"), _attention
    ),
    Lever("allow", _NARROWING, _narrowed),
    Lever(
        "router_imbalance",
        ("moe_router_force_load_balancing",),
        lambda flags: 1.0 if flags.flag("moe_router_force_load_balancing") else None,
    ),
    _size("seq_len", "seq_length"),
    _size("global_batch", "global_batch_size"),
    _size("mtp_layers", "mtp_num_layers"),
)
LAYOUT_LEVERS = (
    _degree("tp", "tensor_model_parallel_size"),
    _degree("pp", "pipeline_model_parallel_size"),
    _degree("cp", "context_parallel_size"),
    _degree("ep", "expert_model_parallel_size"),
    _degree("micro_batch", "micro_batch_size"),
    Lever("etp", ("expert_tensor_parallel_size",), _etp, is_needed=True),
    _under_tp("sequence_parallel", "sequence_parallel"),
    _under_tp("overlap_tp", "tp_comm_overlap"),
    Lever("cp_kind", ("cp_comm_type",), _cp_kind),
    Lever(
        "rank_order",
        ("use_tp_pp_dp_mapping",),
        lambda flags: "tp-cp-pp-dp" if flags.flag("use_tp_pp_dp_mapping") else DEFAULT_RANK_ORDER,
    ),
    _switch("overlap_experts", "overlap_moe_expert_parallel_comm"),
    Lever(
        "dispatcher",
        ("moe_token_dispatcher_type", "moe_flex_dispatcher_backend", "moe_enable_deepep"),
        lambda flags: "deepep" if flags.get("moe_token_dispatcher_type") == "flex" else "all-to-all",
    ),
    Lever("virtual_stages", ROUND_SETTINGS, virtual_stages, is_needed=True),
    Lever("schedule", (), _schedule),
    Lever("split", SPLIT_SETTINGS, lambda flags: "/".join(map(str, chunk_blocks(flags))) or None, is_needed=True),
    Lever(
        "zero",
        (
            "use_distributed_optimizer", "use_megatron_fsdp", "data_parallel_sharding_strategy", "use_torch_fsdp2",
            "torch_fsdp2_reshard_after_forward",
        ),
        _zero,
        is_needed=True,
    ),
    Lever("overlap_grads", ("overlap_grad_reduce",), _overlaps_grads),
    Lever("compression", _NARROWING, _narrowed),
    Lever("bucket_mib", ("ddp_bucket_size",), _bucket_mib),
    Lever("in_network", ("use_sharp", "sharp_enabled_group"), _in_network),
    Lever("recompute", (*_RECOMPUTE, "recompute_activations", "checkpoint_activations"), _recompute, is_needed=True),
    Lever("recompute_layers", (), _recomputed_blocks),
    Lever("offload", ("optimizer_cpu_offload",), _offload),
    Lever("offload_layers", ("cpu_offloading_num_layers", "cpu_offloading"), _offloaded_blocks),
    Lever("loss", ("cross_entropy_loss_fusion", "cross_entropy_fusion_impl"), _loss),
)  # fmt: skip


def _routes(flags: Settings) -> bool:
    return flags.count("expert_model_parallel_size", 1) > 1


def _has_experts(flags: Settings) -> bool:
    return _routes(flags) or bool(flags.optional("num_experts", least=0))


def _recomputes_other_modules(flags: Settings) -> bool:
    modules = set(re.findall(r"\w+", str(flags.get("recompute_modules"))))
    is_priced = "layernorm" in modules and modules <= {"layernorm", "moe_act", "mla_up_proj", "core_attn"}
    return _granularity(flags) == "selective" and not is_priced


def _left_off(name: str, matters: Callable[[Settings], object], *, default: bool = True) -> Caveat:
    why = "switches off what is priced as on" if default else "is absent, but is priced as on"
    return Caveat(name, lambda flags: not flags.flag(name, default) and matters(flags), why)


CAVEATS = (
    Caveat("transformer_impl", _is_local, "is local, but only attention is priced so: the rest as Transformer Engine"),
    Caveat(
        "decoder_seq_length",
        lambda flags: flags.get("decoder_seq_length") not in (None, flags.get("seq_length")),
        "is priced as the encoder's length",
    ),
    Caveat(
        "cross_entropy_fusion_impl",
        lambda flags: _loss(flags) == "fused" and flags.get("cross_entropy_fusion_impl") not in (None, "native"),
        "is priced as native",
    ),
    Caveat("use_torch_fsdp2", lambda flags: flags.flag("use_torch_fsdp2"), "is priced as Megatron's own FSDP"),
    Caveat(
        "cp_comm_type",
        lambda flags: _cp_kind(flags) and flags.get("cp_comm_type") not in (None, "p2p", "a2a"),
        "is priced as p2p",
    ),
    Caveat(
        "moe_token_dispatcher_type",
        lambda flags: _routes(flags) and flags.get("moe_token_dispatcher_type") in (None, "allgather", "alltoall_seq"),
        "is priced as alltoall, which this job does not use",
    ),
    Caveat(
        "moe_flex_dispatcher_backend",
        lambda flags: _routes(flags) and flags.get("moe_flex_dispatcher_backend") not in (None, "deepep"),
        "is priced as deepep",
    ),
    _left_off("moe_grouped_gemm", _has_experts, default=False),
    _left_off("moe_permute_fusion", _has_experts, default=False),
    _left_off("overlap_param_gather", lambda flags: _zero(flags) == 1 and _overlaps_grads(flags), default=False),
    Caveat(
        "accumulate_allreduce_grads_in_fp32",
        lambda flags: _precision(flags) == "fp16" and flags.flag("accumulate_allreduce_grads_in_fp32"),
        "is not priced under fp16",
    ),
    Caveat(
        "recompute_num_layers",
        lambda flags: _recompute(flags) == "full" and flags.count("recompute_num_layers", 1, least=0) > 1,
        "is priced as 1",
    ),
    Caveat(
        "recompute_modules",
        _recomputes_other_modules,
        "is priced as layernorm, moe_act and mla_up_proj (and core_attn, if unfused), which is not this job's list",
    ),
    Caveat(
        "optimizer_offload_fraction",
        lambda flags: flags.flag("optimizer_cpu_offload") and flags.number("optimizer_offload_fraction", 1) < 1,
        "is priced as 1",
    ),
    Caveat(
        "optimizer_cpu_offload",
        lambda flags: flags.flag("optimizer_cpu_offload") and _offloaded_blocks(flags),
        "is not priced beside offloaded activations",
    ),
    Caveat(
        "use_precision_aware_optimizer",
        lambda flags: flags.flag("use_precision_aware_optimizer") and not flags.flag("optimizer_cpu_offload"),
        "is not priced",
    ),
    _left_off("overlap_p2p_comm", lambda flags: (virtual_stages(flags) or 1) > 1),
    _left_off("masked_softmax_fusion", lambda flags: _attention(flags) == "unfused"),
    _left_off("gradient_accumulation_fusion", lambda flags: _zero(flags) < 2),
    _left_off("bias_gelu_fusion", lambda flags: flags.flag("add_bias_linear", True) and not flags.flag("swiglu")),
    _left_off(
        "apply_rope_fusion",
        lambda flags: flags.get("position_embedding_type") == "rope" and not flags.flag("multi_latent_attention"),
    ),
)

# Settings that have no lever, and the values that the price holds for: Megatron's defaults, for the most part.
PRICED_AT: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(
        names("""
            bias_activation_fusion bias_dropout_fusion bias_swiglu_fusion clone_scatter_output_in_embedding fp8_wgrad
            deallocate_pipeline_outputs delay_grad_reduce gradient_reduce_div_fusion scatter_gather_tensors_in_pipeline
            tp_comm_bulk_dgrad tp_comm_bulk_wgrad tp_comm_overlap_ag tp_comm_overlap_rs tp_comm_split_ag
            tp_comm_split_rs align_grad_reduce cpu_offloading_activations use_contiguous_buffers_in_local_ddp
        """),
        ("true",),
    ),
    **dict.fromkeys(("align_param_gather", "batch_p2p_comm"), ("true", "false")),  # Megatron derives them
    **dict.fromkeys(
        ("main_grads_dtype", "main_params_dtype", "exp_avg_dtype", "exp_avg_sq_dtype"), ("fp32", "torch.float32")
    ),
    "fp8_recipe": ("delayed", "tensorwise"),
    "fp8_param_gather": ("false",),
    "distributed_backend": ("nccl",),
    "mlp_chunks_for_training": ("1",),
    "megatron_fsdp_main_params_dtype": ("fp32", "torch.float32"),
    **dict.fromkeys(("megatron_fsdp_main_grads_dtype", "megatron_fsdp_grad_comm_dtype"), ("auto",)),
    **dict.fromkeys(("moe_dispatch_fwd_dtype", "moe_combine_bwd_dtype"), ("bf16",)),
    **dict.fromkeys(("gtp_weight_remat_size", "expert_gtp_weight_remat_size", "megatron_fsdp_version"), ("1",)),
    "cuda_graph_impl": ("none",),
    "outer_dp_sharding_strategy": ("no_shard",),
    "empty_unused_memory_level": ("0",),
}
# What the model is made of. Where the user names the model, that stands in for all of them.
MODEL_SETTINGS = names("""
    num_layers hidden_size num_attention_heads ffn_hidden_size group_query_attention num_query_groups kv_channels
    max_position_embeddings vocab_size padded_vocab_size untie_embeddings_and_output_weights swiglu quick_geglu
    squared_relu normalization layernorm_epsilon position_embedding_type use_rotary_position_embeddings
    attention_dropout hidden_dropout add_bias_linear add_qkv_bias qk_layernorm window_size window_attn_skip_freq
    bert_binary_head decoder_num_layers num_experts moe_ffn_hidden_size moe_router_topk
    moe_layer_freq moe_shared_expert_intermediate_size moe_shared_expert_gate multi_latent_attention q_lora_rank
    kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim
""")
