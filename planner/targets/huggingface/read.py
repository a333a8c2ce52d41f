"""The layout of a DeepSpeed or Accelerate job, from its config and the TrainingArguments beside it."""

from __future__ import annotations

import re
from math import prod
from pathlib import Path

from planner.errors import PlannerError
from planner.files import read_document
from planner.targets.deepspeed.export import SPLIT_PREFIX
from planner.targets.deepspeed.rules import DEEPSPEED
from planner.targets.huggingface.export import ARGUMENTS_FILE, PEFT_FILE
from planner.targets.importing.reading import Reading, Settings, flattened
from planner.targets.launch.parts import gradient_bytes

DEFAULT_BUCKET_ELEMENTS = 500_000_000
_HARMLESS_IN_DEEPSPEED = re.compile(
    r"^(optimizer\.params|scheduler|gradient_clipping|steps_per_print|wall_clock|tensorboard|wandb|csv_monitor|"
    r"flops_profiler|comms_logger|checkpoint|fp16\.|prescale|zero_allow_untested|zero_force|pipeline\.use_reentrant|"
    r"dump_state)|pin_memory$|contiguous_gradients$|allgather_partitions$|reduce_scatter$|on_model_save$"
)
_HARMLESS_IN_ACCELERATE = re.compile(
    r"^(compute_environment|debug|downcast_bf16|enable_cpu_affinity|gpu_ids|machine_rank|main_|rdzv|same_network|tpu_|"
    r"use_cpu|ipex)|fsdp_(state_dict|cpu_ram|sync_module|use_orig|auto_wrap|transformer_layer|min_num|version)|"
    r"cp_comm_strategy|zero3_|gradient_clipping|multinode_launcher|hostfile"
)
_OPTIMIZERS = {"adam": "adamw", "adamw": "adamw", "fusedadam": "adamw", "sgd": "sgd", "muon": "muon"}
_OFFLOADS = {"none": False, "cpu": True}
_STRATEGIES = {
    "true": 3, "false": 2, "full_shard": 3, "shard_grad_op": 2, "no_shard": 0, "hybrid_shard": 3,
    "hybrid_shard_zero2": 2, "1": 3, "2": 2, "3": 0, "4": 3, "5": 2,
}  # fmt: skip


def read_deepspeed(path: Path, reading: Reading) -> None:
    config, layout = Settings(flattened(read_document(path, yaml_version=(1, 1))), str(path)), reading.layout
    zero = layout["zero"] = config.count("zero_optimization.stage", 0, least=0)
    if zero > 3:
        config.refuse("zero_optimization.stage", "Write 0, 1, 2 or 3.")
    tp = config.count("tensor_parallel.autotp_size", 1, least=0) or 1
    pp, cp = config.count("pipeline.stages", 1), config.count("sequence_parallel_size", 1)
    ep = config.count("expert_parallel.autoep_size", 1) if config.flag("expert_parallel.enabled") else 1
    layout |= {"tp": tp, "pp": pp, "cp": cp, "ep": ep} | ({"cp_kind": "all-to-all"} if cp > 1 else {})
    precisions = [name for name in ("bf16", "bfloat16", "fp16") if config.flag(f"{name}.enabled")]
    if precisions or not any(config.is_open(f"{name}.enabled") for name in ("bf16", "bfloat16", "fp16")):
        reading.job["precision"] = {"bfloat16": "bf16"}.get(precisions[0], precisions[0]) if precisions else "fp32"
    if (optimizer := str(config.get("optimizer.type") or "").lower()) in _OPTIMIZERS:
        reading.job["optimizer"] = _OPTIMIZERS[optimizer]
    elif optimizer:
        reading.unused.append(f"optimizer.type={config.get('optimizer.type')}")
    _read_zero(config, reading)
    _read_batch(config, reading)
    if pp > 1:
        layout["recompute"] = "full" if config.count("pipeline.activation_checkpoint_interval", 0, least=0) else "none"
        if (partition := str(config.get("pipeline.partition"))).startswith(SPLIT_PREFIX):
            layout["split"] = partition.removeprefix(SPLIT_PREFIX)
        del layout["tp"]  # the layers' own business: it follows from the devices, if the batch gives dp
    reading.unresolved += [name for name in config.values if config.is_open(name) and "params." not in name]
    reading.unused += config.unused(_HARMLESS_IN_DEEPSPEED)


