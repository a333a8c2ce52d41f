"""An Accelerate job, from its YAML config."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from planner.plan.layout import Layout
from planner.targets.deepspeed.read import OFFLOADS, read_config
from planner.targets.deepspeed.rules import DEEPSPEED
from planner.targets.huggingface.read.beside import read_beside
from planner.targets.importing.reading import Reading, Settings, Vocabulary, flattened, names
from planner.targets.importing.source import Source, named_file

_STRATEGIES = {
    "true": 3, "false": 2, "full_shard": 3, "shard_grad_op": 2, "no_shard": 0, "hybrid_shard": 3,
    "hybrid_shard_zero2": 2, "1": 3, "2": 2, "3": 0, "4": 3, "5": 2,
}  # fmt: skip
_KNOWN = Vocabulary(
    harmless=names("""
        compute_environment debug downcast_bf16 enable_cpu_affinity gpu_ids machine_rank main_process_ip
        main_process_port main_training_function rdzv_backend same_network tpu_env tpu_use_cluster tpu_use_sudo
        tpu_name tpu_zone command_file commands
    """)
    | names(
        "state_dict_type cpu_ram_efficient_loading sync_module_states use_orig_params transformer_layer_cls_to_wrap "
        "min_num_params",
        "fsdp_config.fsdp_",
    )
    | names(
        "zero3_init_flag zero3_save_16bit_model gradient_clipping deepspeed_multinode_launcher deepspeed_hostfile",
        "deepspeed_config.",
    )
    | names("sp_seq_length_is_variable sp_seq_length", "parallelism_config.parallelism_config_"),
    priced_at={
        "use_cpu": ("false",),
        "dynamo_backend": ("no", "false"),
        "dynamo_config.dynamo_backend": ("no", "false", "inductor"),
        "fsdp_config.fsdp_auto_wrap_policy": ("transformer_based_wrap", "size_based_wrap"),
        "fsdp_config.fsdp_backward_prefetch": ("backward_pre",),
        "fsdp_config.fsdp_backward_prefetch_policy": ("backward_pre",),
        "fsdp_config.fsdp_forward_prefetch": ("false",),
        "parallelism_config.parallelism_config_cp_comm_strategy": ("alltoall",),
        "parallelism_config.parallelism_config_sp_backend": ("deepspeed",),
        "parallelism_config.parallelism_config_sp_attn_implementation": ("flash_attention_2", "sdpa"),
        **dict.fromkeys(
            names("dp_replicate_size dp_shard_size tp_size cp_size sp_size", "parallelism_config.parallelism_config_"),
            ("1",),
        ),
    },
    keys={"deepspeed_config.gradient_accumulation_steps": "global_batch", "mixed_precision": "precision"},
)


def read_accelerate(source: Source) -> Reading | None:
    if "distributed_type" not in source.document:
        return None
    reading = Reading("accelerate", own_settings=("distributed_type", "fsdp_config.", "parallelism_config."))
    read_launcher_config(source.path, source.document, reading)
    read_beside(source.path, reading)
    return reading


def read_launcher_config(path: Path, document: Mapping[str, Any], reading: Reading) -> None:
    config = Settings(flattened(document), str(path), autos=True)
    kinds = {"no": "ddp", "false": "ddp", "multi_gpu": "ddp", "fsdp": "fsdp", "deepspeed": "deepspeed"}
    if not (kind := config.choice("distributed_type", kinds, "")):
        config.refuse("distributed_type", "Write NO, MULTI_GPU, FSDP or DEEPSPEED.")
    reading.nodes, reading.devices = config.optional("num_machines"), config.optional("num_processes")
    precisions = {"no": "fp32", "false": "fp32", "bf16": "bf16", "fp16": "fp16", "fp8": "fp8"}
    if precision := config.choice("mixed_precision", precisions, ""):
        reading.job["precision"] = precision
    if str(config.values.get("dynamo_config.dynamo_backend")).lower() == "inductor":
        reading.job["compile"] = True
    if kind == "deepspeed":
        _read_plugin(config, path, reading)
        _read_ulysses(config, reading)
    elif kind == "fsdp":
        _read_fsdp(config, reading)
    else:
        reading.layout["zero"] = 0
    reading.doubts += config.doubts(_KNOWN)


def _read_ulysses(config: Settings, reading: Reading) -> None:
    """DeepSpeed's sequence parallelism, whose ranks shard the state together with the replicas."""
    if (cp := _axis(config, "sp")) > 1:
        reading.layout |= {"cp": cp, "cp_kind": "all-to-all"}
        _check_devices(config, reading, cp * _axis(config, "dp_replicate") * _axis(config, "dp_shard"), alone=cp)


def _axis(config: Settings, name: str) -> int:
    return config.count(f"parallelism_config.parallelism_config_{name}_size", 1)


def _check_devices(config: Settings, reading: Reading, product: int, alone: int = 1) -> None:
    if product not in (alone, reading.devices or product):
        config.refuse("num_processes", f"The sizes in parallelism_config multiply to {product}: make the two agree.")


def _read_plugin(config: Settings, path: Path, reading: Reading) -> None:
    reading.trainer = DEEPSPEED.name
    if name := config.get("deepspeed_config.deepspeed_config_file"):
        read_config(named_file(path, str(name)), reading)
        return
    zero = config.count("deepspeed_config.zero_stage", 2, least=0)
    optimizer = config.choice("deepspeed_config.offload_optimizer_device", OFFLOADS, False)
    parameters = config.choice("deepspeed_config.offload_param_device", OFFLOADS, False) and zero == 3
    offload = "parameters" if parameters else "optimizer" if optimizer else "none"
    reading.layout |= {"zero": zero, "offload": offload, "overlap_grads": zero == 3}
    reading.accumulation = config.optional("deepspeed_config.gradient_accumulation_steps")
    reading.confined = {"overlap_grads": False, "bucket_mib": 0, "local_weights": False}  # they need a JSON config
    reading.spell = _plugin_settings


def _plugin_settings(layout: Layout, global_batch: int) -> dict[str, str]:
    return {
        "deepspeed_config.zero_stage": str(layout.zero),
        "deepspeed_config.offload_optimizer_device": "none" if layout.offload == "none" else "cpu",
        "deepspeed_config.offload_param_device": "cpu" if layout.offload == "parameters" else "none",
    }


def _read_fsdp(config: Settings, reading: Reading) -> None:
    layout = reading.layout
    spellings = ("fsdp_config.fsdp_sharding_strategy", "fsdp_config.fsdp_reshard_after_forward")
    name = spellings[0] if config.get(spellings[0]) else spellings[1]
    config.get(spellings[1])
    layout["zero"] = config.choice(name, _STRATEGIES, 3)
    if config.count("fsdp_config.fsdp_version", 1) == 1:
        reading.doubt("fsdp_config.fsdp_version", "is 1, but is priced as 2")
    layout["offload"] = "parameters" if config.flag("fsdp_config.fsdp_offload_params") else "none"
    if config.flag("fsdp_config.fsdp_activation_checkpointing"):
        layout["recompute"] = "full"
        reading.confined["zero"] = [2, 3]  # it is FSDP that recomputes
    replicate, shard, tp, cp = (_axis(config, name) for name in ("dp_replicate", "dp_shard", "tp", "cp"))
    layout |= {"tp": tp, "cp": cp}
    hybrid = str(config.get(name)).lower().startswith(("hybrid", "4", "5"))
    reading.optimizer_instances = 0 if hybrid else replicate
    _check_devices(config, reading, replicate * shard * tp * cp)
