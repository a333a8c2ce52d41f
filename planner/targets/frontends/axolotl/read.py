"""An Axolotl job, from its YAML."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from planner.targets.frontends.axolotl.export import LIGER_KEYS, LIGER_PLUGIN, LORA_KERNELS, config_of
from planner.targets.frontends.axolotl.rules import AXOLOTL
from planner.targets.huggingface.read import arguments as trainer
from planner.targets.huggingface.read.adapters import read_lora, read_quantised, settle_names
from planner.targets.huggingface.read.engine import read_engine, read_weight_types, settings_of
from planner.targets.importing.foreign import not_planned
from planner.targets.importing.reading import Reading, Settings, names

TELLTALES = names("base_model sequence_len")
_HARMLESS_TABLES = ("special_tokens", "tokens", "added_tokens_overrides", "chat_template_kwargs", "processor_kwargs")
_LOGGERS = ("wandb_", "trackio_", "swanlab_", "mlflow_", "comet_", "otel_")
_ATTENTION = trainer.ATTENTION | {"xformers": "flash1", "flex_attention": "flash2"}  # each as its nearest kin
_OLD_ATTENTION = {
    "flash_attention": "flash2",
    "xformers_attention": "flash1",
    "eager_attention": "unfused",
    "flex_attention": "flash2",
}
_KNOWN = trainer.extended(
    """
    strict datasets test_datasets pretraining_dataset dataset_prepared_path shuffle_merged_datasets val_set_size
    skip_prepare_dataset dataset_processes dataset_num_proc dataset_exact_deduplication push_dataset_to_hub streaming
    streaming_multipack_buffer_size pretrain_multipack_attn hf_use_auth_token train_on_inputs chat_template
    chat_template_jinja eot_tokens default_system_message min_sample_len max_prompt_len excess_length_strategy
    sample_packing eval_sample_packing sample_packing_sequentially sample_packing_group_size sample_packing_bin_size
    curriculum_sampling pad_to_sequence_len pad_to_multiple_of max_packed_sequence_len model_type type_of_model
    cls_model_config tokenizer_type tokenizer_config tokenizer_use_fast tokenizer_legacy tokenizer_use_mistral_common
    processor_type revision_of_model base_model_ignore_patterns experimental_skip_move_to_device low_cpu_mem_usage
    resize_token_embeddings_to_32x reinit_weights num_epochs lr_scheduler lr_quadratic_warmup cosine_min_lr_ratio
    cosine_constant_lr_ratio eta_min embedding_lr embedding_lr_scale adam_eps evals_per_epoch saves_per_epoch
    save_first_step eval_batch_size eval_table_size eval_max_new_tokens do_causal_lm_eval eval_causal_lm_metrics
    early_stopping_patience auto_resume_from_checkpoints loss_watchdog_threshold loss_watchdog_patience debug
    use_tensorboard use_wandb use_mlflow use_comet use_swanlab use_otel_metrics lora_alpha lora_fan_in_fan_out
    peft_use_rslora loraplus_lr_ratio loraplus_lr_embedding rl_beta dpo_label_smoothing dpo_loss_type
    liger_layer_norm liger_rms_norm_gated flex_attn_compile_kwargs.dynamic flex_attn_compile_kwargs.mode
    model_config.output_router_logits sdp_attention image_resize_algorithm qlora_sharded_model_loading
    """,
    {
        **dict.fromkeys(names("tensor_parallel_size context_parallel_size sequence_parallel_degree"), ("1",)),
        "expert_parallel_size": ("1",),
        "experts_implementation": ("grouped_mm",),
        "model_quantization_config_kwargs.dequantize": ("true",),
    },
    {"base_model": "model", "sequence_len": "seq_len", "micro_batch_size": "micro_batch"},
)


def read_axolotl(document: Mapping[str, Any], path: Path, reading: Reading) -> None:
    own = {
        key: value for key, value in document.items() if key not in _HARMLESS_TABLES and not key.startswith(_LOGGERS)
    }
    config = settings_of(own, path)
    job = reading.job
    job |= {"target": AXOLOTL.name, "task": _task(config), "seq_len": config.count("sequence_len", 512)}
    reading.model_name = config.get("base_model")
    reading.restate = config_of
    _read_precision(config, reading)
    read_engine(own, config, reading, fsdp_version=config.count("fsdp_version", 1))
    _read_mesh(config, reading)
    trainer.read_batch(config, reading, ("micro_batch_size", 1))
    if "gradient_accumulation_steps" in document or document.get("batch_size") == reading.layout.get("micro_batch"):
        config.get("batch_size")  # it then has no effect
    trainer.read_optimizer(config, "optimizer", reading)
    trainer.read_attention(config, "attn_implementation", _ATTENTION, reading)
    for kernel in [kernel for name, kernel in _OLD_ATTENTION.items() if config.flag(name)]:
        job.setdefault("attention", kernel)
    job["compile"] = str(config.get("torch_compile")).lower() in ("true", "auto")
    trainer.read_gradient_exchange(config, reading)
    _read_tuning(config, reading)
    _read_checkpointing(config, reading)
    _read_plugins(config, reading)
    if config.flag("freeze_mm_modules"):
        reading.with_model.append(lambda model: job.update(frozen_tower=bool(model.media)))
    if config.values.get("model_quantization_config_kwargs.dequantize"):
        config.get("model_quantization_config")
        reading.dequantises = True
    if reading.is_fsdp1 and (job.get("adapter", "none") == "none" or job.get("trained")):
        job |= {"target": "accelerate", "bucket_views": False}  # only FSDP1 gives it fp32 master weights
        reading.confined |= dict.fromkeys(("tp", "cp", "loss", "compression"))
    read_weight_types(reading, is_narrow=True, is_upcast=reading.is_fsdp1)
    reading.doubts += config.doubts(_KNOWN, lists_all=True)


def _task(config: Settings) -> str:
    if kind := next((name for name in ("reward_model", "process_reward_model") if config.flag(name)), None):
        raise not_planned(config.where, kind)
    kind = str(config.get("rl") or "sft").lower()
    if kind not in ("sft", "dpo", "ipo"):
        raise not_planned(config.where, kind)
    return "sft" if kind == "sft" else "dpo"


def _read_precision(config: Settings, reading: Reading) -> None:
    """`bf16: auto`, the default, follows the device, as a job without a precision does."""
    is_auto = str(config.get("bf16") if "bf16" in config.values else "auto").lower() == "auto"
    bf16 = config.flag("bfloat16") | (not is_auto and config.flag("bf16"))
    fp16 = config.flag("fp16") | config.flag("float16")
    if bf16 or fp16 or not is_auto:
        reading.job["precision"] = "bf16" if bf16 else "fp16" if fp16 else "fp32"


def _read_mesh(config: Settings, reading: Reading) -> None:
    shards, copies = (config.count(name, 1) for name in ("dp_shard_size", "dp_replicate_size"))
    others = ("tensor_parallel_size", "context_parallel_size", "expert_parallel_size")
    if shards * copies > 1 and all(config.values.get(name) in (None, 1) for name in others):
        reading.devices = shards * copies
        reading.optimizer_instances = copies


def _read_checkpointing(config: Settings, reading: Reading) -> None:
    """`activation_offloading: true` moves the blocks' inputs if every weight trains, and under adapters everything."""
    kind = str(config.get("gradient_checkpointing")).lower()
    offloading = str(config.get("activation_offloading")).lower()
    offloading = {"offload": "true", "offload_disk": "disk"}.get(kind, offloading)
    recomputes = kind.startswith("offload") or config.flag("gradient_checkpointing")
    reading.layout.setdefault("recompute", "full" if recomputes else "none")
    if offloading == "hidden_states" or (offloading in ("true", "legacy") and "adapter" not in reading.job):
        trainer.offload_checkpoints("activation_offloading", reading)
    elif offloading not in ("none", "false"):
        reading.doubt("activation_offloading", f"is not priced at {offloading:.60} for this job")


