"""A DeepSpeed job, from its JSON config."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any

from planner.files import read_document
from planner.model.architecture import architecture_of
from planner.targets.deepspeed.export import SPLIT_PREFIX
from planner.targets.deepspeed.rules import DEEPSPEED
from planner.targets.huggingface.read.beside import read_beside
from planner.targets.importing.reading import Reading, Settings, Vocabulary, flattened, names
from planner.targets.importing.source import Source
from planner.targets.launch.parts import gradient_bytes

DEFAULT_BUCKET_ELEMENTS = 500_000_000
OFFLOADS = {"none": False, "cpu": True}
_TELLTALES = {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu"}
_OPTIMIZERS = {"adam": "adamw", "adamw": "adamw", "fusedadam": "adamw", "sgd": "sgd", "muon": "muon"}


def _default(elements: int) -> tuple[str, ...]:
    """A size at DeepSpeed's default, as a whole number or as JSON's 1e9."""
    return str(elements), str(float(elements))


_KNOWN = Vocabulary(
    harmless=names("""
        _comment gradient_clipping steps_per_print wall_clock_breakdown dump_state memory_breakdown prescale_gradients
        gradient_predivide_factor zero_allow_untested_optimizer zero_force_ds_cpu_optimizer pipeline.use_reentrant
        scheduler.type checkpoint.tag_validation checkpoint.load_universal checkpoint.use_node_local_storage
        tensorboard.enabled tensorboard.output_path tensorboard.job_name csv_monitor.enabled csv_monitor.output_path
        csv_monitor.job_name wandb.enabled wandb.team wandb.group wandb.project
    """)
    | names("lr betas eps weight_decay momentum bias_correction adam_w_mode torch_adam fused", "optimizer.params.")
    | names(
        "warmup_min_lr warmup_max_lr warmup_num_steps warmup_type total_num_steps last_batch_iteration "
        "warmup_min_ratio cos_min_ratio",
        "scheduler.params.",
    )
    | names(
        "auto_cast loss_scale loss_scale_window initial_scale_power hysteresis consecutive_hysteresis min_loss_scale",
        "fp16.",
    )
    | names("enabled profile_step module_depth top_modules detailed output_file", "flops_profiler.")
    | names("enabled verbose prof_all debug prof_ops", "comms_logger.")
    | names(
        "offload_optimizer.pin_memory offload_param.pin_memory stage3_gather_16bit_weights_on_model_save "
        "stage3_gather_fp16_weights_on_model_save gather_16bit_weights_on_model_save round_robin_gradients "
        "ignore_unused_parameters",
        "zero_optimization.",
    ),
    priced_at={
        "zero_optimization.contiguous_gradients": ("true",),
        "zero_optimization.allgather_partitions": ("true",),
        "zero_optimization.reduce_scatter": ("true",),
        "zero_optimization.allgather_bucket_size": _default(DEFAULT_BUCKET_ELEMENTS),
        # At 0 these keep no more gathered than the layers in use, which is what is priced.
        **dict.fromkeys(
            names(
                "sub_group_size stage3_max_live_parameters stage3_max_reuse_distance max_live_parameters "
                "max_reuse_distance",
                "zero_optimization.",
            ),
            (*_default(10**9), "0"),
        ),
        # Trainer's "auto" makes these two smaller than the defaults, for all but the widest models.
        "zero_optimization.stage3_prefetch_bucket_size": (*_default(5 * 10**7), "auto"),
        "zero_optimization.stage3_param_persistence_threshold": (*_default(10**5), "auto"),
        "zero_optimization.reduce_bucket_size": ("auto",),
        "zero_optimization.zero_quantized_weights": ("false",),
        "zero_optimization.zero_quantized_gradients": ("false",),
    },
    keys={
        "train_batch_size": "global_batch",
        "gradient_accumulation_steps": "global_batch",
        "train_micro_batch_size_per_gpu": "micro_batch",
        "zero_optimization.stage": "zero",
        "optimizer.type": "optimizer",
        **dict.fromkeys(("bf16.enabled", "bfloat16.enabled", "fp16.enabled"), "precision"),
    },
)


def read_deepspeed(source: Source) -> Reading | None:
    if not source.document.keys() & _TELLTALES:
        return None
    reading = Reading(DEEPSPEED.name)
    read_config(source.path, reading)
    read_beside(source.path, reading)
    return reading


def read_config(path: Path, reading: Reading, document: Mapping[str, Any] | None = None) -> None:
    """`document` is the config, if the file holds it among other things."""
    config = Settings(flattened(read_document(path) if document is None else document), str(path), autos=True)
    reading.trainer = DEEPSPEED.name
    reading.written |= config.values
    layout = reading.layout
    reading.own_settings = ("zero_optimization.", "pipeline.", "train_", "gradient_accumulation_steps")
    zero = layout["zero"] = config.count("zero_optimization.stage", 0, least=0)
    if zero > 3:
        config.refuse("zero_optimization.stage", "Write 0, 1, 2 or 3.")
    tp = config.count("tensor_parallel.autotp_size", 1, least=0) or 1
    pp, cp = config.count("pipeline.stages", 1), config.count("sequence_parallel_size", 1)
    ep = config.count("expert_parallel.autoep_size", 1) if config.flag("expert_parallel.enabled") else 1
    layout |= {"tp": tp, "pp": pp, "cp": cp, "ep": ep} | ({"cp_kind": "all-to-all"} if cp > 1 else {})
    precisions = [name for name in ("bf16", "bfloat16", "fp16") if config.flag(f"{name}.enabled")]
    if precisions:
        reading.job["precision"] = "fp16" if precisions == ["fp16"] else "bf16"
    elif not any(config.is_open(f"{name}.enabled") for name in ("bf16", "bfloat16", "fp16")):
        reading.job.setdefault("precision", "fp32")
    if (optimizer := str(config.get("optimizer.type") or "").lower()) in _OPTIMIZERS:
        reading.job["optimizer"] = _OPTIMIZERS[optimizer]
    elif optimizer:
        reading.doubt("optimizer.type", f"is not priced at {optimizer:.60}", "optimizer")
    _read_zero(config, reading)
    _read_batch(config, reading)
    if pp > 1:
        layout["recompute"] = "full" if config.count("pipeline.activation_checkpoint_interval", 0, least=0) else "none"
        if (partition := str(config.get("pipeline.partition"))).startswith(SPLIT_PREFIX):
            layout["split"] = partition.removeprefix(SPLIT_PREFIX)
        else:
            reading.doubt("pipeline.partition", "is priced as an even split of the blocks", "split")
        del layout["tp"]  # the layers' own business: it follows from the devices, if the batch gives dp
    reading.unresolved += [name for name in config.values if config.is_open(name) and "params." not in name]
    reading.doubts += config.doubts(_KNOWN)


def _read_zero(config: Settings, reading: Reading) -> None:
    layout, zero = reading.layout, int(reading.layout["zero"])
    overlap = config.flag("zero_optimization.overlap_comm", zero == 3)
    if zero and layout["pp"] == 1:  # elsewhere DeepSpeed has no choice
        layout["overlap_grads"] = overlap
    layout["local_weights"] = config.count("zero_optimization.zero_hpz_partition_size", 1, least=0) > 1
    alone = all(layout[key] == 1 for key in ("tp", "cp", "ep")) and reading.job.get("precision") != "fp32"
    quantised = [f"zero_optimization.zero_quantized_{kind}" for kind in ("weights", "gradients")]
    both = all(config.values.get(name) for name in quantised)  # one of them alone is not priced
    if zero == 3 and alone and both and all(map(config.flag, quantised)):
        layout["compression"] = reading.job["allow"] = "zero++"
    optimizer = config.choice("zero_optimization.offload_optimizer.device", OFFLOADS, False)
    optimizer |= config.flag("zero_optimization.cpu_offload")
    parameters = config.choice("zero_optimization.offload_param.device", OFFLOADS, False) and zero == 3
    layout["offload"] = "parameters" if parameters else "optimizer" if optimizer and zero else "none"
    if parameters and not optimizer:
        reading.doubt("zero_optimization.offload_param.device", "is priced with the optimizer on the host too")
    elements = config.count("zero_optimization.reduce_bucket_size", DEFAULT_BUCKET_ELEMENTS)
    element_mib = gradient_bytes(str(reading.job.get("precision")), DEEPSPEED.software) / 2**20
    if zero and elements != DEFAULT_BUCKET_ELEMENTS:
        layout["bucket_mib"] = elements * element_mib
    elif zero and config.is_open("zero_optimization.reduce_bucket_size"):  # Trainer takes the hidden width, squared
        reading.by_model = lambda model: (
            {"bucket_mib": shape.hidden**2 * element_mib} if (shape := architecture_of(model)) else {}
        )


def _read_batch(config: Settings, reading: Reading) -> None:
    """DeepSpeed takes any two of the three sizes. All three also give the number of replicas."""
    total, micro = config.optional("train_batch_size"), config.optional("train_micro_batch_size_per_gpu")
    steps, layout = config.optional("gradient_accumulation_steps"), reading.layout
    if total:
        reading.job["global_batch"] = total
    if micro:
        layout["micro_batch"] = micro
    reading.accumulation = steps or reading.accumulation
    is_left_open = config.is_open("gradient_accumulation_steps") or config.is_open("train_batch_size")
    if not (total and micro) and not steps and not is_left_open:
        reading.accumulation = reading.accumulation or 1
    if total and micro and steps:
        if total % (micro * steps):
            remedy = f"DeepSpeed needs a multiple of the micro-batch times the accumulation steps, {micro * steps}."
            config.refuse("train_batch_size", remedy)
        layout["dp"] = total // (micro * steps)
        reading.devices = reading.devices or prod(int(layout[key]) for key in ("dp", "tp", "pp", "cp"))