def _read_zero(config: Settings, reading: Reading) -> None:
    layout, zero = reading.layout, int(reading.layout["zero"])
    overlap = config.flag("zero_optimization.overlap_comm", zero == 3)
    if zero and layout["pp"] == 1:  # elsewhere DeepSpeed has no choice
        layout["overlap_grads"] = overlap
    layout["local_weights"] = config.count("zero_optimization.zero_hpz_partition_size", 1, least=0) > 1
    alone = all(layout[key] == 1 for key in ("tp", "cp", "ep")) and reading.job.get("precision") != "fp32"
    quantised = [f"zero_optimization.zero_quantized_{kind}" for kind in ("weights", "gradients")]
    both = all(config.values.get(name) for name in quantised)  # one of them alone stays among the unused settings
    if zero == 3 and alone and both and all(map(config.flag, quantised)):
        layout["compression"] = reading.job["allow"] = "zero++"
    optimizer = config.choice("zero_optimization.offload_optimizer.device", _OFFLOADS, False)
    optimizer |= config.flag("zero_optimization.cpu_offload")
    parameters = config.choice("zero_optimization.offload_param.device", _OFFLOADS, False) and zero == 3
    layout["offload"] = "parameters" if parameters else "optimizer" if optimizer and zero else "none"
    if parameters and not optimizer:
        reading.notes.append("offload_param is priced with the optimizer on the host too.")
    elements = config.count("zero_optimization.reduce_bucket_size", DEFAULT_BUCKET_ELEMENTS)
    if zero and elements != DEFAULT_BUCKET_ELEMENTS:
        layout["bucket_mib"] = elements * gradient_bytes(str(reading.job.get("precision")), DEEPSPEED.software) / 2**20


def _read_batch(config: Settings, reading: Reading) -> None:
    """DeepSpeed takes any two of the three sizes. All three also give the number of replicas."""
    total, micro = config.optional("train_batch_size"), config.optional("train_micro_batch_size_per_gpu")
    steps, layout = config.optional("gradient_accumulation_steps"), reading.layout
    if total:
        reading.job["global_batch"] = total
    if micro:
        layout["micro_batch"] = micro
    reading.accumulation = steps or reading.accumulation
    if not (total and micro) and not steps and not config.is_open("gradient_accumulation_steps"):
        reading.accumulation = reading.accumulation or 1
    if total and micro and steps:
        if total % (micro * steps):
            remedy = f"DeepSpeed needs a multiple of the micro-batch times the accumulation steps, {micro * steps}."
            config.refuse("train_batch_size", remedy)
        layout["dp"] = total // (micro * steps)
        reading.devices = reading.devices or prod(int(layout[key]) for key in ("dp", "tp", "pp", "cp"))


def read_accelerate(path: Path, reading: Reading) -> None:
    config = Settings(flattened(read_document(path)), str(path))
    kinds = {"no": "ddp", "false": "ddp", "multi_gpu": "ddp", "fsdp": "fsdp", "deepspeed": "deepspeed"}  # YAML reads NO
    if not (kind := config.choice("distributed_type", kinds, "")):
        config.refuse("distributed_type", "Write NO, MULTI_GPU, FSDP or DEEPSPEED.")
    reading.nodes, reading.devices = config.optional("num_machines"), config.optional("num_processes")
    precisions = {"no": "fp32", "false": "fp32", "bf16": "bf16", "fp16": "fp16", "fp8": "fp8"}
    if precision := config.choice("mixed_precision", precisions, ""):
        reading.job["precision"] = precision
    if str(config.get("dynamo_config.dynamo_backend")).lower() == "inductor":
        reading.job["compile"] = True
    if kind == "deepspeed":
        _read_plugin(config, path, reading)
    elif kind == "fsdp":
        _read_fsdp(config, reading)
    else:
        reading.layout["zero"] = 0
    reading.unused += config.unused(_HARMLESS_IN_ACCELERATE)


