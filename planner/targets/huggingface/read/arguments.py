"""`TrainingArguments`, which a script's flags, TRL, LLaMA-Factory and in part Axolotl all spell alike."""

from __future__ import annotations

from functools import partial

from planner.model.graph import Model
from planner.plan.job import LIGER_KERNELS
from planner.targets.huggingface.export import OPTIMIZERS
from planner.targets.huggingface.rules import has_liger_kernels
from planner.targets.importing.reading import Reading, Settings, Vocabulary, names

SYNC_EACH_BATCH = "accelerator_config.gradient_accumulation_kwargs.sync_each_batch"
# transformers' names for attention kernels. None is PyTorch's own choice.
ATTENTION = {
    "sdpa": None, "eager": "unfused", "flash_attention_2": "flash2", "flash_attention_3": "flash3",
    "kernels-community/flash-attn2": "flash2", "kernels-community/flash-attn3": "flash3",
    "kernels-community/vllm-flash-attn3": "flash3",
}  # fmt: skip
_OPTIMIZERS = {name: key for key, name in OPTIMIZERS.items()} | {
    "adamw_8bit": "adamw-8bit",
    "adamw_torch_8bit": "adamw-8bit",
    "adamw_hf": "adamw",  # it steps one tensor at a time
    "adamw_apex_fused": "adamw",
}
KNOWN = Vocabulary(
    harmless=names("""
        output_dir overwrite_output_dir num_train_epochs max_steps learning_rate lr_scheduler_type lr_scheduler_kwargs
        lr_scheduler_kwargs.min_lr lr_scheduler_kwargs.min_lr_rate lr_scheduler_kwargs.num_cycles warmup_steps
        warmup_ratio optim_args weight_decay adam_beta1 adam_beta2 adam_epsilon average_tokens_across_devices
        max_grad_norm bf16_full_eval fp16_full_eval tf32 neftune_noise_alpha logging_strategy logging_steps logging_dir
        logging_first_step log_on_each_node logging_nan_inf_filter include_num_input_tokens_seen log_level
        include_tokens_per_second log_level_replica disable_tqdm report_to run_name project trackio_space_id
        eval_strategy evaluation_strategy eval_steps eval_delay per_device_eval_batch_size prediction_loss_only
        eval_on_start eval_accumulation_steps save_only_model save_strategy save_steps save_on_each_node
        save_total_limit save_safetensors push_to_hub hub_token hub_private_repo hub_model_id hub_strategy
        hub_always_push hub_revision load_best_model_at_end metric_for_best_model greater_is_better ignore_data_skip
        seed data_seed dataloader_drop_last dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers
        dataloader_prefetch_factor remove_unused_columns label_names group_by_length train_sampling_strategy
        length_column_name ddp_broadcast_buffers ddp_static_graph ddp_timeout ddp_find_unused_parameters
        skip_memory_metrics do_train do_eval do_predict resume_from_checkpoint local_rank trust_remote_code
        model_revision cache_dir gradient_checkpointing_kwargs.use_reentrant
        activation_checkpointing_kwargs.use_reentrant
    """),
    priced_at={"ddp_backend": ("nccl",), "torch_compile_backend": ("inductor",), "torch_compile_mode": ("default",)},
    keys={
        "per_device_train_batch_size": "micro_batch",
        "gradient_accumulation_steps": "global_batch",
        "model_name_or_path": "model",
    },
)


def extended(harmless: str, priced_at: dict[str, tuple[str, ...]], keys: dict[str, str]) -> Vocabulary:
    """What is known of Trainer's arguments, and of a front end's own."""
    return Vocabulary({*KNOWN.harmless, *names(harmless)}, {**KNOWN.priced_at, **priced_at}, {**KNOWN.keys, **keys})


def read_batch(
    config: Settings, reading: Reading, micro_batch: tuple[str, int] = ("per_device_train_batch_size", 8)
) -> None:
    """A size that the engine's own config gave already stays."""
    size, steps = config.count(*micro_batch), config.count("gradient_accumulation_steps", 1)
    if not config.is_open(micro_batch[0]):
        reading.layout.setdefault("micro_batch", size)
    if not config.is_open("gradient_accumulation_steps"):
        reading.accumulation = reading.accumulation or steps


def read_checkpointing(config: Settings, reading: Reading, *, by_default: bool = False) -> None:
    recomputes = config.flag("activation_checkpointing", config.flag("gradient_checkpointing", by_default))
    reading.layout.setdefault("recompute", "full" if recomputes else "none")
    for name in ("gradient_checkpointing_kwargs.offload", "activation_checkpointing_kwargs.offload"):
        if config.flag(name) and recomputes:
            offload_checkpoints(config.spelt(name), reading)