def _read_plugins(config: Settings, reading: Reading) -> None:
    plugins = [name.rpartition(".")[2] for name in config.words("plugins")]
    kernels = [kernel for kernel, key in LIGER_KEYS.items() if config.flag(key)]
    kernels += ["glu"] * (config.flag("liger_swiglu") and "glu" not in kernels)
    has_liger = LIGER_PLUGIN.rpartition(".")[2] in plugins
    is_fused = config.flag("liger_fused_linear_cross_entropy") and has_liger
    is_cut = config.flag("cut_cross_entropy", default=True) and "CutCrossEntropyPlugin" in plugins
    reading.layout["loss"] = "chunked" if (is_fused or is_cut) and reading.job["task"] == "sft" else "plain"
    if has_liger and kernels:
        trainer.use_liger("plugins", kernels, reading)
    if is_cut:
        reading.notes.append("Cut Cross Entropy is priced as a chunked loss, which holds somewhat more.")
    if len(plugins) > has_liger:  # an export's list of plugins would replace the others
        reading.confined["loss"] = None
    for name in plugins:
        if name not in ("LigerPlugin", "CutCrossEntropyPlugin", "SwanLabPlugin", "LMEvalPlugin"):
            reading.doubt(name, "is a plugin that planner cannot price")


def _read_tuning(config: Settings, reading: Reading) -> None:
    kind = config.choice("adapter", {"lora": "lora", "qlora": "qlora", "": ""}, "")
    if not kind:
        _read_unfrozen(config, reading)
        for name in [name for name in config.values if name.startswith(("lora_", "peft_"))]:
            config.get(name)  # they have no effect
        return
    read_lora(
        config,
        reading,
        rank=("lora_r", 8),
        targets="lora_target_modules",
        trained="lora_modules_to_save",
        dora="peft_use_dora",
        all_linear=config.flag("lora_target_linear"),
    )
    if reading.job["task"] == "dpo":  # TRL's trainer switches dropout off
        reading.job["adapter_dropout"] = 0
    if kind == "qlora":
        if not config.flag("load_in_4bit"):
            reading.notes.append("Axolotl refuses adapter: qlora until the file has load_in_4bit: true.")
        read_quantised(reading, 4, is_nested=config.flag("bnb_config_kwargs.bnb_4bit_use_double_quant", default=True))
    elif config.flag("load_in_8bit"):
        read_quantised(reading, 8)
    kernels = [config.get(name) for name in (*LORA_KERNELS, "lora_embedding_kernel")]
    if any(kernels) or kernels.count(None) == len(kernels):
        reading.notes.append(
            "Where Axolotl fuses the LoRA kernels, it is faster and holds less than PEFT's priced here."
        )


def _read_unfrozen(config: Settings, reading: Reading) -> None:
    """Its patterns match a parameter's name from the start, and a dot is a dot unless a plus follows."""
    patterns = []
    for typed in config.words("unfrozen_parameters"):
        typed = re.sub(r"(?<=\$)\[[\d:]+\]$", "", typed)  # of some rows: the others' gradients are only zeroed
        module = re.sub(r"(\.weight)?\$?$|\.\*$", "", typed.removeprefix("^"), count=1)
        ending = "" if module.endswith(".") or re.search(r"\.weight\$?$|\.\*$", typed) else ".*"
        patterns.append("^" + re.sub(r"\.(?!\+)", r"\\.", module.removesuffix(".")) + ending)
    reading.job["trained"] = patterns
    reading.with_model.append(partial(settle_names, reading, "trained", "unfrozen_parameters"))