def _read_plugin(config: Settings, path: Path, reading: Reading) -> None:
    reading.trainer = DEEPSPEED.name
    if name := config.get("deepspeed_config.deepspeed_config_file"):
        places = (path.parent / str(name), Path(str(name)), path.parent / Path(str(name)).name)
        if not (found := next(filter(Path.is_file, places), None)):
            raise PlannerError("unreadable_file", f"{path} names {name}, which is missing.", "Put it beside the YAML.")
        read_deepspeed(found, reading)
        return
    zero = config.count("deepspeed_config.zero_stage", 2, least=0)
    optimizer = config.choice("deepspeed_config.offload_optimizer_device", _OFFLOADS, False)
    parameters = config.choice("deepspeed_config.offload_param_device", _OFFLOADS, False) and zero == 3
    offload = "parameters" if parameters else "optimizer" if optimizer else "none"
    reading.layout |= {"zero": zero, "offload": offload, "overlap_grads": zero == 3}
    reading.accumulation = config.optional("deepspeed_config.gradient_accumulation_steps")


def _read_fsdp(config: Settings, reading: Reading) -> None:
    layout = reading.layout
    name = next(filter(config.get, ("fsdp_config.fsdp_sharding_strategy",)), "fsdp_config.fsdp_reshard_after_forward")
    layout["zero"] = config.choice(name, _STRATEGIES, 3)
    if config.count("fsdp_config.fsdp_version", 1) == 1:
        reading.notes.append("FSDP 1 is priced as FSDP2.")
    layout["offload"] = "parameters" if config.flag("fsdp_config.fsdp_offload_params") else "none"
    if config.flag("fsdp_config.fsdp_activation_checkpointing"):
        layout["recompute"] = "full"
    replicate, shard, tp, cp = (
        config.count(f"parallelism_config.parallelism_config_{axis}_size", 1)
        for axis in ("dp_replicate", "dp_shard", "tp", "cp")
    )
    layout |= {"tp": tp, "cp": cp}
    hybrid = str(config.get(name)).lower().startswith(("hybrid", "4", "5"))
    reading.optimizer_instances = 0 if hybrid else replicate
    if (product := replicate * shard * tp * cp) > 1 and product != (reading.devices or product):
        config.refuse("num_processes", f"The sizes in parallelism_config multiply to {product}: make the two agree.")


def read_training_arguments(folder: Path, reading: Reading) -> None:
    """Fill in what the config leaves to Hugging Face Trainer."""
    layout, job = reading.layout, reading.job
    if not (path := folder / ARGUMENTS_FILE).is_file():
        if "recompute" not in layout:
            reading.notes.append(
                "The config does not say whether the script recomputes. If so, add --fix recompute=full."
            )
        return
    reading.notes.append(f"{path} was read too.")
    arguments = Settings(flattened(read_document(path)), str(path))
    layout.setdefault("micro_batch", arguments.count("per_device_train_batch_size", 8))
    reading.accumulation = reading.accumulation or arguments.count("gradient_accumulation_steps", 1)
    recomputes = arguments.flag("gradient_checkpointing") or arguments.flag("activation_checkpointing")
    layout.setdefault("recompute", "full" if recomputes else "none")
    layout["loss"] = "chunked" if arguments.flag("use_liger_kernel") else "plain"
    if (bucket_mib := arguments.number("ddp_bucket_cap_mb", 0)) and not layout["zero"]:
        layout["bucket_mib"] = bucket_mib
    optimizer = str(arguments.get("optim"))
    job.setdefault(
        "optimizer",
        "adamw-8bit" if "8bit" in optimizer else optimizer if optimizer in ("sgd", "adafactor") else "adamw",
    )
    job.setdefault("compile", arguments.flag("torch_compile"))
    if (path := folder / PEFT_FILE).is_file():
        job |= {"adapter": "lora", "adapter_rank": Settings(read_document(path), str(path)).count("r", 8)}
        reading.notes.append(f"{path} was read as LoRA. If the weights are quantised, add --set job.adapter=qlora.")