def offload_checkpoints(setting: str, reading: Reading) -> None:
    if reading.layout.get("offload", "none") == "none":
        reading.layout |= {"offload": "checkpoints", "recompute": "full"}
    else:
        reading.doubt(setting, "is not priced beside the offload of the optimizer")


def read_optimizer(config: Settings, name: str, reading: Reading) -> None:
    """Call it after the engine is known."""
    typed = str(config.get(name) or "adamw_torch_fused").lower()
    if typed not in _OPTIMIZERS:
        reading.doubt(config.spelt(name), f"is not priced at {typed:.60}", "optimizer")
        return
    optimizer = _OPTIMIZERS[typed]
    if optimizer.startswith("paged-") and reading.trainer == "accelerate" and reading.layout.get("zero"):
        optimizer = optimizer.removeprefix("paged-")
        reading.notes.append(f"{typed} is priced with its state on the device. It does not run under FSDP2.")
    if "bit" in optimizer and reading.layout.get("offload") in ("optimizer", "parameters"):
        reading.doubt(config.spelt(name), f"is priced as AdamW: {typed} is not known to run on the host", "optimizer")
        optimizer = "adamw"
    reading.job.setdefault("optimizer", optimizer)


def read_attention(config: Settings, name: str, meanings: dict[str, str | None], reading: Reading) -> None:
    typed = str(config.get(name) or "sdpa").lower()
    if typed not in meanings:
        reading.doubt(config.spelt(name), f"is not priced at {typed:.60}", "attention")
    elif meanings[typed]:
        reading.job["attention"] = meanings[typed]


def read_liger(config: Settings, reading: Reading) -> None:
    """Each of Liger's kernels is on unless its config turns it off."""
    is_used = config.flag("use_liger_kernel")
    switches = {
        name: config.flag(f"liger_kernel_config.{name}", default=True)
        for name in ("rms_norm", "rope", "swiglu", "geglu", "fused_linear_cross_entropy")
    }
    switches["glu"] = switches["swiglu"] and switches["geglu"]
    reading.layout["loss"] = "chunked" if is_used and switches["fused_linear_cross_entropy"] else "plain"
    if is_used:
        use_liger(config.spelt("use_liger_kernel"), [name for name in LIGER_KERNELS if switches[name]], reading)


def use_liger(setting: str, kernels: list[str], reading: Reading) -> None:
    reading.job["liger"] = kernels
    reading.with_model.append(partial(_settle_liger, setting, reading))


def _settle_liger(setting: str, reading: Reading, model: Model) -> None:
    if has_liger_kernels(model):
        return
    reading.job["liger"] = []
    if reading.job.get("target") in ("trl", "axolotl"):  # their chunked losses take any model
        reading.notes.append(f"{model.name}'s blocks are priced without Liger's kernels, which errs high.")
    else:
        reading.layout["loss"] = "plain"
        reading.doubt(setting, f"is not priced for {model.name}")


def read_switches(config: Settings, reading: Reading) -> None:
    """Mixed precision, compilation and DDP's buckets."""
    if halves := [name for name in ("bf16", "fp16") if config.flag(name)]:
        reading.job.setdefault("precision", halves[0])
    reading.job["compile"] = config.flag("torch_compile") or reading.job.get("compile", False)
    read_gradient_exchange(config, reading)


def read_gradient_exchange(config: Settings, reading: Reading) -> None:
    """Call it after the engine and the batch are known."""
    bucket_mib, is_synced = config.number("ddp_bucket_cap_mb", 0), config.flag(SYNC_EACH_BATCH)
    if reading.trainer != "accelerate":
        return
    if bucket_mib and not reading.layout["zero"]:
        reading.layout["bucket_mib"] = bucket_mib
    if reading.layout["zero"] and (reading.accumulation or 1) > 1 and not is_synced:
        reading.job["sync_each_batch"] = False
        reading.improvable["sync_each_batch"] = True


def settle(reading: Reading) -> set[str]:
    """Drops the doubts about an "auto" that another setting decides. Returns the keys that are known."""
    known = {*reading.job, *reading.layout, *["global_batch"] * bool(reading.accumulation)}
    known |= {"precision"} if reading.job.get("target") == "axolotl" else set()  # it follows the device
    settled = known & {"precision", "global_batch", "micro_batch"}
    reading.doubts = [doubt for doubt in reading.doubts if doubt.key not in settled]
    return known
