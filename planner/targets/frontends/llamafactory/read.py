"""A LLaMA-Factory job, from its YAML or the values of its flags."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from math import isqrt
from pathlib import Path
from typing import Any

from planner.model.graph import Model
from planner.model.modules import ALL_LINEAR
from planner.plan.job import LIGER_KERNELS
from planner.targets.frontends.llamafactory.export import config_of
from planner.targets.frontends.llamafactory.rules import AFTER_THE_BLOCKS, LLAMAFACTORY
from planner.targets.huggingface.read import arguments as trainer
from planner.targets.huggingface.read.adapters import read_lora, read_quantised
from planner.targets.huggingface.read.engine import read_engine, read_weight_types, settings_of
from planner.targets.huggingface.rules import has_liger_kernels
from planner.targets.importing.foreign import not_planned
from planner.targets.importing.reading import Reading, Settings, names

TELLTALES = names("finetuning_type cutoff_len lora_target lora_rank")
_STAGES = {"sft": "sft", "pt": "sft", "dpo": "dpo"}  # pt goes on from a checkpoint, at the same cost
_ATTENTION = {"auto": None, "sdpa": None, "disabled": "unfused", "fa2": "flash2", "fa3": "flash3"}
_KNOWN = trainer.extended(
    """
    template dataset eval_dataset dataset_dir media_dir train_on_prompt mask_history streaming buffer_size mix_strategy
    interleave_probs overwrite_cache preprocessing_batch_size preprocessing_num_workers max_samples val_size packing
    neat_packing ignore_pad_token_for_loss eval_on_each_dataset tool_format default_system enable_thinking
    preserve_thinking tokenized_path data_shared_file_system lora_alpha loraplus_lr_ratio loraplus_lr_embedding
    use_rslora pissa_init pissa_iter pissa_convert create_new_adapter pref_beta pref_ftx dpo_label_smoothing
    use_swanlab swanlab_project swanlab_workspace swanlab_run_name swanlab_mode swanlab_api_key plot_loss
    compute_accuracy disable_shuffling early_stopping_steps include_effective_tokens_per_second use_fast_tokenizer
    resize_vocab split_special_tokens add_tokens add_special_tokens low_cpu_mem_usage rope_scaling moe_aux_loss_coef
    use_reentrant_gc upcast_layernorm train_from_scratch hf_hub_token ms_hub_token print_param_status
    quantization_type image_max_pixels image_min_pixels video_max_pixels video_min_pixels video_fps video_maxlen
    freeze_vision_tower freeze_multi_modal_projector fsdp_transformer_layer_cls_to_wrap
    """,
    {
        "pref_loss": ("sigmoid", "hinge", "ipo", "kto_pair"),
        "quantization_method": ("bnb", "bitsandbytes"),
        "freeze_trainable_modules": ("all",),
    },
    {"cutoff_len": "seq_len"},
)


def read_llamafactory(document: Mapping[str, Any], path: Path, reading: Reading, *, flags: bool = False) -> None:
    config = settings_of(document, path, flags=flags)
    stage = str(config.get("stage") or "sft").lower()
    if stage not in _STAGES:
        raise not_planned(config.where, stage)
    if not config.flag("do_train") and document.keys() & {"do_predict", "export_dir", "infer_backend"}:
        raise not_planned(config.where, "inference or export")
    job = reading.job
    job |= {"target": LLAMAFACTORY.name, "task": _STAGES[stage], "seq_len": config.count("cutoff_len", 2048)}
    reading.model_name = config.get("model_name_or_path")
    reading.restate = config_of
    read_engine(document, config, reading, fsdp_version=1)
    trainer.read_batch(config, reading)
    trainer.read_optimizer(config, "optim", reading)
    trainer.read_attention(config, "flash_attn", _ATTENTION, reading)
    trainer.read_switches(config, reading)
    _read_memory_savers(config, reading)
    _read_tuning(config, reading)
    is_pure = config.flag("pure_bf16")
    if is_pure:
        job.setdefault("precision", "bf16")
    if job.get("precision", "fp32") == "fp32":
        job.pop("precision", None)
        reading.doubt("bf16", "is off, as is fp16, so each weight is used in its own type", "precision")
    read_weight_types(
        reading, is_narrow=True, is_upcast=not is_pure or (config.flag("bf16") and bool(reading.layout["zero"]))
    )
    reading.with_model.append(partial(_read_towers, config, reading))
    reading.doubts += config.doubts(_KNOWN, lists_all=True)


def _read_memory_savers(config: Settings, reading: Reading) -> None:
    recomputes = config.flag("gradient_checkpointing") | (not config.flag("disable_gradient_checkpointing"))
    reading.layout.setdefault("recompute", "full" if recomputes else "none")
    if config.flag("use_unsloth_gc") and recomputes:
        trainer.offload_checkpoints(config.spelt("use_unsloth_gc"), reading)
    uses_liger = config.flag("enable_liger_kernel")
    reading.layout["loss"] = "chunked" if uses_liger and reading.job["task"] == "sft" else "plain"
    if uses_liger:
        trainer.use_liger(config.spelt("enable_liger_kernel"), list(LIGER_KERNELS), reading)
    reading.with_model.append(partial(_offer_liger, reading))


def _offer_liger(reading: Reading, model: Model) -> None:
    if has_liger_kernels(model):
        reading.improvable["liger"] = list(LIGER_KERNELS)


def _read_tuning(config: Settings, reading: Reading) -> None:
    kind = str(config.get("finetuning_type") or "lora").lower()
    if kind == "freeze":
        last = str(config.get("freeze_trainable_layers") or 2)
        reading.with_model.append(partial(_freeze, config, reading, last))
    if kind in ("full", "freeze"):
        return
    if kind != "lora":
        reading.doubt(config.spelt("finetuning_type"), f"is priced as lora, and not as {kind:.60}")
    read_lora(
        config, reading, rank=("lora_rank", 8), targets="lora_target", trained="additional_target", dora="use_dora"
    )
    if reading.job["adapter_targets"] in ([], ["all"]):
        reading.job["adapter_targets"] = [ALL_LINEAR]
    if reading.job["task"] == "dpo":  # its trainer switches dropout off
        reading.job["adapter_dropout"] = 0
    is_nested = config.flag("double_quantization", default=True)
    if (bits := config.optional("quantization_bit")) in (4, 8):
        read_quantised(reading, bits or 4, is_nested=is_nested)
    elif bits:
        reading.doubt(config.spelt("quantization_bit"), f"is not priced at {bits}")


def _freeze(config: Settings, reading: Reading, last: str, model: Model) -> None:
    """A count above 0 trains the last blocks alone."""
    if last.isdecimal() and 0 < int(last) < model.blocks:
        reading.job |= {"frozen_layers": model.blocks - int(last), "frozen": AFTER_THE_BLOCKS}
    else:
        reading.doubt(config.spelt("freeze_trainable_layers"), f"is priced as training everything, not as {last:.20}")


def _read_towers(config: Settings, reading: Reading, model: Model) -> None:
    if not model.media:
        return
    is_frozen = reading.job["frozen_tower"] = config.flag("freeze_vision_tower", default=True)
    if not is_frozen and "adapter" in reading.job:
        reading.doubt(config.spelt("freeze_vision_tower"), "is off, and adapters on a tower are not priced")
    size = isqrt(config.count("image_max_pixels", 768 * 768))
    images = [media for media in model.media if media.kind == "image" and media.scaling == "native"]
    if images and images[0].tokens * (size / images[0].size) ** 2 < reading.job["seq_len"]:
        reading.job["image_size"] = size
